"""The loader from a loopback bucket that adds 30 ms to each request, against the same data on a local disk.

The run covers less than an epoch, so no block comes from the host's cache twice. Filling the first window counts.
"""

import argparse
import contextlib
import json
import os
import tempfile
import time
import zlib
from pathlib import Path

import folder_bucket
import numpy as np
import synthetic

from lbm_jax.data.mixture import open_mixture

DELAY = 0.03
STEPS = 2000


def timed(batches, workers):
    """Returns the seconds for the run, and the frames and a checksum of each batch."""
    started = time.monotonic()
    with contextlib.closing(batches.stream(0, STEPS, workers)) as stream:
        found = [
            (batch.frame.tolist(), zlib.crc32(batch.observation.images.pixels[..., 99, :, :].copy()))
            for batch in stream
        ]
    return time.monotonic() - started, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--episode-steps", type=int, default=150)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, folder_bucket.serving(temporary, DELAY) as (keys, counters):
        folder = Path(temporary)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(keys, LBM_CACHE=str(folder / "cache"))
        synthetic.write_dataset(folder / "seed", 6000 // arguments.episode_steps, arguments.episode_steps, per_shard=10)
        synthetic.repeat_dataset(folder / "seed", folder / "data", 20)
        paths = {"disk": str(folder / "data"), "bucket": f"s3://{folder_bucket.BUCKET}/data"}
        mixtures = {name: synthetic.write_mixture(folder / name, path) for name, path in paths.items()}
        disk_seconds, expected = timed(synthetic.open_batches(mixtures["disk"]), arguments.workers)
        remote = synthetic.open_batches(mixtures["bucket"])
        before = counters()
        seconds, found = timed(remote, arguments.workers)
        served = {name: count - before[name] for name, count in counters().items()}
        assert found == expected
        used = sorted({frame for frames, _ in found for frame in frames})  # A frame that came twice counts once.
        (source,) = open_mixture(str(mixtures["disk"])).sources
        lengths = [image.length for sample in source.images(np.array(used)) for image in sample.values()]
    report = {
        "images_per_request": len(lengths) / served["requests"],
        "read_over_used": served["bytes"] / sum(lengths),
        "of_disk_rate": disk_seconds / seconds,
        "samples_per_second": STEPS * synthetic.BATCH / seconds,
        "server_busy": served["cpu_seconds"] / seconds,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
