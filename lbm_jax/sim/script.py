"""The moves that scripted experts are made of. Each is a generator, and the world takes a step after each yield."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.geometry import STRIDE, eased, swing
from lbm_jax.sim.balance import FEET
from lbm_jax.sim.world import World

Moves = Iterator[Float[np.ndarray, "*steps action"]]  # The next action, or that and those planned after it.
Target = Sequence[float] | Float[np.ndarray, " size"]

HOVER = np.array([0, 0, 0.1])

# An expert first aims this far off and then corrects itself, so that the recordings show how to fix a poor approach.
_AIM_SPREAD = np.array([0.02, 0.02, 0.01])
_MOVED = 0.015  # Metres, at which an approach begins again.
_ASTRAY = np.array([0.08, 0.08, 0])  # How far a hand that holds nothing may carry on sideways.
_LEAN_STEPS = 15
_SWING_STEPS = 18
_STANCE_STEPS = 9


def pose(position: Target, roll: float = 0, pitch: float = 0, yaw: float = 0) -> Float[np.ndarray, " 9"]:
    """Returns a pose as xyz and the first two rows of the rotation matrix. The angles are in radians."""
    return np.concatenate([position, Rotation.from_euler("xyz", [roll, pitch, yaw]).as_matrix()[:2].ravel()])


def closed_gripper(field: Field) -> Float[np.ndarray, " size"]:
    """Returns a gripper field's values when it is closed."""
    closed = np.full(field.size, field.closed)
    if field.size > 1:
        closed[0] = 0  # A three-finger hand pinches without swivelling its thumb.
    return closed


class Script:
    """Provides an expert's moves, each of which goes on from the last commanded action."""

    def __init__(
        self, world: World, start: Float[np.ndarray, " action"], rng: np.random.Generator, reaction: float = 0
    ) -> None:
        """Starts at the action `start`. A grasp notices that its part has moved up to `reaction` seconds late."""
        self.world = world
        self.rng = rng
        self._reaction = reaction
        self.mistakes: list[tuple[float, float]] = []  # The simulated times between which such a grasp went wrong.
        self._start = start
        self._action = start.copy()
        self._columns = world.embodiment.action_columns
        self._fields = {field.name: field for field in world.embodiment.action}

    def position(self, field: str) -> Float[np.ndarray, " 3"]:
        """Returns the position that a pose field was last commanded to."""
        return self._action[self._columns[field]][:3].copy()

    def move(self, steps: int, **targets: Target) -> Moves:
        """Eases action fields to their targets. A pose may be given as its position alone."""
        return self._ease(steps, targets, 1)

    def lift(self, steps: int, height: float, *fields: str) -> Moves:
        """Raises these pose fields by `height` metres."""
        return self.move(steps, **{name: self.position(name) + np.array([0, 0, height]) for name in fields})

    def follow(self, steps: int, **paths: Callable[[float], Target]) -> Moves:
        """Moves action fields along paths, each a function of the phase from 0 to 1."""
        for step in range(1, steps + 1):
            for name, path in paths.items():
                self._set(name, np.asarray(path(float(eased(step / steps)))))
            yield self._action.copy()

    def grip(self, steps: int, share: float, *hands: str) -> Moves:
        """Closes the hands' grippers by `share`: 0 opens, and 1 closes on a part of a few centimetres.

        A thin part needs up to 1.25.
        """
        targets = {}
        for name in (hand.replace("hand", "gripper") for hand in hands):
            targets[name] = (1 - share) * self._start[self._columns[name]] + share * closed_gripper(self._fields[name])
        return self.move(steps, **targets)

    def grasp(self, part: str, grip: float = 1, **places: Callable[[], Target]) -> Moves:
        """Closes hands on a body from above, at positions or poses that it keeps watching, until they all hold it."""

        def now() -> Float[np.ndarray, "hands size"]:
            return np.array([place() for place in places.values()])

        def fingers() -> list[list[float]]:
            return [self._action[self._columns[hand.replace("hand", "gripper")]].tolist() for hand in places]

        def approach(seen: np.ndarray, moved: Callable[[], bool]) -> Moves:
            above = seen.copy()
            above[:, :3] = above[:, :3] + HOVER + self.rng.uniform(-_AIM_SPREAD, _AIM_SPREAD, (len(places), 3))
            yield from self.move(21, **dict(zip(places, above, strict=True)))
            finish = np.where(np.arange(above.shape[1]) == 2, 1, 0.7)  # It is lined up before it is down.
            yield from self._ease(18, dict(zip(places, seen if moved() else now(), strict=True)), finish)

        def carry_on(moves: Moves) -> Moves:
            """Goes on with a grasp regardless, as a policy does in the middle of an action chunk."""
            yield from moves
            yield from self.grip(9, grip, *places)
            yield from self.lift(9, HOVER[2], *places)
            astray = self.rng.uniform(-_ASTRAY, _ASTRAY)
            yield from self.move(15, **{hand: self.position(hand) + astray for hand in places})

        def moved_from(seen: np.ndarray) -> Callable[[], bool]:
            """Returns a test of whether something other than the hands has moved the part."""
            return lambda: abs(now() - seen)[:, :3].max() > _MOVED and not self.world.touching(part) & places.keys()

        while True:
            began = self.world.data.time
            moved = moved_from(now())
            moves = approach(now(), moved)
            if has_closed := (yield from self.unless(moved, moves)):
                yield from self.grip(9, grip, *places)
            elif self._reaction:
                late = self.rng.uniform(0, self._reaction) * self.world.embodiment.rate_hz
                before = fingers()
                yield from itertools.islice(carry_on(moves), round(late))
                self.mistakes.append((began, self.world.data.time))
                has_closed = fingers() != before
            if has_closed:
                if self.world.touching(part) >= places.keys():
                    return
                yield from self.grip(7, 0, *places)
            heights = {hand: at[2] + HOVER[2] for hand, at in zip(places, now(), strict=True)}
            yield from self.move(9, **{hand: [*self.position(hand)[:2], heights[hand]] for hand in places})

    def release(self, *hands: str) -> Moves:
        """Opens the hands' grippers, and lifts the hands clear."""
        yield from self.grip(7, 0, *hands)
        yield from self.lift(8, HOVER[2], *hands)

    def unless(self, happened: Callable[[], bool], moves: Moves) -> Generator[np.ndarray, None, bool]:
        """Plays `moves` until `happened` is true, and returns whether they came to their end."""
        for chunk in moves:
            yield chunk
            if happened():
                return False
        return True

    def walk(self, forward: float, left: float) -> Moves:
        """Walks by these metres. Each foot steps up to the other in turn, and the hands and torso go along."""
        strides = int(np.ceil(np.hypot(forward, left) / STRIDE))
        stride = np.array([forward, left, 0]) / max(1, strides)
        plan = list(self.move(_LEAN_STEPS))
        for foot in (FEET[::-1] if left > 0 else FEET) * strides:
            starts = {name: self.position(name) for name in (foot, "torso", "right_hand", "left_hand")}
            for step in range(1, _SWING_STEPS + _STANCE_STEPS + 1):
                for name, start in starts.items():
                    self._set(name, start + stride / 2 * step / (_SWING_STEPS + _STANCE_STEPS))
                self._set(foot, starts[foot] + swing(stride, min(step / _SWING_STEPS, 1)))
                plan.append(self._action.copy())
        planned = np.array(plan)
        return (planned[step:] for step in range(len(planned)))

    def _ease(self, steps: int, targets: dict[str, Target], finish: float | np.ndarray) -> Moves:
        """Eases action fields to their targets. Each value arrives at its `finish` share of the time."""
        origins = {name: self._action[self._columns[name]][: len(target)].copy() for name, target in targets.items()}
        for step in range(1, steps + 1):
            for name, origin in origins.items():
                self._set(name, origin + (targets[name] - origin) * eased(step / steps / finish))
            yield self._action.copy()

    def _set(self, field: str, values: Float[np.ndarray, " size"]) -> None:
        if self._fields[field].kind == "pose" and len(values) > 3:
            values = geometry.from_rows(values, "rows")
        self._action[self._columns[field]][: len(values)] = values
