"""Builds LeRobot's environment in build/, and talks to a script there."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

REQUIREMENT = "lerobot[multi-task-dit,smolvla]==0.7.1"
FOLDER = Path(__file__).resolve().parents[1] / "build/lerobot"


class Peer:
    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process
        self.about = self._answer()

    def ask(self, call: str, argument: str) -> Any:
        print(call, argument, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        return json.loads(self._process.stdout.readline() or sys.exit("LeRobot failed. Try again, or pass --no-peer."))


@contextlib.contextmanager
def start(work: dict[str, Any], script: str = "lerobot_baseline.py") -> Iterator[Peer | None]:
    """None if its environment cannot be built."""
    if not _install():
        print(f"Going on without the peer: {REQUIREMENT} needs Python 3.12 or newer, and pip's index.", file=sys.stderr)
        yield None
        return
    command = [FOLDER / "bin/python", Path(__file__).with_name(script), json.dumps(work)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield Peer(process)


def _install() -> bool:
    ready = FOLDER / ".ready"
    if ready.exists() and ready.read_text() == REQUIREMENT:
        return True
    candidates = [sys.executable, *filter(None, map(shutil.which, ("python3.12", "python3.13")))]
    candidates += sorted(
        Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/3.1[23]*/bin/python")
    )
    check = "import sys; sys.exit(sys.version_info < (3, 12))"
    python = next(
        (each for each in candidates if not subprocess.run([each, "-c", check], capture_output=True).returncode), None
    )
    if not python:
        return False
    print(f"Installing {REQUIREMENT} in {FOLDER}. It takes some minutes and 6 GB.", file=sys.stderr)
    commands = [python, "-m", "venv", "--clear", FOLDER], [FOLDER / "bin/pip", "install", "--quiet", REQUIREMENT]
    if any(subprocess.run(command, stdout=sys.stderr).returncode for command in commands):
        return False
    ready.write_text(REQUIREMENT)
    return True
