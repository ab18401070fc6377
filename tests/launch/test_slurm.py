"""The Slurm launcher under a real Slurm: one node on loopback, with its own key, ports and folders."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lbm_jax.io.schema import read_json
from lbm_jax.io.storage import location
from lbm_jax.policy.bundle import load_bundle
from tests.support import compiling, jobs, toys

pytestmark = pytest.mark.slow

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=60).stdout.strip()


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    if not shutil.which("slurmctld") and not os.environ.get("CI"):
        pytest.skip("needs Slurm: apt-get install slurm-wlm")
    folder, host, ports = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0], [0, 0]
    while ports[0] == ports[1]:
        ports = [jobs.free_port(), jobs.free_port()]
    (folder / "slurm.conf").write_text(SETTINGS.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    for name, value in compiling.QUICKLY.items():
        monkeypatch.setenv(name, value)
    (folder / "munge.key").write_bytes(os.urandom(128))
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge)
        jobs.wait_until((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        jobs.wait_until(lambda: slurm("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield
        slurm("scancel", "--partition=all")
        jobs.wait_until(lambda: not slurm("squeue", "--noheader"), 60)


@pytest.mark.usefixtures("cluster")
def test_a_job_of_two_tasks_is_warned_saves_is_requeued_and_finishes(
    toy_overrides, tmp_path, monkeypatch, pytestconfig
):
    (tmp_path / "lbm").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{jobs.SPIED_LBM}" "$@"\n')
    (tmp_path / "lbm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in {"SAMPLES_FILE": os.devnull, "STEP_SECONDS": "0.3", "JAX_PLATFORMS": "cpu"}.items():
        monkeypatch.setenv(name, value)
    run, log = tmp_path / "it's a $(run)", tmp_path / "log"
    flags = toys.flags(toy_overrides | {"steps": 20, "save_every": 100, "held_out_batches": 0})
    script = Path(pytestconfig.rootpath, "launch/slurm.sh")
    job = slurm("sbatch", "--parsable", "--ntasks=2", f"--output={log}", script, "tiny", f"--workdir={run}", *flags)

    def state():
        return slurm("squeue", "--noheader", "--states=all", f"--job={job}", "--format=%T")

    jobs.wait_until(lambda: jobs.losses(run) or state() == "FAILED")
    slurm("scancel", "--signal=TERM", job)  # To the tasks alone, as the warning is. That comes only every 30 s.
    jobs.wait_until(lambda: state() in ("PENDING", "FAILED", "COMPLETED"))
    assert state() == "PENDING", log.read_text()
    (stopped,) = jobs.saved_steps(run)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+6")  # Its revoked credential expires in 5 s.
    jobs.wait_until(lambda: state() in ("FAILED", "COMPLETED"))
    assert state() == "COMPLETED", log.read_text()
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert {"step": stopped, "resumed_from": stopped} in jobs.lines(run)
    assert [line["step"] for line in jobs.lines(run) if "loss" in line] == list(range(1, 21))
    assert load_bundle(run).manifest.step == 20


@pytest.mark.usefixtures("bucket", "cluster")
def test_a_sweeps_trials_span_two_tasks_and_one_that_diverges_stops_no_other(toy_overrides, tmp_path):
    content = {
        "base": "tiny",
        "config": toy_overrides | {"held_out_batches": 0},
        "strategy": "list",
        "trials": [{"config": {"optimizer.learning_rate": 1e30}}, {"weights": {"arm": 1}}],
        "objective": {"sources": "arm", "samples": 2},
        "confirmation": {"seeds": 0},
        "slurm": {"ntasks_per_node": 2, "time": "10:00"},
    }
    workdir = tmp_path / "it's a $(sweep)"
    command = ["sweep", str(toys.write_yaml(tmp_path / "a sweep.yaml", content)), f"--workdir={workdir}", "--json"]
    subprocess.run([sys.executable, "-m", "lbm_jax", *command, "--slurm", "--run-root=s3://robots/runs"], check=True)
    jobs.wait_until(lambda: not slurm("squeue", "--noheader"))
    logs = "".join(path.read_text() for path in workdir.glob("slurm/*.out"))
    assert (workdir / "best_mixture.yaml").exists(), logs
    assert "Restart" not in logs
    results = read_json(workdir / "results.json")
    assert [row["state"] for row in results["ranking"]] == ["complete", "complete", "failed"]
    runs = location(f"s3://robots/runs/sweep-{read_json(workdir / 'sweep.json')['id']}")
    assert read_json(runs / "search-2/seed-0/config.json")["starts"][0]["processes"] == 2
