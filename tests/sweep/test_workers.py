"""Sweeps of real processes on loopback."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support import compiling, jobs

pytestmark = pytest.mark.slow

TRIALS = [{"weights": {"arm": 1}}, {"config": {"optimizer.learning_rate": 1e30}}, {"weights": {"arm": 0}}]


def start(file, workdir, *flags):
    command = [sys.executable, "-m", "lbm_jax", "sweep", file, f"--workdir={workdir}", "--json", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | compiling.QUICKLY)


def test_local_workers_survive_a_kill_and_repeat_nothing(write_sweep, tmp_path):
    file, trials = write_sweep(trials=TRIALS, config={"steps": 100, "save_every": 20}), tmp_path / "sweep/trials"
    with start(file, trials.parent, "--workers=2") as killed:
        jobs.wait_until(lambda: jobs.saved_steps(trials / "search-3/seed-0") or killed.poll() is not None)
        for process in [*psutil.Process(killed.pid).children(recursive=True), killed]:
            process.kill()
    saved = jobs.saved_steps(trials / "search-3/seed-0")[-1]
    finished = {
        path: path.read_bytes()
        for path in trials.glob("*/*/metrics.jsonl")
        if not jobs.saved_steps(path.parent) and (path.parent / "policy").exists()
    }
    with start(file, trials.parent) as second:
        results = json.load(second.stdout)
    assert finished
    assert finished == {path: path.read_bytes() for path in finished}
    assert {"step": saved, "resumed_from": saved} in jobs.lines(trials / "search-3/seed-0")
    assert (results["finished"], results["trials"], results["failed"]) == (True, 4, 1)
