"""Puts a rig, a policy and a dataset together, and connects one tab to them."""

import collections
import contextlib
import dataclasses
import math
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lbm_jax.client.executor import ChunkExecutor
from lbm_jax.client.remote import SCHEMES, RemotePolicy
from lbm_jax.data.datasets.provenance import Recording, TeleopNote
from lbm_jax.errors import LbmError
from lbm_jax.io import plugins
from lbm_jax.io.schema import validate
from lbm_jax.policy.loading import load_robot
from lbm_jax.policy.opening import open_policy
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.sim.cameras import RENDERER
from lbm_jax.tools.teleop.limbs import Inputs
from lbm_jax.tools.teleop.recorder import recording
from lbm_jax.tools.teleop.rig import CheckedRig, Rig
from lbm_jax.tools.teleop.session import SILENCE_SECONDS, Session
from lbm_jax.tools.teleop.stand_in import StandInRig
from lbm_jax.tools.teleop.steering import check_steerable
from lbm_jax.web import server

_FRAMES_UNDER_WAY = 3  # On a slow link, more would only make the images older.


@dataclasses.dataclass(frozen=True)
class Setup:
    """Holds the options of `lbm teleop`."""

    embodiment: str
    out: Path
    task: str | None = None
    rig: str | None = None  # In place of the task.
    seed: int = 0
    instruction: str | None = None
    policy: str | None = None
    grip: float = 1.0


@contextlib.contextmanager
def open_session(setup: Setup) -> Iterator[Session]:
    """Opens the policy, dataset and rig, and yields a session.

    A real robot is touched last, once all else is in order.
    """
    stand_in = StandInRig(setup.embodiment, setup.task, setup.seed) if setup.task else None
    embodiment = stand_in.world.embodiment if stand_in else load_robot(setup.embodiment, None)
    check_steerable(embodiment)
    simulated = None
    if stand_in:
        simulated = Recording(embodiment=embodiment.name, task=stand_in.task.name, renderer=RENDERER, seed=setup.seed)
    with contextlib.ExitStack() as stack:
        policy, name = _open_policy(setup.policy, embodiment, stack) if setup.policy else (None, None)
        executor = ChunkExecutor(policy, name) if policy else None
        note = TeleopNote(embodiment=embodiment.name, rate_hz=embodiment.rate_hz, simulated=simulated)
        recorder = stack.enter_context(recording(setup.out, note))
        rig = CheckedRig(
            stand_in or plugins.instantiate("--rig", setup.rig or "", Rig), embodiment, setup.rig, setup.instruction
        )
        stack.callback(rig.close)
        session = Session(rig, recorder, setup.grip, executor, setup.policy or "")
        if policy:  # It compiles, and finds a missing camera.
            policy.infer(session.observation(), name, 0)
        yield session


def serving(listener: socket.socket, session: Session) -> contextlib.AbstractContextManager[str]:
    """Serves the teleoperation page while the context is open, and yields its address."""
    folder = Path(__file__).with_name("static")
    return server.serving(listener, folder, _Seat(session).attend, str(session.recorder.out.resolve()))


class _Seat:
    """Lets one tab drive. Another takes its place only while it is silent, as a hidden tab is."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._driver: server.Link | None = None

    def attend(self, link: server.Link) -> None:
        """Passes inputs in and frames out. A link that stalls in either direction makes the inputs late.

        After a gap, messages may have waited in the link, until one confirms a frame sent since. While a frame is
        overdue, the operator cannot see the robot.
        """
        session = self._session
        sent = 0
        last = self._session.frame
        arrived = math.inf
        fresh_from = 0
        unconfirmed: collections.deque[float] = collections.deque()  # When each frame under way was sent.
        try:
            for number, message in enumerate(link):
                inputs = validate("Refused", Inputs, message)
                if time.monotonic() > arrived + SILENCE_SECONDS:
                    fresh_from = sent + 1
                arrived = time.monotonic()
                while unconfirmed and len(unconfirmed) > sent - inputs.frames:
                    unconfirmed.popleft()
                is_unseen = bool(unconfirmed) and arrived > unconfirmed[0] + 2 * SILENCE_SECONDS
                with self._lock:
                    if not number and session.is_silent:
                        self._driver = link
                    if self._driver is not link:
                        raise LbmError("Another tab drives the robot. Close that one, and reload this page.")
                    session.hear(inputs, is_late=is_unseen or inputs.frames < fresh_from)
                if (frame := session.frame) and frame is not last and len(unconfirmed) < _FRAMES_UNDER_WAY:
                    unconfirmed.append(time.monotonic())
                    link.send(frame)
                    sent = sent + 1
                    last = frame
        finally:
            with self._lock:
                if self._driver is link:
                    session.hang_up()


def _open_policy(run: str, embodiment: Embodiment, stack: contextlib.ExitStack) -> tuple[Any, str | None]:
    """Loads or connects to a policy, checks that it fits the robot, and returns it with its name for that robot."""
    policy: Any = stack.enter_context(RemotePolicy(run)) if run.startswith(SCHEMES) else open_policy(run)
    known = getattr(policy, "embodiments", ())
    if len(known) > 1 and embodiment.name not in known:
        raise LbmError(f"--policy: {run} drives {', '.join(known)}, not {embodiment.name}. Fine-tune it first.")
    name = embodiment.name if embodiment.name in known else None
    if key := embodiment.misfit(policy.describe(name)):
        raise LbmError(
            f"--policy: the robot of {run} differs from {embodiment.name} in '{key}'. Name one trained for it."
        )
    return policy, name
