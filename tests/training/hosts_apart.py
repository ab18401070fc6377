"""Kills and partitions hosts that share only a network with a bucket on it. Run it in namespaces of its own.

Each host has its own network, name and disk. The arguments are a folder, the number of kills, and overrides as JSON.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import bucket_server
from lbm_jax.io import buckets
from lbm_jax.io.storage import location
from lbm_jax.training.run_folder import RunFolder
from tests.support import jobs

RUN, INTERVAL, HOSTS = "s3://robots/run", 3, 3


def address(number):
    return f"10.77.0.{number + 2}"


def shell(script):
    subprocess.run(["bash", "-ec", script], check=True)


def connect_hosts():
    shell("mount -t tmpfs none /run; ip link set lo up; ip link add switch up type bridge")
    shell("ip address add 10.77.0.1/24 dev switch")
    for host in range(HOSTS):
        shell(f"ip netns add h{host}; ip link add port{host} up master switch type veth peer eth netns h{host}")
        shell(f"ip -n h{host} address add {address(host)}/24 dev eth; ip -n h{host} link set eth up")
        shell(f"ip -n h{host} link set lo up")


def main(folder, kills, overrides):
    rng, disks, run, samples = random.Random(0), folder / "disks", RunFolder(location(RUN)), {}
    overrides |= {"steps": 3 * INTERVAL * (kills + 2), "save_every": INTERVAL, "held_out_batches": 0, "batch_size": 12}
    with jobs.started(folder / "unbroken", overrides | {"save_every": 10**6}) as job:
        expected = job.ends_with(0, jobs.TIMEOUT + overrides["steps"]).batches()

    def on_host(number):
        (disks / str(number)).mkdir(parents=True, exist_ok=True)
        script = f'hostname {address(number)}; mount --bind "$0/{number}" "$0"; exec "$@"'
        return ["ip", "netns", "exec", f"h{number}", "unshare", "--uts", "bash", "-ec", script, disks]

    def started(processes, **changes):
        own = {"LBM_CACHE": "s3://robots/cache", "XDG_CACHE_HOME": str(disks), "TMPDIR": str(disks), "SHORT_LEASE": "1"}
        data = [f"--dataset={name}=s3://robots/{name}" for name in ("arm", "rover")]
        options = {"processes": processes, "prefix": on_host, "host": address(0), "environment": lambda number: own}
        return jobs.started(RUN, overrides | changes, *data, **options)

    def newest():
        return max(run.saved_steps(), default=0)

    def note_samples(job, start):
        for step, parts in enumerate(zip(*map(job.samples, range(len(job.processes))), strict=False), start):
            samples[step] = sorted(sample for part in parts for sample in part)
            assert samples[step] == expected[step]

    connect_hosts()
    with bucket_server.serving("10.77.0.1") as server:
        os.environ.update(server.environment)
        for name in ("arm", "rover"):
            server.upload(Path(overrides["mixture"]).parent / f"{name} data", name)
        during_saves = most_lost = 0
        for kill in range(kills):
            start = newest()
            with started(2) as job:
                if kill % 5 == 4:  # While it starts.
                    time.sleep(rng.uniform(0, 25))
                else:
                    taken = rng.randint(1, 2 * INTERVAL + 1)
                    job.wait_until(lambda: len(job.samples(0)) >= taken)  # noqa: B023
                    time.sleep(rng.uniform(0, 1.5))
                rng.choice(job.processes).kill()
                time.sleep(rng.uniform(0, 0.3))  # The other goes on for a moment.
                job.kill()
                note_samples(job, start)
                most_lost = max(most_lost, start + len(job.samples(0)) - newest())
            assert newest() >= start
            during_saves += any(int(name) > newest() for name in buckets.list_folder(run.place / "checkpoints")[1])
            print(f"Kill {kill + 1}: step {newest()} is saved.", file=sys.stderr)
        assert most_lost <= 2 * INTERVAL

        start = newest()
        with started(2, stall_seconds=30) as job:
            job.wait_until(lambda: len(job.samples(0)) >= 2)
            shell("ip link set port1 down")
            assert {process.wait(90) for process in job.processes} == {1}, job.output(0) + job.output(1)
            note_samples(job, start)
        shell("ip link set port1 up")

        start = newest()
        server.degrade()
        last = min(overrides["steps"], start + 2 * INTERVAL)
        with started(HOSTS, stall_seconds=jobs.TIMEOUT) as job:  # A resume would keep the short limit.
            job.wait_until(lambda: time.sleep(1) or newest() >= last)
            written = server.degrade()["checkpoint_bytes_by_host"]
            job.processes[1].terminate()
            statuses = {process.wait(jobs.TIMEOUT) for process in job.processes}
            assert statuses in ({0}, {143}), job.output()
            note_samples(job, start)
        assert len(written) == HOSTS
        buckets.download({run.place / "metrics.jsonl": folder / "metrics.jsonl"})
        reached = newest()
    steps = [line["step"] for line in jobs.lines(folder) if "loss" in line]
    assert steps == [step + 1 for step in sorted(samples)[:reached]] == list(range(1, reached + 1))
    unbroken = jobs.losses(folder / "unbroken")
    assert jobs.losses(folder) == pytest.approx({step: unbroken[step] for step in steps}, rel=1e-3)
    share = max(written.values()) * HOSTS / sum(written.values())
    print(json.dumps({"steps": reached, "during_saves": during_saves, "most_lost": most_lost, "largest_share": share}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
