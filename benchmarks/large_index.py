"""Opens an index of 100 million frames, without images. Building it takes some minutes and 15 GB of disk."""

import json
import os
import tempfile
import time
from pathlib import Path

import psutil
import synthetic

EPISODES, STEPS, SHARDS = 500, 200, 1000  # Of each shard.


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["LBM_CACHE"] = str(folder / "cache")
        synthetic.write_dataset(folder / "shard", EPISODES, STEPS, EPISODES, cameras=())
        synthetic.repeat_dataset(folder / "shard", folder / "data", SHARDS)
        mixture, started = synthetic.write_mixture(folder, "./data", cameras=()), time.monotonic()
        synthetic.open_batches(mixture)
        indexed, before = time.monotonic(), psutil.Process().memory_info()
        batches = synthetic.open_batches(mixture)
        batches.training(0)
        opened, after = time.monotonic(), psutil.Process().memory_info()
        report = {
            "frames": EPISODES * STEPS * SHARDS,
            "index_bytes": sum(path.stat().st_size for path in folder.glob("cache/index/*/*")),
            "index_seconds": indexed - started,
            "open_and_first_batch_seconds": opened - indexed,
            "added_resident_bytes": after.rss - before.rss,
            "process_private_bytes": after.rss - after.shared,
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
