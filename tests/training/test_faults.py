"""Real processes that are killed, run out of disk, or lose a worker."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from lbm_jax.policy.bundle import load_bundle
from tests.support import jobs, toys

pytestmark = pytest.mark.slow

KILLS, INTERVAL = int(os.environ.get("LBM_TEST_KILLS", "3")), 3


def newest(run):
    return max((int(path.parent.name) for path in run.glob("checkpoints/*[0-9]/commit_success.txt")), default=0)


def test_kills_at_random_moments_lose_little_and_change_nothing(toy_overrides, tmp_path):
    steps, rng, run = 4 * INTERVAL * KILLS, random.Random(0), tmp_path / "killed"
    overrides = toy_overrides | {"steps": steps, "save_every": INTERVAL, "held_out_batches": 0}
    with jobs.started(tmp_path / "unbroken", overrides, processes=2) as job:
        job.ends_with(0, jobs.TIMEOUT + 2 * steps)
    losses, during_saves = [], 0
    for kill in range(KILLS):
        start = newest(run)
        with jobs.started(run, overrides, processes=2, step_seconds=0.1) as job:
            if kill % 5 == 4:  # While it starts.
                time.sleep(rng.uniform(0, 12))
            else:
                taken = rng.randint(1, 3 * INTERVAL)
                job.wait_until(lambda: len(job.samples(0)) >= taken)  # noqa: B023
                if kill % 2 == 0:
                    job.wait_until(lambda: any(run.glob("checkpoints/*-tmp")))
                time.sleep(rng.uniform(0, 0.1))
            completed = newest(run)
            rng.choice(job.processes).kill()
            time.sleep(rng.uniform(0, 0.2))  # The other goes on for a moment.
            job.kill()
            reached = start + len(job.samples(0))
        during_saves += reached > start and any(run.glob("checkpoints/*-tmp"))
        losses.append(reached - newest(run))
        assert newest(run) >= completed >= start
        assert 0 <= losses[-1] <= 2 * INTERVAL
        if (run / "policy/policy.json").exists():
            assert load_bundle(run).manifest.step <= newest(run)
    print(f"{KILLS} kills, {during_saves} during a save. Most steps lost: {max(losses)}, at {INTERVAL} a save.")
    assert during_saves >= KILLS // 5 + 1
    with jobs.started(run, overrides, processes=2) as job:
        job.ends_with(0, jobs.TIMEOUT + 2 * steps)
    assert [line["step"] for line in jobs.lines(run) if "loss" in line] == list(range(1, steps + 1))
    assert jobs.losses(run) == jobs.losses(tmp_path / "unbroken")
    np.testing.assert_equal(load_bundle(run).weights, load_bundle(tmp_path / "unbroken").weights)
    assert not [*run.rglob("*-tmp"), *run.rglob("*.partial")]


def test_hosts_that_share_only_a_bucket_survive_kills_and_a_partition(toy_overrides, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "--mount"]
    if not shutil.which("ip") or subprocess.run([*isolated, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    kills = os.environ.get("LBM_TEST_KILLS", "1")
    arguments = tmp_path, kills, json.dumps(toy_overrides | {"model.width": 128}, default=str)
    command = [*isolated, sys.executable, "-m", "tests.training.hosts_apart", *arguments]
    print(found := json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    assert found["largest_share"] <= 1.5
    assert found["during_saves"] >= int(kills) // 5


def test_a_full_disk_ends_the_job_and_keeps_the_run(toy_run, toy_overrides, tmp_path):
    """The disk is a small tmpfs that only this job sees."""
    isolated = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*isolated, "mount", "-t", "tmpfs", "disk", tmp_path]).returncode:
        pytest.skip("needs the right to mount a tmpfs in a namespace")
    run, disk = shutil.copytree(toy_run, tmp_path / "run"), tmp_path / "disk"
    shutil.rmtree(run / "checkpoints/6")
    disk.mkdir()
    script = """mount -t tmpfs -o size=20m disk disk && cp -r run disk && head -c 200000 /dev/zero > disk/room
        cat /dev/zero &> disk/rest; rm disk/room; "$@"; status=$?; cp -r disk/run after; exit $status"""
    command = [sys.executable, "-m", "lbm_jax", "train", "tiny", "--workdir=disk/run", *toys.flags(toy_overrides)]
    result = subprocess.run(
        [*isolated, "bash", "-c", script, "bash", *command], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    assert "No space left on device" in result.stderr.splitlines()[-1]
    with jobs.started(tmp_path / "after", toy_overrides) as job:
        job.ends_with(0)
    # `toy_run` was compiled with other flags, which changes the last bit on some CPUs.
    assert jobs.losses(tmp_path / "after") == pytest.approx(jobs.losses(toy_run), rel=1e-5)


def test_a_dead_worker_ends_the_job(toy_overrides, tmp_path):
    overrides = toy_overrides | {"workers": 1, "steps": 10_000, "held_out_batches": 0}
    with jobs.started(tmp_path, overrides, step_seconds=0.1) as job:
        job.wait_until(lambda: jobs.losses(tmp_path))
        (worker,) = (
            each for each in psutil.Process(job.processes[0].pid).children() if "spawn_main" in str(each.cmdline())
        )
        worker.send_signal(signal.SIGKILL)
        job.ends_with(1, seconds=60)
        assert "lbm: A loader worker died with status -9" in job.output()
        assert "Traceback" not in job.output()
