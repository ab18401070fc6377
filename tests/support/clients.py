"""Made-up descriptions of robots, and real servers on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
import types

from lbm_jax.client.robot import Robot
from lbm_jax.robot.embodiment import Embodiment


def description(*fields, state=(), **changes):
    """The action fields are named by their numbers."""
    action = [{"name": str(number)} | field for number, field in enumerate(fields)]
    robot = Embodiment.model_validate({"name": "toy", "rate_hz": 10, "state": state, "action": action})
    parts = robot.model_dump(mode="json", exclude_none=True, include={"state", "action", "rate_hz"})
    for values, field in zip(parts["action"], robot.action, strict=True):
        values["hold"] = field.holds_by
    return parts | {"embodiment": "toy", "chunk_steps": 16, "history_steps": []} | changes


def robot_of(*fields, **changes):
    return Robot.of(description(*fields, **changes))


@contextlib.contextmanager
def serving(run, *flags, port=0, key=""):
    """It must end cleanly, and print no traceback."""
    command = [sys.executable, "-m", "lbm_jax", "serve", str(run), f"--port={port}", *flags]
    with tempfile.TemporaryFile("w+") as errors:
        options = {"stdout": subprocess.PIPE, "stderr": errors, "text": True, "env": os.environ | {"LBM_API_KEY": key}}
        with subprocess.Popen(command, **options) as process:
            try:
                address = process.stdout.readline().rpartition(" ")[2].strip()
                assert address, (errors.seek(0), errors.read())
                yield types.SimpleNamespace(address=address, port=int(address.rpartition(":")[2]), pid=process.pid)
            finally:
                process.terminate()
        errors.seek(0)
        text = errors.read()
        assert (process.returncode, "Traceback" in text) == (0, False), text


def driver(act, history=()):
    """A policy for rollouts, from a function of an observation and a seed."""
    return types.SimpleNamespace(
        describe=lambda name: {"history_steps": history},
        infer=lambda observation, name, seed: {"actions": act(observation, seed)},
    )
