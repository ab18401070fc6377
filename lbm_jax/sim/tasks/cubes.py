"""Coloured cubes: laying them out, naming them, moving them, and knocking them away."""

import itertools
from collections.abc import Collection, Sequence

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim import disturbances
from lbm_jax.sim.robots.parts import BOX, TABLE_HEIGHT
from lbm_jax.sim.script import HOVER, Moves, Script, Target, pose
from lbm_jax.sim.tasks import scenery
from lbm_jax.sim.world import World

Area = tuple[tuple[float, float], tuple[float, float]]  # Two corners.

COLOURS = {"red": (0.9, 0.1, 0.1, 1), "green": (0.1, 0.75, 0.15, 1), "blue": (0.1, 0.25, 0.95, 1)}
HALF_CUBE = 0.022
TABLE_AREA: Area = (0.3, -0.2), (0.47, 0.06)

_RESTING_HEIGHT = TABLE_HEIGHT + HALF_CUBE
_SPACING = 0.11  # Leaves space for an open gripper.
_TURN = 0.35
_KNOCKED = 0.07  # Metres, where there is space.

_SENTENCES = (
    "put the {} on the {}",
    "place the {} on the {}",
    "move the {} to the {}",
    "pick up the {} and put it on the {}",
    "Grab the {} and set it on the {}.",
    "Take the {} over to the {}.",
    "please bring the {} to the {}",
    "the {} goes on the {}",
    "Can you get the {} onto the {}?",
    "{} to {}",
    "find the {}, then drop it on the {}",
    "I want the {} on the {}.",
)
_UNSEEN_SENTENCES = (
    "transfer the {} onto the {}",
    "Lift the {} and lay it down on the {}.",
    "would you kindly carry the {} across to the {}",
    "the {} belongs on top of the {}",
    "Fetch that {} and leave it on the {}!",
    "your job is to relocate the {} to the {}",
)
_NAMES = ("{} cube", "{} block", "{} one", "cube that is {}")
_UNSEEN_NAMES = ("{} box", "{} piece", "small {} object")
_PLACES = ("mat", "pad")
_UNSEEN_PLACES = ("mat", "square")


def names(colour: str, unseen: bool) -> list[str]:
    """Returns the ways to name a cube: those used in recordings, or with `unseen` those that none has."""
    return [name.format(colour) for name in (_UNSEEN_NAMES if unseen else _NAMES)]


def onto_mat(colour: str, unseen: bool, mat: str = "{}") -> list[str]:
    """Returns the instructions to put a cube on a mat. `mat` is a template, such as "far {}", that says which."""
    sentences, places = (_UNSEEN_SENTENCES, _UNSEEN_PLACES) if unseen else (_SENTENCES, _PLACES)
    return scenery.phrases(sentences, names(colour, unseen), [mat.format(place) for place in places])


def add(spec: mujoco.MjSpec, colours: Collection[str] = COLOURS) -> None:
    """Adds a free cube of each colour, named by its colour."""
    for colour in colours:
        cube = scenery.add_free_body(spec, colour)
        cube.add_geom(type=BOX, size=[HALF_CUBE] * 3, rgba=COLOURS[colour], mass=0.08, **scenery.GRASPABLE)


def scatter(
    rng: np.random.Generator, area: Area = TABLE_AREA, surface: float = TABLE_HEIGHT, colours: Collection[str] = COLOURS
) -> dict[str, Float[np.ndarray, " 7"]]:
    """Returns a random pose for each cube within `area`, far enough apart to grasp. `surface` is a height."""
    while True:
        places = rng.uniform(*area, (len(colours), 2))
        if all(np.linalg.norm(a - b) > _SPACING for a, b in itertools.combinations(places, 2)):
            break
    turns = rng.uniform(-_TURN, _TURN, len(colours))
    return {
        colour: scenery.upright(place, surface + HALF_CUBE, turn)
        for colour, place, turn in zip(colours, places, turns, strict=True)
    }


def is_held(world: World, colour: str) -> bool:
    """Tells whether a hand touches the cube, and it is clear of the scenery."""
    touching = world.touching(colour)
    return bool(touching & scenery.HANDS) and "world" not in touching


def lies_alone_on(
    world: World, colour: str, mat: Target, half: float = scenery.HALF_MAT, colours: Collection[str] = COLOURS
) -> bool:
    """Tells whether this cube, and no other, rests on the mat with centre `mat` and half-width `half`."""
    over = [each for each in colours if (abs(world.position(each)[:2] - mat) < half).all()]
    is_down = abs(world.position(colour)[2] - _RESTING_HEIGHT) <= 0.005
    return over == [colour] and is_down and scenery.is_at_rest(world, colour)


def pick(script: Script, colour: str, height: float = HOVER[2], hand: str = "right_hand") -> Moves:
    """Grasps a cube and lifts it by `height`, trying again until it is held."""
    while not is_held(script.world, colour):
        yield from script.grasp(colour, 1, **{hand: lambda: pose(script.world.position(colour))})
        yield from script.lift(9, height, hand)
        if not is_held(script.world, colour):
            yield from script.grip(7, 0, hand)


def place(script: Script, mat: Target, height: float = 0.7 * HOVER[2]) -> Moves:
    """Carries the held cube at `height` to the mat, and sets it down."""
    yield from script.move(16, right_hand=[*mat, _RESTING_HEIGHT + height])
    yield from script.move(8, right_hand=[*mat, _RESTING_HEIGHT + 0.004])
    yield from script.release("right_hand")


def knock(
    world: World, colour: str, rng: np.random.Generator, area: Area = TABLE_AREA, colours: Sequence[str] = (*COLOURS,)
) -> disturbances.Disturbance:
    """Returns a disturbance that knocks the cube to a place in `area` where it can still be grasped."""

    def slide() -> Float[np.ndarray, " 2"]:
        places = rng.uniform(*area, (200, 2))
        gaps = {each: np.linalg.norm(places - world.position(each)[:2], axis=1) for each in colours}
        crowding = sum(np.maximum(_SPACING - gaps[each], 0) for each in colours if each != colour)
        return places[np.argmin(abs(gaps[colour] - _KNOCKED) + 2 * crowding)] - world.position(colour)[:2]

    return disturbances.knock(world, [colour], lambda: world.position(colour), slide, rng)
