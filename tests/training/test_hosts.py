"""Several real processes, which talk over loopback."""

import os
import shutil
import signal
import subprocess
import sys
import types

import numpy as np
import pytest

from lbm_jax.io import buckets
from lbm_jax.io.storage import location
from lbm_jax.policy.bundle import load_bundle
from tests.support import jobs

pytestmark = pytest.mark.slow

TWO_BY_TWO = {"processes": 2, "devices": 2}


@pytest.fixture(scope="module")
def overrides(toy_overrides):
    """Wide enough for FSDP to split some weights."""
    return toy_overrides | {"steps": 12, "keep_last": 4, "model.width": 128, "augment.shift": 0.1}


def finished(run, overrides, **layout):
    with jobs.started(run, overrides, **layout) as job:
        job.ends_with(0)
        return types.SimpleNamespace(run=run, batches=job.batches(), first=job.samples(0))


@pytest.fixture(scope="module")
def unbroken(overrides, tmp_path_factory):
    return finished(tmp_path_factory.mktemp("unbroken"), overrides | {"fsdp": 4}, **TWO_BY_TWO)


def test_two_processes_of_two_devices_share_the_batch_and_match_one(unbroken, overrides, tmp_path):
    alone = finished(tmp_path, overrides)
    assert unbroken.batches == alone.batches
    assert [[sample[0] for sample in batch] for batch in alone.batches] == [list(range(8))] * 12
    assert set(map(len, unbroken.first)) == {4}
    for ours, theirs in zip(jobs.lines(unbroken.run), jobs.lines(alone.run), strict=True):
        keys = [key for key in theirs if key.startswith(("loss", "gradient", "share", "held_out"))]
        assert [ours[key] for key in keys] == pytest.approx([theirs[key] for key in keys], rel=1e-4)
    weights = load_bundle(alone.run).weights
    for path, weight in load_bundle(unbroken.run).weights.items():
        np.testing.assert_allclose(weight, weights[path], atol=2e-4)


def test_a_run_that_is_stopped_and_then_killed_ends_bit_for_bit_the_same(unbroken, overrides, tmp_path):
    overrides = overrides | {"fsdp": 4}
    with jobs.started(tmp_path, overrides | {"save_every": 100, "workers": 1}, step_seconds=0.3, **TWO_BY_TWO) as job:
        job.wait_until(lambda: 1 in jobs.losses(tmp_path))
        job.processes[1].send_signal(signal.SIGTERM)
        job.ends_with(143)
        (stopped,) = jobs.saved_steps(tmp_path)
        assert f"with step {stopped} saved" in job.output()
        assert load_bundle(tmp_path).manifest.step == stopped == max(jobs.losses(tmp_path)) < 9
    with jobs.started(tmp_path, overrides, step_seconds=0.3, **TWO_BY_TWO) as job:
        job.wait_until(lambda: 10 in jobs.losses(tmp_path))
    assert max(jobs.saved_steps(tmp_path)) < 12
    finished(tmp_path, overrides, **TWO_BY_TWO)
    assert [line["step"] for line in jobs.lines(tmp_path) if "loss" in line] == list(range(1, 13))
    assert jobs.losses(tmp_path) == jobs.losses(unbroken.run)
    np.testing.assert_equal(load_bundle(tmp_path).weights, load_bundle(unbroken.run).weights)


def test_another_layout_goes_on_with_the_same_samples(unbroken, overrides, tmp_path):
    run = shutil.copytree(unbroken.run, tmp_path / "run")
    for step in ("9", "12"):
        shutil.rmtree(run / "checkpoints" / step)
    assert finished(run, overrides | {"workers": 1, "microbatch": 2}, devices=2).batches == unbroken.batches[6:]
    assert jobs.losses(run) == pytest.approx(jobs.losses(unbroken.run), rel=1e-4)


def test_a_frozen_host_ends_the_job(overrides, tmp_path):
    changes = {"fsdp": 4, "stall_seconds": 10, "save_every": 100}
    with jobs.started(tmp_path, overrides | changes, step_seconds=0.3, **TWO_BY_TWO) as job:
        job.wait_until(lambda: 2 in jobs.losses(tmp_path))
        job.processes[0].send_signal(signal.SIGSTOP)  # It has the coordinator, and so is the harder case.
        assert job.processes[1].wait(40) == 1
        assert "Training stalled for 10 s after step" in job.output(1)
        assert "in run_loop" in job.output(1)


def test_hosts_with_different_commands_all_say_so(overrides, tmp_path):
    with jobs.started(tmp_path, overrides, "--config.seed={process}", processes=2) as job:
        job.ends_with(2)
        assert all("The first process has seed=0 (here 1)" in job.output(number) for number in (0, 1))
    assert not (tmp_path / "config.json").exists()


def test_hosts_that_share_only_a_bucket_prepare_once_and_resume(unbroken, overrides, tmp_path, bucket):
    def own_disk(number):
        return {"LBM_CACHE": "s3://robots/shared cache", "XDG_CACHE_HOME": str(tmp_path / str(number))}

    run, overrides = "s3://robots/runs/déjà vu", overrides | {"fsdp": 4, "save_every": 100, "keep_last": 1}
    with jobs.started(
        run, overrides, processes=2, verb="prepare", environment=lambda number: own_disk("cpu" + str(number))
    ) as job:
        assert "Prepared" in job.ends_with(0).output()
    prepared = set(buckets.walk(location("s3://robots/shared cache")))
    assert all(0 < len(list(tmp_path.glob(f"cpu1/**/{kind}/[!.]*"))) < 6 for kind in ("shard", "text"))
    with jobs.started(run, overrides, step_seconds=0.5, environment=own_disk, **TWO_BY_TWO) as job:
        # `Path.glob` fails on a folder that the job removes meanwhile.
        job.wait_until(lambda: any("metrics.jsonl" in files for _, _, files in os.walk(tmp_path / "0")))
        job.processes[0].send_signal(signal.SIGTERM)
        job.ends_with(143)
    assert set(buckets.walk(location("s3://robots/shared cache"))) == prepared
    bucket.degrade()
    finished(run, overrides, environment=lambda number: own_disk("another"), **TWO_BY_TWO)
    assert set(bucket.degrade()["reads_by_chunk"].values()) == {1}  # Now both are on one host.
    place, copy = location(run), tmp_path / "copy"
    buckets.download({place / name: copy / name for name in buckets.walk(place)})
    assert jobs.saved_steps(copy) == [12]
    assert jobs.losses(copy) == jobs.losses(unbroken.run)
    np.testing.assert_equal(load_bundle(copy).weights, load_bundle(unbroken.run).weights)


WARNED_WHILE_COMPILING = """
import os, signal, sys, time
from lbm_jax.runtime import distributed
with distributed.joined(sys.argv[1], 2, int(sys.argv[2])), distributed.watching_for_sigterm() as got_sigterm:
    distributed.wait_for_all("watching")
    if not distributed.is_process_0():
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3)
    print(next((step for step in range(1, 50) if time.sleep(0.1) or got_sigterm()), None))
"""


def test_a_job_heeds_a_sigterm_that_comes_before_its_first_step():
    command = [sys.executable, "-c", WARNED_WHILE_COMPILING, f"127.0.0.1:{jobs.free_port()}"]
    processes = [subprocess.Popen([*command, number], stdout=subprocess.PIPE) for number in "01"]
    assert [each.communicate(timeout=jobs.TIMEOUT)[0].split()[-1] for each in processes] == [b"1"] * 2
