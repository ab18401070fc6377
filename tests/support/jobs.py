"""Training jobs of real processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import compiling, toys

TIMEOUT = 240
SPIED_LBM = Path(__file__).with_name("spied_lbm.py")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def lines(run):
    return _whole_lines(run / "metrics.jsonl")


def _whole_lines(path):
    return [json.loads(line) for line in (path.read_text() if path.exists() else "").split("\n")[:-1]]


def losses(run):
    return {line["step"]: line["loss"] for line in lines(run) if "loss" in line}


def saved_steps(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdecimal())


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Job:
    def __init__(self, folder, processes):
        self._folder, self.processes = folder, processes

    def output(self, number=0):
        return (self._folder / f"{number}.log").read_text()

    def samples(self, number):
        """For each step, as [place in the draw, source, frame, instruction, digest of the images and actions]."""
        return _whole_lines(self._folder / f"{number}.jsonl")

    def batches(self):
        return [sorted(sum(parts, [])) for parts in zip(*map(self.samples, range(len(self.processes))), strict=True)]  # noqa: RUF017

    def wait_until(self, condition):
        wait_until(lambda: condition() or any(each.poll() is not None for each in self.processes))
        assert condition(), self.output()

    def ends_with(self, status, seconds=TIMEOUT):
        statuses = [process.wait(seconds) for process in self.processes]
        assert set(statuses) == {status}, "\n".join(map(self.output, range(len(statuses))))
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()


@contextlib.contextmanager
def started(
    run,
    overrides,
    *flags,
    processes=1,
    devices=1,
    step_seconds=0,
    environment=lambda number: {},
    prefix=lambda number: [],
    host="127.0.0.1",
    verb="train",
    config="tiny",
):
    """`{process}` in a flag stands for the number of each. `prefix` gives a command that starts it."""
    with tempfile.TemporaryDirectory() as name:
        folder, address = Path(name), f"{host}:{free_port()}"
        job = Job(folder, [])
        command = [sys.executable, SPIED_LBM, verb, config, f"--workdir={run}"]
        try:
            for number in range(processes):
                hosts = [f"--coordinator={address}", f"--processes={processes}", f"--process={number}"]
                own = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu", "STEP_SECONDS": str(step_seconds)}
                own |= {"SAMPLES_FILE": str(folder / f"{number}.jsonl"), **compiling.QUICKLY, **environment(number)}
                with (folder / f"{number}.log").open("w") as log:
                    words = [*prefix(number), *command, *toys.flags(overrides), *hosts * (processes > 1)]
                    words += [flag.format(process=number) for flag in flags]
                    job.processes.append(subprocess.Popen(words, env=os.environ | own, stdout=log, stderr=log))
            yield job
        finally:
            job.kill()
