import json
import os
import socket
import subprocess
import sys

import av
import pytest

from lbm_jax.cli.main import main
from tests.support import toys


def lbm(*arguments, **environment):
    command = [sys.executable, "-m", "lbm_jax", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, lbm_jax.cli.main as m\ntry: m.main(['--help'])\nfinally: print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"lbm_jax.cli.train", "demo"} <= set(words)
    assert not {"jax", "mujoco", "tensorflow_datasets", "numpy"} & set(words)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("train tiny --workdir run --config.batchsize=4", "Did you mean 'batch_size'?"),
        ("train tiny --workdir run --config.steps", "Write --config.steps=VALUE."),
        ("train tinny --workdir run", "Did you mean 'tiny'?"),
        ("train tiny --workdir run --config.mixture bridge", "pass --data-root"),
        ("train tiny --workdir run --config.mixture=broken.yaml", "broken.yaml, line 2: not valid YAML"),
        ("train tiny --workdir broken.yaml", "is a file. Name a folder."),
        ("record --embodiment widowx --task pick_place --episodes 1 --out run", "Choose from: atlas, atlas_mts, ramen"),
        ("record --embodiment atlas --task pickplace --episodes 1 --out run", "Did you mean 'pick_place'?"),
        ("eval run", "Name a policy folder"),
        ("eval run --config.steps=1", "takes no config"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, remedy):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.yaml").write_text("sources: [\n")
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert remedy in err
    assert not (tmp_path / "run").exists()


def test_an_unreachable_hub_gives_the_remedy(toy_mixture, tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))  # Ours, and not listening.
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        result = lbm("train", "tiny", "--workdir", tmp_path / "run", f"--config.mixture={toy_mixture}", **hub)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert "cannot get 'google-t5/t5-small'" in result.stderr
    assert "--config.model.text.encoder=FOLDER" in result.stderr


def test_a_failed_write_names_the_file(tmp_path):
    command = [sys.executable, "-m", "lbm_jax", "record", "--embodiment=ramen", "--task=pick_place", "--episodes=1"]
    limited = ["bash", "-c", 'ulimit -f 20; exec "$@"', "bash", *command, "--out", tmp_path]
    result = subprocess.run(limited, capture_output=True, text=True)
    assert result.returncode == 2
    assert "tfrecord-00000: File too large. Check" in result.stderr


def test_a_policy_without_a_simulator_says_what_to_read_instead(toy_run, capsys):
    assert main(["eval", str(toy_run)]) == 2
    assert "--offline" in capsys.readouterr().err


def test_record_prints_one_object(tmp_path, capsys):
    command = "record --embodiment ramen --task pick_place --episodes 1 --json"
    assert main([*command.split(), "--out", str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out) == {"episodes": 1, "attempts": 1}


@pytest.mark.slow
def test_the_demo_resumes_and_agrees_with_eval(t5_folder, tmp_path, monkeypatch, capsys):
    from lbm_jax.training import outputs

    def interrupt(*arguments):
        raise KeyboardInterrupt

    overrides = toys.SMALL_MODEL | {"model.text.encoder": t5_folder, "steps": 4, "save_every": 2, "held_out_batches": 0}
    command = [
        "demo",
        "--workdir",
        str(tmp_path),
        "--demonstrations=1",
        "--episodes=1",
        "--json",
        *toys.flags(overrides),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "save_bundle", interrupt)
        assert main(command) == 130
    recorded = {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/*/*.tfrecord-*")}
    assert len(recorded) == 3

    assert main([*command, "--demonstrations=2"]) == 2
    assert main(command) == 0
    report = json.loads(capsys.readouterr().out)
    assert recorded == {path: path.stat().st_mtime_ns for path in tmp_path.glob("data/*/*.tfrecord-*")}
    assert '"resumed_from": 2' in (tmp_path / "metrics.jsonl").read_text()
    assert [result["embodiment"] for result in report["results"]] == ["atlas", "atlas_mts", "ramen"]
    with av.open(report["video"]) as video:
        assert next(video.decode()).to_ndarray(format="rgb24").std() > 20

    assert main(["eval", str(tmp_path), "--embodiment=ramen", "--episodes=1", "--json"]) == 0
    evaluated = json.loads(capsys.readouterr().out)
    (result,), (log,) = evaluated["results"], (tmp_path / "evals").iterdir()
    assert evaluated["log"] == str(log)
    assert result == report["results"][2]
    assert {"embodiment", "task", "episodes", "successes", "interval", "seconds"} <= result.keys()
