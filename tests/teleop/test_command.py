"""`lbm teleop` as a process, driven through its socket."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import pytest

from lbm_jax import open_dataset
from lbm_jax.tools.inspect import inspect_dataset
from tests.support import browser

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def teleoperating(out):
    """Yields the process, and a function that sends inputs until a frame meets a condition."""
    flags = ["--embodiment=solo", "--task=pick_place", f"--out={out}", "--port=0"]
    with subprocess.Popen([sys.executable, "-m", "lbm_jax", "teleop", *flags], stdout=subprocess.PIPE) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline().decode())[0]
            browser.assert_only_its_own_page_may_ask(url, process.pid)
            with browser.socket_to(url) as socket:

                def press(name, condition):
                    for number in range(3000):
                        inputs = {"hands": {"right": {"move": [0, 0, 1e-4]}}, "presses": [] if number else [name]}
                        socket.send(json.dumps(inputs | {"frames": 10**6}))
                        with contextlib.suppress(TimeoutError):
                            if condition(frame := json.loads(socket.recv(0.02))):
                                return frame
                    raise AssertionError(f"nothing came of {name}")

                yield process, press
        finally:
            process.kill()


def test_a_killed_server_loses_no_kept_episode_and_goes_on_after_them(tmp_path):
    for kept, ending in enumerate((signal.SIGKILL, signal.SIGKILL, signal.SIGINT), 1):
        with teleoperating(tmp_path / "démos") as (process, press):
            assert press("start", lambda frame: frame["seconds"] > 0.5)["kept"] == kept - 1
            press("keep", lambda frame, kept=kept: frame["kept"] == kept)
            if kept > 1:
                press("start", lambda frame: frame["seconds"] > 0.2)
            process.send_signal(ending)
            assert process.wait(30) == (0 if ending == signal.SIGINT else -ending)
        assert inspect_dataset(tmp_path / "démos")["splits"]["train"]["episodes"] == kept
    episodes = open_dataset(tmp_path / "démos")
    assert [(len(each["action"]) > 10, each.metadata["episode_metadata/attempt"]) for each in episodes] == [
        (True, attempt) for attempt in range(3)
    ]
