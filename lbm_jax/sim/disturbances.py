"""What goes wrong during an episode. Each is a generator that runs before every step, and yields whether it acts."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from lbm_jax.sim.world import World

Disturbance = Iterator[bool]

_PUSH_SECONDS = 0.2
_PUSH_NEWTONS = (60, 100)
_PUSH_TIMES = (0.5, 2.0)
_KNOCK_SECONDS = 0.25
_KNOCK_REACH = (0.07, 0.14)


def push(world: World, force: Float[np.ndarray, " 2"], after: float) -> Disturbance:
    """Pushes the torso with `force` newtons for 0.2 s, starting `after` seconds in."""
    yield from [False] * round(after * world.embodiment.rate_hz)
    world.data.body("torso").xfrc_applied[:2] = force
    yield from [True] * round(_PUSH_SECONDS * world.embodiment.rate_hz)
    world.data.body("torso").xfrc_applied = 0


def random_push(world: World, rng: np.random.Generator) -> Disturbance:
    """Returns a push of random direction, strength and time."""
    angle = rng.uniform(0, 2 * np.pi)
    return push(
        world, rng.uniform(*_PUSH_NEWTONS) * np.array([np.cos(angle), np.sin(angle)]), rng.uniform(*_PUSH_TIMES)
    )


def knock(
    world: World,
    bodies: Sequence[str],
    aim: Callable[[], Float[np.ndarray, " 3"]],
    slide: Callable[[], Float[np.ndarray, " 2"]],
    rng: np.random.Generator,
) -> Disturbance:
    """Moves the bodies by `slide` with a force when the right hand nears `aim`, so that a slow policy meets it too."""
    reach = rng.uniform(*_KNOCK_REACH)
    while np.linalg.norm(world.data.site("right_hand").xpos - aim()) > reach:
        yield False
    rate = world.embodiment.rate_hz
    ids = [world.model.body(name).id for name in bodies]
    steps = round(_KNOCK_SECONDS * rate)
    masses = world.model.body_mass[ids, None]
    before = world.data.xpos[ids, :2]
    target = before + slide()
    for step in range(steps + 2):
        now = world.data.xpos[ids, :2]
        wanted = (target - now) / (steps - step) if step < steps else 0  # Metres a step.
        world.data.xfrc_applied[ids, :2] = 0.6 * masses * rate**2 * (wanted - (now - before))
        world.data.xfrc_applied[ids, 2:3] = 0.95 * 9.81 * masses  # Or friction would tip them over.
        before = now
        yield True
    world.data.xfrc_applied[ids] = 0


def slide_within(
    place: Float[np.ndarray, " 3"], area: tuple[Sequence[float], Sequence[float]], rng: np.random.Generator
) -> Float[np.ndarray, " 2"]:
    """Returns a displacement from `place` to the furthest corner of `area`, or most of the way."""
    middle = np.mean(area, axis=0)
    half = np.ptp(area, axis=0) / 2
    return rng.uniform(0.7, 1) * (middle + np.copysign(half, middle - place[:2]) - place[:2])
