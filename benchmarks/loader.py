"""Compares the loader with tf.data, and with decoding and resizing alone, on 1 GB of 256 px JPEG episodes.

A sample is two images at 224 px, a state, an instruction and 48 actions. The contenders take turns, and each figure
is the median over the rounds. The loader's CPU time includes its two workers and the process that receives their
batches. The ceiling runs in two processes as well, since two threads of one core slow each other.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import synthetic

from lbm_jax.data.datasets.images import decode_image
from lbm_jax.robot.codec import resize

ROOT = Path(__file__).resolve().parents[1]
STEPS, SAMPLES, ROUNDS, WORKERS = 100, 1920, 7, 2


def rate(work: Callable[[], object]) -> float:
    """Samples per CPU-second of this process and all its children, from rest to rest, so that prefetching cancels."""
    before = cpu_seconds_at_rest()
    work()
    return SAMPLES / (cpu_seconds_at_rest() - before)


def cpu_seconds_at_rest() -> float:
    processes, earlier = [psutil.Process(), *psutil.Process().children()], -1.0
    while (now := sum(sum(each.cpu_times()[:2]) for each in processes)) > earlier + 0.015:
        earlier = now
        time.sleep(0.15)
    return now


def take(stream: Iterator) -> None:
    for _ in range(SAMPLES // synthetic.BATCH):
        next(stream)


def decode_and_resize(images: list[bytes]) -> None:
    """One worker's share, from memory, with the loader's own decoder and resizer."""
    for number in range(SAMPLES * len(synthetic.CAMERAS) // WORKERS):
        resize(decode_image(images[number % len(images)]), synthetic.SETTINGS)


def compare(mixture: Path, dataset: Path) -> dict[str, Any]:
    subprocess.run(["make", "-s", "-C", ROOT, "build/tensorflow/.ready"], check=True, stdout=sys.stderr)
    command = [ROOT / "build/tensorflow/bin/python", ROOT / "benchmarks/tf_data_baseline.py", dataset / "*.tfrecord-*"]
    environment = os.environ | {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
    images = synthetic.jpegs(64)
    with (
        contextlib.closing(synthetic.open_batches(mixture).stream(0, 10**6, WORKERS)) as stream,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as peer,
        multiprocessing.get_context("spawn").Pool(WORKERS) as pool,
    ):
        about = json.loads(peer.stdout.readline())

        def baseline(antialias: bool) -> None:
            print(SAMPLES, int(antialias), file=peer.stdin, flush=True)
            about.update(json.loads(peer.stdout.readline()))

        contenders = {
            "loader": lambda: take(stream),
            "ceiling": lambda: pool.map(decode_and_resize, [images] * WORKERS, chunksize=1),
            "baseline": lambda: baseline(True),  # The loader's filter.
            "baseline_without_antialiasing": lambda: baseline(False),
        }
        _, *rounds = ({name: rate(work) for name, work in contenders.items()} for _ in range(1 + ROUNDS))
    return {
        "vs_baseline": statistics.median(each["loader"] / each["baseline"] for each in rounds),
        "of_ceiling": statistics.median(each["loader"] / each["ceiling"] for each in rounds),
        "samples_per_cpu_second": {name: statistics.median(each[name] for each in rounds) for name in contenders},
        "baseline": about,
    }


def start_and_memory(mixture: Path) -> dict[str, float]:
    """The index and the statistics are built first. Opening keeps nothing in memory from one time to the next."""
    started = time.monotonic()
    synthetic.open_batches(mixture)
    indexed = time.monotonic()
    batches = synthetic.open_batches(mixture)
    batches.training(0)
    first = time.monotonic()
    with contextlib.closing(batches.stream(0, 10**6, WORKERS)) as stream:
        peak = 0
        for _ in range(300):
            next(stream)
            peak = max(peak, *(each.memory_info().rss for each in psutil.Process().children()))
    return {"index_seconds": indexed - started, "first_batch_seconds": first - indexed, "worker_peak_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object on one line")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["LBM_CACHE"] = str(folder / "cache")
        episode_bytes = STEPS * len(synthetic.CAMERAS) * statistics.mean(map(len, synthetic.jpegs(16)))
        synthetic.write_dataset(folder / "once/data", round(1e9 / episode_bytes), STEPS, per_shard=16)
        synthetic.repeat_dataset(folder / "once/data", folder / "tenfold/data", 10)
        once, tenfold = (synthetic.write_mixture(folder / name, "./data") for name in ("once", "tenfold"))
        report = {"dataset_bytes": sum(path.stat().st_size for path in folder.glob("once/data/*"))}
        report |= start_and_memory(once) | {"ten_times_the_data": start_and_memory(tenfold)}
        report = compare(once, folder / "once/data") | report
    print(json.dumps(report, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
