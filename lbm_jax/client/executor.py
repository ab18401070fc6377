"""Gives a robot one action a step, and has the next chunk computed while the current one runs."""

from __future__ import annotations

import collections
import copy
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from lbm_jax.client import safety
from lbm_jax.client.retiming import Pace, retime, smooth
from lbm_jax.client.robot import Robot
from lbm_jax.errors import LbmError

if TYPE_CHECKING:
    from jaxtyping import Float

MIN_SPEED = 0.1
MAX_SPEED = 10.0
MAX_DELAY = 2.0  # Seconds.
SMOOTHING_SECONDS = 0.06

_PAST = 2  # The past actions kept before a chunk. They give the smoothing a position and a velocity to go on from.
_MARGIN = 1.2  # A safety factor on the longest recent latency.
_REMEMBERED_LATENCIES = 8
_RETRY_SECONDS = 0.25
_log = logging.getLogger("lbm_jax")


@dataclasses.dataclass
class _Plan:
    path: Float[np.ndarray, "steps action"]  # The `_PAST` actions before an observation, and then its chunk.
    observed: float  # The time of that observation.
    done: int = 0  # The robot's steps since that observation.


@dataclasses.dataclass
class _Request:
    answer: Future[Any]
    observed: float
    past: Float[np.ndarray, "past action"]
    prefix_steps: int
    committed: int  # The robot's steps that the prefix covers.
    done: int = 0
    waited: int = 0  # The steps since the request, including those of holding still.


class ChunkExecutor:
    """Runs a `Policy` or a `RemotePolicy` with real-time chunking. Call `step` at the robot's rate.

    Each request commits the robot to the actions that it will do meanwhile, and the new chunk goes on from them.
    `speed` is a factor on the demonstrations' pace. `latency` is a first guess of a request's seconds. A chunk that is
    `max_delay` seconds behind its observation is stale. Kinks shorter than `smoothing` seconds are taken out.
    """

    def __init__(
        self,
        policy: Any,
        embodiment: str | None = None,
        *,
        speed: float = 1.0,
        latency: float = 0.2,
        max_delay: float = MAX_DELAY,
        smoothing: float = SMOOTHING_SECONDS,
        seed: int = 0,
    ) -> None:
        self._policy = policy
        self._robot = Robot.of(policy.describe(embodiment))
        self._robot.check_motions()
        if not MIN_SPEED <= speed <= (most := min(MAX_SPEED, self._robot.chunk_steps)):
            raise LbmError(f"The speed is {speed}. Give a factor from {MIN_SPEED:g} to {most:g}.")
        for name, seconds, most in (
            ("latency", latency, 60),
            ("max_delay", max_delay, 60),
            ("smoothing", smoothing, 1),
        ):
            if not 0 <= seconds <= most:
                raise LbmError(f"{name} is {seconds}. Give 0 to {most} seconds.")
        self._speed = speed
        self._max_delay = max_delay
        self._smoothing = smoothing
        self._seed = seed
        self._latencies = collections.deque([math.ceil(latency * self.rate_hz - 1e-9)], _REMEMBERED_LATENCIES)
        self._lags = [max(1, round(steps / speed)) for steps in self._robot.history_steps]
        self.reset()

    @property
    def rate_hz(self) -> float:
        return self._robot.rate_hz

    def reset(self) -> None:
        """Forgets the chunk and the history. Call it when the robot was moved by other means, as between episodes."""
        self.holding: str | None = None  # Why the last step held still.
        self.limited: list[str] = []  # The fields that the limits changed in the last step.
        self._pace = Pace(self._robot, self._speed)
        self._plan: _Plan | None = None
        self._request: _Request | None = None
        self._seen: collections.deque[Mapping[str, Any]] = collections.deque(maxlen=max(self._lags, default=0))
        self._last: Float[np.ndarray, " action"] | None = None
        self._held: Float[np.ndarray, " action"] | None = None
        self._problem = ""
        self._retry_at = -math.inf
        self._requests = 0

    def step(self, observation: Mapping[str, Any]) -> Float[np.ndarray, " action"]:
        """Returns the action to send now, and requests the next action chunk when it is due.

        The first call waits for a chunk, and raises if it gets none. Later ones hold still in that case.
        """
        measured = observation.get("state", {})
        state = self._pace.recorded(measured)

        def frame() -> dict[str, Any]:  # A camera's driver may write the next image into the same array.
            parts = {"images": observation.get("images", {}), "state": state, "prompt": observation.get("prompt")}
            return copy.deepcopy(parts)

        last = self._start(frame()) if self._last is None else self._last
        self._receive()
        self._drop_if_stale()
        if not self._request and self._is_time_to_ask() and self._now() >= self._retry_at:
            self._ask(frame(), last)
            self._receive()
        if self._lags:
            self._seen.appendleft(frame())
        if (action := self._advance()) is None:  # With no limits, which would move a robot that is outside them.
            self._last = self._hold(last, measured)
            self.limited = []
        else:
            self._held = None
            self.holding = None
            self._last, self.limited = safety.limit(self._robot, action, last, self._speed)
        return self._last.copy()

    def upcoming(self, steps: int) -> Float[np.ndarray, "steps action"]:
        """Returns up to `steps` of the actions that are planned after the last one, before the limits apply."""
        if not (plan := self._plan) or self.holding or (steps := min(steps, self._left())) < 1:
            return np.zeros((0, self._robot.width), np.float32)
        return retime(self._robot, plan.path, self._speed, _PAST + plan.done * self._speed, steps)

    def _start(self, observation: Mapping[str, Any]) -> Float[np.ndarray, " action"]:
        """Waits for the first action chunk, and returns what stands in for the last command."""
        observed = self._now()
        chunk = self._checked(self._infer(observation, None, self._seed))
        rest = safety.resting(self._robot, observation["state"], chunk[0])
        self._plan = _Plan(smooth(self._robot, np.vstack([*[rest] * _PAST, chunk]), _PAST, self._smoothing), observed)
        return rest

    def _now(self) -> float:
        return time.monotonic()

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        """Runs `work` in a daemon thread, so that a hung policy cannot keep the program from ending."""
        answer: Future[Any] = Future()

        def run() -> None:
            try:
                answer.set_result(work())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return answer

    def _infer(self, observation: Mapping[str, Any], prefix: np.ndarray | None, seed: int) -> Any:
        safety.check_rotations(self._robot, observation["state"])
        safety.check_ranges(self._robot.state.values(), observation)
        return self._policy.infer(observation, self._robot.name, seed, prefix=prefix)["actions"]

    def _left(self) -> int:
        return math.floor(self._robot.chunk_steps / self._speed + 1e-9) - self._plan.done if self._plan else 0

    def _expected_steps(self) -> int:
        longest = max(self._latencies)
        return longest and math.ceil(_MARGIN * longest)

    def _is_time_to_ask(self) -> bool:
        """Returns whether a request is due, so that its answer comes when half of the chunk is done."""
        return not self._plan or self._left() - self._expected_steps() <= self._robot.chunk_steps / self._speed / 2

    def _ask(self, sent: dict[str, Any], last: Float[np.ndarray, " action"]) -> None:
        most = max(0, math.floor((self._robot.chunk_steps - 1) / self._speed))
        committed = min(self._expected_steps(), self._left(), most)
        prefix = np.zeros((0, self._robot.width), "f")
        past = np.tile(last, (_PAST, 1))
        if plan := self._plan:
            now = _PAST + plan.done * self._speed
            count = math.ceil(committed * self._speed - 1e-9)
            past = retime(self._robot, plan.path, 1, now - _PAST, _PAST) if self._held is None else past
            if committed:
                prefix = self._as_limited(retime(self._robot, plan.path, 1, now, count), last)
        sent["history"] = [self._seen[lag - 1] for lag in self._lags if lag <= len(self._seen)]
        self._requests += 1
        seed = self._seed + self._requests
        observed = self._now()
        answer = self._submit(lambda: self._infer(sent, prefix, seed))
        self._request = _Request(answer, observed, past, len(prefix), committed)

    def _as_limited(
        self, prefix: Float[np.ndarray, "steps action"], last: Float[np.ndarray, " action"]
    ) -> Float[np.ndarray, "steps action"]:
        """Returns the prefix after the limits, which is what the robot will really do."""
        if not any(part.limits or part.default_limits for part in self._robot.parts):
            return prefix
        done = [last]
        changed = False
        for action in retime(self._robot, np.vstack([last, prefix]), self._speed, 1):
            limited, fields = safety.limit(self._robot, action, done[-1], self._speed)
            done = [*done, limited]
            changed = changed or bool(fields)
        return retime(self._robot, np.array(done), 1 / self._speed, 1, len(prefix)) if changed else prefix

    def _receive(self) -> None:
        if not (request := self._request) or not request.answer.done():
            return
        self._request = None
        try:
            chunk = self._checked(request.answer.result())
        except Exception as error:  # Whatever the policy raised, the robot must get an action.
            self._plan, self._problem, self._retry_at = None, str(error) or repr(error), self._now() + _RETRY_SECONDS
            return
        self._latencies.append(request.waited)
        path = np.vstack([request.past, chunk])
        fixed = _PAST + request.prefix_steps
        if self._held is not None:  # It goes on from where the robot stands.
            fixed = _PAST + math.floor(request.done * self._speed)
            path[:fixed] = self._held
        self._plan = _Plan(smooth(self._robot, path, fixed, self._smoothing), request.observed, request.done)
        self._problem = ""
        self._drop_if_stale()

    def _checked(self, answer: Any) -> Float[np.ndarray, "steps action"]:
        chunk = np.asarray(answer, np.float32)
        shape = (self._robot.chunk_steps, self._robot.width)
        if chunk.shape != shape:
            raise LbmError(f"the chunk has the shape {chunk.shape}, not {shape}")
        turns = ((chunk[:, part.columns][:, 3:], part.rotation) for part in self._robot.parts if part.rotation)
        if not np.isfinite(chunk).all() or not all(safety.is_rotation(*each) for each in turns):
            raise LbmError("the chunk is not finite, or has a rotation that is none")
        return chunk

    def _drop_if_stale(self) -> None:
        if (plan := self._plan) and (delay := self._now() - plan.observed - plan.done / self.rate_hz) > self._max_delay:
            self._plan = None
            self._problem = f"the chunk is stale, {delay:.1f} s behind its observation. See max_delay"

    def _advance(self) -> Float[np.ndarray, " action"] | None:
        """Returns the next planned action, or None if the robot must hold still.

        While a request is pending, the robot does the committed actions and no more, so even a late chunk fits.
        """
        plan = self._plan
        request = self._request
        if request:
            request.waited += 1
        if not plan or self._left() < 1 or (request and request.done >= request.committed):
            return None
        action = retime(self._robot, plan.path, self._speed, _PAST + plan.done * self._speed, 1)[0]
        plan.done += 1
        if request:
            request.done += 1
        return action

    def _hold(self, last: Float[np.ndarray, " action"], state: Mapping[str, Any]) -> Float[np.ndarray, " action"]:
        if (reason := self._problem or "the next chunk is late") != self.holding:
            _log.warning("Holding still: %s", reason)
        self.holding = reason
        if self._held is None:  # Following the state at every step would let a loaded arm sink.
            self._held = safety.hold_still(self._robot, last, state)
        return self._held
