"""The launchers, with stand-ins for `lbm` and for each cloud's command."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from lbm_jax import LbmError, load_config, train
from lbm_jax.cli import train as cli_train
from lbm_jax.cli.main import main
from tests.support import jobs

LAUNCH = Path(__file__).parents[2] / "launch"
ARGUMENTS = ["tiny", "--workdir", "a b/$(touch x); *", 'it\'s "été" `touch x`\n\\', ""]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a command on the PATH, which logs its arguments before it runs `script`."""
    (tmp_path / "bin").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HERE", str(tmp_path))

    def write(name, script=""):
        # Bash writes each line by itself, so without the lock two processes' arguments can interleave.
        log = f'{{ flock 1; printf "%s|" "$@"; printf "\\0"; }} >> "$HERE/{name}.log"'
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{log}\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    yield write
    assert not list(tmp_path.rglob("x"))


def calls(name):
    path = Path(f"{name}.log")
    return [call.split("|")[:-1] for call in (path.read_text() if path.exists() else "").split("\0")[:-1]]


def launch(name, **environment):
    return subprocess.run([LAUNCH / name, *ARGUMENTS], env=os.environ | environment, timeout=60).returncode


@pytest.mark.parametrize(
    ("statuses", "count", "final"), [("1 137 0", 3, 0), ("2 0", 1, 2), ("143 0", 1, 143), ("1 1 1 1 1 0", 4, 1)]
)
def test_the_local_launcher_restarts_after_crashes_only(stand_in, statuses, count, final):
    stand_in("lbm", f's=(- {statuses}); exit ${{s[$(grep -cz "" lbm.log)]}}')
    assert launch("local.sh") == final
    assert calls("lbm") == [["train", *ARGUMENTS]] * count


def test_each_local_process_has_its_number_and_its_gpu(stand_in):
    stand_in("lbm", 'echo "$JAX_LOCAL_DEVICE_IDS" > "gpu of ${*: -1}"')
    assert launch("local.sh", PROCESSES="2", HOSTS="3", HOST_NUMBER="1", COORDINATOR="first:1") == 0
    common = ["train", *ARGUMENTS, "--coordinator", "first:1", "--processes", "6", "--process"]
    assert sorted(calls("lbm")) == [[*common, "2"], [*common, "3"]]
    assert [Path(f"gpu of {number}").read_text() for number in (2, 3)] == ["0\n", "1\n"]


def test_one_dead_local_process_restarts_them_all(stand_in):
    stand_in("lbm", "[[ -e again ]] && exit; [[ ${*: -1} == 0 ]] && exec sleep 100; sleep 0.5; touch again; kill -9 $$")
    assert launch("local.sh", PROCESSES="2") == 0
    assert len(calls("lbm")) == 4


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_reaches_the_local_processes_and_they_may_finish(stand_in, send, number):
    slow = "def stop(*_): time.sleep(0.3); print('saved'); sys.exit(143)"
    handled = "for each in (2, 15): signal.getsignal(each) is signal.SIG_IGN or signal.signal(each, stop)"
    stand_in("lbm", f"exec python3 -uc \"import signal, sys, time\n{slow}\n{handled}\nprint('ready'); time.sleep(20)\"")
    options = {"env": os.environ | {"PROCESSES": "2"}, "stdout": subprocess.PIPE, "start_new_session": True}
    # A shell that started the tests in the background has left Ctrl-C ignored.
    with subprocess.Popen(["env", "--default-signal=INT", LAUNCH / "local.sh", *ARGUMENTS], **options) as launcher:
        assert launcher.stdout.read(12).count(b"ready") == 2
        send(launcher.pid, number)
        assert launcher.wait(jobs.TIMEOUT) == 128 + number
        os.set_blocking(launcher.stdout.fileno(), False)
        assert launcher.stdout.read().count(b"saved") == 2


def test_a_pod_gets_the_checkout_and_the_arguments(stand_in, tmp_path):
    """The pod is one folder, and its shell is ours."""
    scp = 'cp "$5" "$HERE/${6#*:}"'
    stand_in(
        "gcloud", f'if [[ $4 == scp ]]; then {scp}; else cd "$HERE" && env -u HF_TOKEN bash -c "${{6#--command=}}"; fi'
    )
    stand_in("make", "mkdir -p .venv/bin; touch .venv/bin/activate")
    stand_in("python3")
    stand_in("uv")
    stand_in("lbm", 'echo "$LBM_CACHE $LBM_PLATFORM $HF_TOKEN" > "$HERE/cache"')
    assert launch("tpu.sh", TPU="pod", ZONE="zone", LBM_CACHE="gs://a b/$(touch x)", HF_TOKEN="hush `touch x`") == 0
    jobs.wait_until(lambda: (tmp_path / "cache").exists() and (tmp_path / "cache").read_text(), 20)
    assert all(call[-2:] == ["--zone=zone", "--worker=all"] for call in calls("gcloud"))
    assert calls("make")[0][:2] == ["setup", "EXTRA=tpu"]
    assert calls("lbm") == [["train", *ARGUMENTS, "--coordinator", "auto"]]
    assert (tmp_path / "cache").read_text() == "gs://a b/$(touch x) tpu hush `touch x`\n"
    assert "hush" not in str(calls("gcloud"))
    assert not (tmp_path / "lbm-tokens").exists()


def test_a_machine_with_a_gpu_does_not_train_on_its_cpu(stand_in, monkeypatch):
    stand_in("nvidia-smi")
    stand_in("lbm", 'printf %s "$LBM_PLATFORM" > platform')
    assert launch("local.sh") == 0
    monkeypatch.setenv("LBM_PLATFORM", Path("platform").read_text())
    with pytest.raises(LbmError, match=r"JAX would run on the cpu.*cuda12"):
        train(load_config("tiny"), "run")


def test_a_skypilot_node_gets_the_arguments(stand_in, tmp_path):
    stand_in("sky")
    stand_in("lbm")
    assert launch("skypilot.sh", LBM_CACHE="s3://cache", HF_TOKEN="hush") == 0
    ((*passed, cache, _, arguments),) = calls("sky")
    assert "--secret HF_TOKEN" in " ".join(passed)
    assert "hush" not in " ".join(passed)
    task = yaml.safe_load((LAUNCH / "skypilot.yaml").read_text())
    node = {"NUM_NODES": "2", "NODE_RANK": "1", "NUM_GPUS_PER_NODE": "1", "NODE_IPS": "first\nsecond"}
    environment = {f"SKYPILOT_{name}": value for name, value in node.items()}
    environment |= task["envs"] | dict(each.split("=", 1) for each in (cache, arguments))
    (tmp_path / "launch").symlink_to(LAUNCH)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()
    subprocess.run(["bash", "-c", task["run"]], env=os.environ | environment, check=True)
    assert calls("lbm") == [["train", *ARGUMENTS, "--coordinator", "first:8476", "--processes", "2", "--process", "1"]]


@pytest.mark.slow
def test_the_skypilot_file_passes_skypilots_schema(tmp_path):
    if not (python := os.environ.get("LBM_TEST_SKYPILOT")):
        pytest.skip("needs SkyPilot: `make test-slow` installs it")
    code = """
import sys, yaml
from sky.utils import common_utils, schemas
task = yaml.safe_load(sys.stdin)
task["envs"] = {name: value or "given by --env" for name, value in task["envs"].items()}
common_utils.validate_schema(task, schemas.get_task_schema())
common_utils.validate_schema(task["resources"], schemas.get_resources_schema())
"""
    environment = {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}

    def check(text):
        return subprocess.run([python, "-c", code], input=text, env=environment, capture_output=True, text=True)

    text = (LAUNCH / "skypilot.yaml").read_text()
    assert (result := check(text)).returncode == 0, result.stderr
    assert "use_spott" in check(text.replace("use_spot", "use_spott")).stderr


@pytest.mark.slow
def test_the_jobset_passes_its_schema_and_has_a_command_that_lbm_takes(monkeypatch):
    if not (folder := os.environ.get("LBM_TEST_JOBSET")):
        pytest.skip("needs JobSet's schema: `make test-slow` installs it")
    monkeypatch.syspath_prepend(folder)
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    def is_valid(text):
        """The models refuse a wrong type or a missing key, and drop an unknown key."""
        return JobsetV1alpha2JobSet.from_dict(yaml.safe_load(text)).to_dict() == yaml.safe_load(text)

    text = (LAUNCH / "jobset.yaml").read_text()
    assert is_valid(text)
    assert not is_valid(text.replace("backoffLimit", "backofLimit"))
    with pytest.raises(ValueError, match="replicas"):
        is_valid(text.replace("replicas: 2", "replicas: two"))
    (job,) = yaml.safe_load(text)["spec"]["replicatedJobs"]
    (container,) = job["template"]["spec"]["template"]["spec"]["containers"]
    parsed = []
    monkeypatch.setattr(cli_train, "run", parsed.append)
    assert main(container["args"]) == 0
    assert parsed[0].coordinator == "auto"
