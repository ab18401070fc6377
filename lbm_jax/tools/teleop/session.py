"""The control loop: who drives, what is recorded, and what the page is shown."""

import collections
import threading
import time
from typing import Any

import numpy as np
from jaxtyping import Float

from lbm_jax.client.executor import ChunkExecutor
from lbm_jax.data.datasets.images import encode_jpeg
from lbm_jax.data.datasets.provenance import INTERVENTION_KEY
from lbm_jax.errors import LbmError, explain
from lbm_jax.progress import notice
from lbm_jax.tools.teleop.limbs import Inputs, Press
from lbm_jax.tools.teleop.recorder import Recorder, Take
from lbm_jax.tools.teleop.rig import CheckedRig
from lbm_jax.tools.teleop.steering import Steering
from lbm_jax.web.server import image_url

SILENCE_SECONDS = 0.5

_PREVIEW_SECONDS = 1.6
_FELT_NEWTONS = 5, 40  # The least contact force that is felt, and the force of the strongest vibration.
_MOST_FRAMES_SKIPPED = 3


class Session:
    """Runs the control loop. Any thread may call `hear` and read `frame`, and one thread does the rest."""

    def __init__(
        self, rig: CheckedRig, recorder: Recorder, grip: float, executor: ChunkExecutor | None, policy: str
    ) -> None:
        self.recorder = recorder
        self._rig = rig
        self._grip = grip
        self._executor = executor
        self._policy = policy
        self._inbox: collections.deque[Inputs] = collections.deque(maxlen=1000)
        self._heard = self._watched = -np.inf
        self._headset = self._is_blind = self._must_let_go = False
        self._ticks: collections.deque[float] = collections.deque(maxlen=round(2 * rig.robot.rate_hz) + 2)
        self.frame: dict[str, Any] | None = None
        self._new_scene(recorder.next_attempt)
        recorder.expect(rig.embodiment, self._seen)

    def _new_scene(self, attempt: int) -> None:
        self._attempt = attempt
        self._steering = Steering(self._rig, self._rig.reset(attempt), self._grip)
        self._seen = self._rig.observe()
        self._unloaded = self._wrist_forces()
        self.take: Take | None = None
        self._outcome: bool | None = None
        self._presses: collections.deque[Press] = collections.deque(maxlen=8)  # They wait for a step to end.
        self._policy_drives = False
        self._is_moving = False
        self._problem = ""
        self._has_scene = True
        self._has_failed = False  # After an error, the rig gets no action until the operator asks for one.
        self._is_halted = self._must_let_go  # The robot does not even follow the operator's head.
        self._inbox.clear()  # They were meant for the last scene.
        self._ticks.clear()

    @property
    def is_silent(self) -> bool:
        """Tells whether no timely input has arrived for `SILENCE_SECONDS`."""
        return time.monotonic() > self._heard + SILENCE_SECONDS

    def hear(self, inputs: Inputs, is_late: bool = False) -> None:
        """Queues the page's inputs for the next tick. Late inputs steer nothing, and do not end a silence."""
        self._watched = time.monotonic()
        self._headset = inputs.headset
        if is_late:
            moving = ("policy", "start") if self._executor else ()
            inputs = Inputs(presses=tuple(press for press in inputs.presses if press not in moving))
        else:
            self._heard = self._watched
        if inputs.presses or not is_late:
            self._inbox.append(inputs)

    def hang_up(self) -> None:
        """Marks the operator as gone, so that the robot stops at the next tick."""
        self._heard = self._watched = -np.inf

    def run(self, stop: threading.Event) -> None:
        """Ticks at the robot's rate until `stop` is set. A late step shows no images, so that the rate is kept."""
        period = 1 / self._rig.robot.rate_hz
        due = time.monotonic()
        skipped = 0
        while not stop.is_set():
            self.tick()
            is_late = time.monotonic() > due + period
            skipped = skipped + 1 if is_late and skipped < _MOST_FRAMES_SKIPPED else 0
            if not skipped and time.monotonic() < self._watched + SILENCE_SECONDS:
                self.frame = self.show()
            due = max(due + period, time.monotonic() - 2 * period)  # No burst of steps follows a long stall.
            time.sleep(max(0, due - time.monotonic()))
        self._stop()
        while self._steering.is_stepping:
            self._rig.step(self._steering.advance(self._seen.state))
            time.sleep(period)

    def tick(self) -> None:
        """Runs one control step: observes, applies the queued inputs and presses, and acts."""
        self._ticks.append(time.monotonic())
        self._look()
        while self._inbox:
            self._take_in(self._inbox.popleft())
        if not self._may_move:
            self._stop()
        while self._presses and not self._steering.is_stepping:
            self._press(self._presses.popleft())
        if not self._has_failed:
            self._act()

    def _act(self) -> None:
        """Sends the next action, and records it once the rig has taken it."""
        done = self._steering.action
        try:
            chunk = self._ask_policy() if self._policy_drives else None
            chunk = (self._steering.advance(self._seen.state) if chunk is None else chunk).astype(np.float32)
            self._rig.step(chunk)
            done = self._steering.action
            if self.take and self._phase() == "recording" and not self._is_blind:
                self.take.add(self._seen, chunk[0], by_operator=not self._policy_drives)
            if self._outcome is None and (outcome := self._rig.outcome()) is not None:
                self._outcome = outcome
                self._stop_policy()
        except LbmError as error:
            remedy = "Keep the episode so far, or steer to go on." if self._is_keepable else "Steer to go on."
            self._fail(error, remedy)
            self._steering.break_off(done)

    def _fail(self, error: LbmError, remedy: str) -> None:
        self._stop()
        self._cancel("start")
        self._has_failed = self._is_halted = self._must_let_go = True
        self._report(f"The robot was stopped: {str(error).rstrip('.')}. {remedy}")

    def _report(self, problem: str) -> None:
        """Shows a rig's error in the page, and once in the terminal."""
        if problem != self._problem:
            notice(problem)
        self._problem = problem

    def _resume(self) -> None:
        if self._has_failed:
            self._has_failed = False
            self._steering.resume(self._seen.state)

    def show(self) -> dict[str, Any]:
        """Returns the next frame for the page: the views, and the session's status."""
        steering = self._steering
        ticks = self._ticks
        try:
            views = self._rig.views(self._headset) or self._seen.images
        except LbmError as error:
            views = self._seen.images
            self._report(self._problem or f"These are the recorded cameras, since the views failed: {error}")
        felt = {side: abs(force - self._unloaded[side]) for side, force in self._wrist_forces().items()}
        return {
            "views": [[name, image_url(encode_jpeg(image, 80))] for name, image in views.items()],
            "instruction": self._seen.wordings[0],
            "phase": self._phase(),
            "seconds": self.take.seconds if self.take else 0,
            "attempt": self._attempt,
            "kept": self.recorder.kept,
            "driver": self._executor and ("policy" if self._policy_drives else "operator"),
            "controls": steering.controls + ["policy"] * bool(self._executor),
            "hands": list(steering.hands),
            "grips": {side: gripper.share(steering.action) for side, gripper in steering.grippers.items()},
            "contact": {side: float(np.interp(force, _FELT_NEWTONS, (0, 1))) for side, force in felt.items()},
            "rate": (len(ticks) - 1) / (ticks[-1] - ticks[0]) if len(ticks) > 1 else 0,
            "problem": self._problem or (self._policy_drives and self._executor and self._executor.holding) or "",
        }

    @property
    def _may_move(self) -> bool:
        return self._has_scene and not (self.is_silent or self._is_blind)

    @property
    def _is_keepable(self) -> bool:
        return bool(self.take and self.take.seconds)

    def _look(self) -> None:
        """Observes the rig. An error only stops the robot, since a sensor's glitch must not cost the episode."""
        try:
            self._seen = self._rig.observe()
            self._is_blind = False
        except LbmError as error:
            self._is_blind = True
            self._problem = f"The robot was stopped: {error}"

    def _phase(self) -> str:
        if not self._has_scene:
            return "unready"
        if self._outcome is not None and not self._is_keepable:
            return "practised"
        if self._outcome is not None:
            return "succeeded" if self._outcome else "failed"
        if not self.take:
            return "ready"
        if self.take.is_full:
            return "full"
        return "recording" if self._is_moving or self._steering.is_stepping else "waiting"

    def _take_in(self, inputs: Inputs) -> None:
        """Applies one message of inputs. After a press of Stop, a key or a clutch that is still held does nothing."""
        self._must_let_go = "stop" in inputs.presses or (self._must_let_go and inputs.takes_over)
        if "stop" in inputs.presses or (self._policy_drives and {"keep", "discard"} & set(inputs.presses)):
            self._stop()
            self._is_halted = True
        elif inputs.takes_over and self._has_scene and not (self._must_let_go or self._is_blind):
            self._stop_policy()
            self._resume()
            self._is_moving = True
            self._is_halted = False
        if not (self._policy_drives or self._is_halted or self._is_blind or self._has_failed):
            self._steering.add(inputs)
        for press in inputs.presses:
            if press == "stop":
                self._cancel("start", "policy")
            else:
                self._presses.append(press)

    def _cancel(self, *presses: Press) -> None:
        for press in [each for each in self._presses if each in presses]:
            self._presses.remove(press)

    def _press(self, press: Press) -> None:
        if press == "start" and self._phase() in ("practised", "unready"):
            self._next_scene()
        if press == "start" and self._phase() == "ready":
            self.take = Take(self._rig.robot.rate_hz)
            self._is_moving = False
            self._is_halted = self._must_let_go
            press = "policy"
        if press == "policy" and self._executor and self._outcome is None and not self._policy_drives:
            if self._may_move:
                self._resume()
                self._executor.reset()
                self._policy_drives = True
                self._is_moving = True
                self._problem = ""
        elif press == "keep" and self.take and self.take.seconds:
            self._keep(self.take)
        elif press == "discard":
            self._next_scene()

    def _keep(self, take: Take) -> None:
        before = self.recorder.kept
        outcome = self._outcome
        if outcome is None and self._rig.has_outcome and not all(take.columns[INTERVENTION_KEY]):
            outcome = False  # A rollout that was stopped before the rig saw a success.
        try:
            self.recorder.keep(take, self._attempt, outcome, self._policy)
        except (LbmError, OSError) as error:
            self._problem = f"Not saved: {(explain(error) or (0, ''))[1]} Then keep it again."
            return
        self._next_scene()
        if self.recorder.kept != before + 1 and self._has_scene:
            self._report(f"Saved, but {self.recorder.out} was moved or changed. The count is of what it holds now.")

    def _next_scene(self) -> None:
        """Resets the rig. If that fails, the robot may be anywhere, so nothing is sent until a reset succeeds."""
        self.take = None
        try:
            self._new_scene(self._attempt + 1)
        except LbmError as error:
            self._has_scene = False
            self._presses.clear()
            self._inbox.clear()
            self._fail(error, "Start resets it again.")
            self._steering.break_off(self._steering.action)

    def _stop(self) -> None:
        """Holds the robot still, and pauses the recording until its next motion."""
        self._stop_policy()
        self._steering.forget()
        self._is_moving = False
        self._is_halted |= self._is_keepable  # Or the episode would have a jump.

    def _stop_policy(self) -> None:
        self._cancel("policy")
        if self._policy_drives:
            self._policy_drives = False
            self._steering.take_over(self._seen.state)

    def _ask_policy(self) -> Float[np.ndarray, "steps action"] | None:
        assert self._executor
        try:
            self._steering.follow(self._executor.step(self.observation()))
        except LbmError as error:
            self._problem = f"The policy gave no actions: {error}"
            self._stop()
            return None
        planned = self._executor.upcoming(round(_PREVIEW_SECONDS * self._rig.robot.rate_hz))
        return np.vstack([self._steering.action, planned])

    def observation(self) -> dict[str, Any]:
        """Returns the latest observation, as a policy takes it."""
        return {"images": self._seen.images, "state": self._seen.state, "prompt": self._seen.wordings[0]}

    def _wrist_forces(self) -> dict[str, float]:
        """Returns each wrist force's magnitude, to which a hand's own weight adds the same however it is turned."""
        wrenches = {side: self._seen.state.get(f"{side}_wrist_wrench") for side in self._steering.hands}
        return {side: float(np.linalg.norm(each[:3])) for side, each in wrenches.items() if each is not None}
