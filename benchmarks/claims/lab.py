"""Runs an experiment's commands, one on each core. Each runs once, and its cost is noted."""

import contextlib
import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import filelock

from lbm_jax.io import atomic

LBM = sys.executable, "-m", "lbm_jax"

_stopping = threading.Event()  # After a failure or Ctrl-C, no other command starts.


def at_once(function, items):
    """Calls `function` on every item, each in its own thread. The commands in it wait for a free core."""
    items = list(items)
    with ThreadPoolExecutor(max(1, len(items))) as pool:
        futures = [pool.submit(function, item) for item in items]
        try:
            for future in as_completed(futures):
                future.result()
        except BaseException:
            _stopping.set()
            raise
    return [future.result() for future in futures]


class Lab:
    """Several experiments may share a folder, also at the same time. They then share its cores and finished jobs."""

    def __init__(self, workdir: Path):
        self.folder, self.jobs = workdir.absolute(), {}
        self._cores = sorted(os.sched_getaffinity(0))

    def run(self, name: str, *command, resumes: bool = True) -> str:
        """The command runs in the lab's folder. It makes the folder `name`, which is returned."""
        words, stem = list(map(str, command)), self.folder / "jobs" / name
        receipt, log, lock = (Path(f"{stem}.{suffix}") for suffix in ("json", "log", "lock"))
        shown = shlex.join(["lbm", *words[len(LBM) :]] if command[: len(LBM)] == LBM else words[1:])
        stem.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock):
            if not receipt.exists():
                with self._free_core() as core, log.open("a") as output:
                    print(time.strftime("%X"), shown, flush=True)
                    if not resumes:
                        shutil.rmtree(self.folder / name, ignore_errors=True)
                    start, pinned = time.monotonic(), ["taskset", "--cpu-list", str(core), *words]
                    ended = subprocess.run(pinned, cwd=self.folder, stdout=output, stderr=output)
                if ended.returncode:
                    print(f"{shown} failed. See {log}, then run this script again to go on.", file=sys.stderr)
                    sys.exit(1)
                seconds = round(time.monotonic() - start)
                atomic.write_json(receipt, {"command": shown, "seconds": seconds, "cpu": _processor()})
            self.jobs[name] = json.loads(receipt.read_text())
        if self.jobs[name]["command"] != shown:
            sys.exit(f"{receipt} is of another command than `{shown}`. Name a new --workdir.")
        return name

    def write(self, stem: str, document: dict) -> str:
        """A YAML file, named after its content too, so that no finished job is taken for one with another file."""
        text = json.dumps({"format_version": 1} | document, indent=1)
        name = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:6]}.yaml"
        atomic.write_bytes(self.folder / name, text.encode())
        return name

    @contextlib.contextmanager
    def _free_core(self):
        while not _stopping.is_set():
            for core in self._cores:
                lock = filelock.FileLock(self.folder / "jobs" / f"core_{core}.lock")
                with contextlib.suppress(filelock.Timeout):
                    lock.acquire(blocking=False)
                if lock.is_locked:
                    try:
                        yield core
                    finally:
                        lock.release()
                    return
            time.sleep(0.5)
        sys.exit(1)


def _processor() -> str:
    lines = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return next(lines, platform.machine()).rpartition(": ")[2]
