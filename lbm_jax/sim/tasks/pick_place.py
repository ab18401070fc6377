"""Three coloured cubes lie at random places on a table. The right hand puts the named one on the mat."""

import itertools
from collections.abc import Iterator

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.robots.parts import BOX, TABLE_HEIGHT
from lbm_jax.sim.world import World

_COLOURS = {"red": (0.9, 0.1, 0.1, 1), "green": (0.1, 0.75, 0.15, 1), "blue": (0.1, 0.25, 0.95, 1)}
_HALF_CUBE = 0.022
_CUBE_AREA = ((0.3, -0.2), (0.47, 0.06))
_CUBE_SPACING = 0.11  # Leaves room for an open gripper.
_CUBE_TURN = 0.35
_MAT_CENTRE, _HALF_MAT = np.array([0.36, -0.34]), 0.07
_RESTING_HEIGHT = TABLE_HEIGHT + _HALF_CUBE
_HOVER = np.array([0, 0, 0.1])
_START_SPREAD = np.array([0.04, 0.04, 0.02])
# The expert first aims this far off and then corrects itself, so that the recordings show how to fix a poor approach.
_AIM_SPREAD = np.array([0.02, 0.02, 0.01])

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
_OBJECTS, _UNSEEN_OBJECTS = (
    ("{} cube", "{} block", "{} one", "cube that is {}"),
    ("{} box", "{} piece", "small {} object"),
)
_PLACES, _UNSEEN_PLACES = ("mat", "pad"), ("mat", "square")


class PickPlace:
    name = "pick_place"
    goals = tuple(_COLOURS)
    time_limit = 8.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scene = spec.worldbody
        scene.add_geom(type=BOX, pos=[0.52, 0, TABLE_HEIGHT - 0.03], size=[0.32, 0.6, 0.03], rgba=[0.62, 0.58, 0.52, 1])
        scene.add_geom(type=BOX, pos=[0.6, 0, TABLE_HEIGHT / 2 - 0.03], size=[0.05, 0.3, TABLE_HEIGHT / 2 - 0.03])
        mat = {
            "pos": [*_MAT_CENTRE, TABLE_HEIGHT],
            "size": [_HALF_MAT, _HALF_MAT, 0.001],
            "rgba": [0.35, 0.34, 0.33, 1],
        }
        scene.add_geom(type=BOX, contype=0, conaffinity=0, **mat)
        for colour, rgba in _COLOURS.items():
            cube = scene.add_body(name=colour)
            cube.add_freejoint(name=colour)
            # MuJoCo's default contact is so soft on a light body that fingers sink 5 mm into it.
            hard = {"solimp": [0.99, 0.999, 0.001, 0.5, 2], "solref": [0.015, 1], "priority": 1}
            cube.add_geom(type=BOX, size=[_HALF_CUBE] * 3, rgba=rgba, mass=0.08, friction=[1.2, 0.005, 0.0001], **hard)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        while True:
            places = rng.uniform(*_CUBE_AREA, (len(_COLOURS), 2))
            if all(np.linalg.norm(a - b) > _CUBE_SPACING for a, b in itertools.combinations(places, 2)):
                break
        turns = rng.uniform(-_CUBE_TURN, _CUBE_TURN, len(_COLOURS))
        cubes = {
            colour: np.array([*place, _RESTING_HEIGHT, np.cos(turn / 2), 0, 0, np.sin(turn / 2)])
            for colour, place, turn in zip(_COLOURS, places, turns, strict=True)
        }
        start = world.home_action
        start[world.embodiment.action_columns["right_hand"]][:3] += rng.uniform(-_START_SPREAD, _START_SPREAD)
        world.reset(start, cubes)
        return start

    def wordings(self, goal: str, *, unseen: bool) -> list[str]:
        parts = (_UNSEEN_SENTENCES, _UNSEEN_OBJECTS, _UNSEEN_PLACES) if unseen else (_SENTENCES, _OBJECTS, _PLACES)
        return [sentence.format(thing.format(goal), place) for sentence, thing, place in itertools.product(*parts)]

    def expert(
        self, world: World, start: Float[np.ndarray, " action"], goal: str, rng: np.random.Generator
    ) -> Iterator[Float[np.ndarray, " action"]]:
        columns = world.embodiment.action_columns
        gripper = next(field for field in world.embodiment.action if field.name == "right_gripper")
        opened = start[columns["right_gripper"]]
        closed = np.full(gripper.size, gripper.closed)
        if gripper.size > 1:
            closed[0] = 0  # A three-finger hand pinches without swivelling its thumb.
        action = start.copy()
        hand, fingers = action[columns["right_hand"]][:3], action[columns["right_gripper"]]

        def move(
            part: np.ndarray, target: np.ndarray, steps: int, finish: tuple[float, ...] = (1,)
        ) -> Iterator[np.ndarray]:
            """Eases `part` of the action to `target`; each value arrives at its `finish` share of the time."""
            origin = part.copy()
            for step in range(1, steps + 1):
                phase = np.minimum(step / steps / np.array(finish), 1)
                part[:] = origin + (target - origin) * phase**2 * (3 - 2 * phase)
                yield action.copy()

        yield from move(hand, self.position(world, goal) + _HOVER + rng.uniform(-_AIM_SPREAD, _AIM_SPREAD), 21)
        yield from move(hand, self.position(world, goal), 18, finish=(0.7, 0.7, 1))
        yield from move(fingers, closed, 9)
        yield from move(hand, hand + _HOVER, 9)
        yield from move(hand, np.array([*_MAT_CENTRE, _RESTING_HEIGHT]) + 0.7 * _HOVER, 16)
        yield from move(hand, np.array([*_MAT_CENTRE, _RESTING_HEIGHT + 0.004]), 8)
        yield from move(fingers, opened, 7)
        yield from move(hand, hand + _HOVER, 8)

    def achieved(self, world: World, goal: str) -> bool:
        """The named cube, and no other, rests on the mat with nothing but the table touching it."""
        on_mat = [
            colour for colour in self.goals if (abs(self.position(world, colour)[:2] - _MAT_CENTRE) < _HALF_MAT).all()
        ]
        if on_mat != [goal] or abs(self.position(world, goal)[2] - _RESTING_HEIGHT) > 0.005:
            return False
        pairs = world.model.geom_bodyid[world.data.contact.geom]
        cube = world.model.body(goal).id
        held = any(set(pair) != {0, cube} for pair in pairs if cube in pair)
        return not held and bool(np.linalg.norm(world.data.joint(goal).qvel[:3]) < 0.02)

    def position(self, world: World, goal: str) -> Float[np.ndarray, " 3"]:
        return world.data.body(goal).xpos.copy()
