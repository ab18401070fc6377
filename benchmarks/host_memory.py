"""Watches the memory of a real `lbm train` and its loader worker over 20,000 steps and 100 saves, on made-up data.

`growth` is the last quarter's median over the second quarter's; the first has the compiler and the filling of buffers.
The target is at most 1.02.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import synthetic


def last_step(run: Path) -> int:
    with contextlib.suppress(OSError, IndexError):
        return json.loads((run / "metrics.jsonl").read_text().split("\n")[-2])["step"]
    return 0


def usage(job: psutil.Process) -> tuple[float, int, int]:
    """Megabytes, with shared pages counted once, open files, and threads."""
    family = [job, *job.children(recursive=True)]
    megabytes = sum(each.memory_full_info().pss for each in family) / 1e6
    return megabytes, sum(each.num_fds() for each in family), sum(each.num_threads() for each in family)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        folder, quarters = Path(name), [[], [], [], []]
        synthetic.write_dataset(folder / "data", episodes=40, steps=100, per_shard=10)
        values = {"mixture": synthetic.write_mixture(folder, "./data"), "steps": steps, "save_every": steps // 100}
        values |= {"batch_size": 4, "workers": 1, "held_out_batches": 1}
        command = [sys.executable, "-m", "lbm_jax", "train", "tiny", f"--workdir={folder / 'run'}"]
        with psutil.Popen(
            [*command, *(f"--config.{k}={v}" for k, v in values.items())], stdout=subprocess.DEVNULL
        ) as job:
            while job.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    found = usage(job)
                    if 0 < (step := last_step(folder / "run")) < steps:
                        quarters[4 * step // steps].append(found)
                time.sleep(1)
    if job.returncode:
        sys.exit(job.returncode)
    medians = ([round(statistics.median(each[kind] for each in part)) for part in quarters] for kind in range(3))
    report = dict(zip(("megabytes", "open_files", "threads"), medians, strict=True))
    print(json.dumps({"growth": report["megabytes"][3] / report["megabytes"][1], **report}))


if __name__ == "__main__":
    main()
