"""A job of over a minute from one instruction. Atlas opens a box, fetches three cubes in two trips, and shuts the box.

The named cube goes on the mat, and the others in the box. Each next move can be told from what the robot sees and
holds, so a policy needs no memory of its stage.
"""

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import TABLE_HEIGHT, add_camera
from lbm_jax.sim.script import HOVER, Moves, Script, pose
from lbm_jax.sim.tasks import box, cubes, pallet, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import SPECTATOR, World

_WAY = 0.82  # Metres to the left, from the table to the pallet.
AT_THE_PALLET = np.array([-0.05, _WAY])  # Where the robot stands. Any closer, its knees would press on the pallet.
STANCE_SPREAD = np.array([0.012, 0.025])  # An expert's walk ends this far off, as a policy's will.
_PALLET = 0.33  # Its height. Any lower, a hand could not reach across to the other side.
_BACK = 0.05  # Metres by which the robot stands further back there, or its knees would press on the pallet.
_AREA = (0.365, _WAY - 0.11), (0.455, _WAY + 0.11)
MAT = 0.3, 0.22
_BOX = 0.52, -0.1
IN_BOX = (-0.025, -0.06), (-0.025, 0.03)  # From its centre, for the last cube and the one before.
# Where the hands are on a walk, if the robot stands at the table. They pass in front of the open lid.
CARRYING = {"right_hand": (0.26, -0.3, TABLE_HEIGHT + 0.16), "left_hand": (0.26, 0.3, TABLE_HEIGHT + 0.16)}
# MuJoCo's contacts ignore centripetal acceleration, so a pinched cube creeps whenever the arm swings: 4 mm a stride
# with the usual damping, and 2.5 mm with this. The numbers are minus the stiffness and minus the damping.
_FIRM_CONTACT = -4444, -185
_SENTENCES = (
    "put the {} on the mat and pack the others in the box",
    "fetch the cubes: the {} goes on the mat, and the rest in the box",
    "Pack the box with all but the {}, which goes on the pad.",
    "please clear the pallet into the box, but leave the {} on the mat",
)
_UNSEEN_SENTENCES = (
    "the {} belongs on the mat, and everything else inside the case",
    "Stow the other two in the box, and set the {} on the square.",
)


class FetchAndPack(Task):
    """Brings the named cube from a pallet to the mat, and the other two into a box with a lid."""

    name = "fetch_and_pack"
    robots = ("atlas",)
    goals = tuple(cubes.COLOURS)
    time_limit = 100.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec, half_width=0.33)
        scenery.add_mat(spec, MAT)
        pallet.add(spec, _WAY, _PALLET)
        cubes.add(spec)
        for colour in cubes.COLOURS:
            spec.body(colour).geoms[0].solref = _FIRM_CONTACT
        box.add(spec)
        add_camera(spec.worldbody, SPECTATOR, (2.9, 1.3, 1.9), (0.25, 0.55, 0.72), 42)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        joints = cubes.scatter(rng, _AREA, _PALLET) | {"box": box.random_pose(rng, _BOX)}
        return scenery.begin(world, joints, rng, 0.6 * scenery.STRAIGHT_AHEAD)

    def part(self, goal: str) -> str:
        return goal

    def stages(self, world: World, goal: str) -> list[Stage]:
        def has_delivered(boxed: int) -> bool:
            return len(_unpacked(world, goal)) <= 2 - boxed and cubes.lies_alone_on(world, goal, MAT)

        return [
            Stage("opened", lambda: box.is_open(world)),
            Stage("crouched", lambda: pallet.is_crouched(world) and world.position("pelvis")[1] > _WAY / 2),
            Stage("two lifted", lambda: sum(cubes.is_held(world, each) for each in cubes.COLOURS) == 2, 0.1),
            Stage("one packed", lambda: len(_unpacked(world, goal)) < 2),
            Stage("placed", lambda: has_delivered(1)),
            Stage("both packed", lambda: has_delivered(2)),
            Stage("shut", lambda: has_delivered(2) and box.is_shut(world), 0.2),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        names = [name for name in cubes.names(goal, unseen) if "box" not in name]
        return scenery.phrases(_UNSEEN_SENTENCES if unseen else _SENTENCES, names)

    def expert(self, script: Script, goal: str) -> Moves:
        world = script.world
        while loads := next_loads(world, goal):
            while not box.is_open(world):
                yield from box.open_lid(script)
            yield from _fetch(script, loads)
            if not all(cubes.is_held(world, each) for each in loads.values()):
                return  # A cube on the floor is out of reach.
            for hand, colour in loads.items():
                place = MAT if colour == goal else world.position("box")[:2] + IN_BOX[len(_unpacked(world, goal)) - 1]
                yield from script.move(33, **{hand: [*place, TABLE_HEIGHT + 0.14]})  # A fast swing would lose the cube.
                yield from script.move(12, **{hand: [*place, TABLE_HEIGHT + cubes.HALF_CUBE + 0.01]})
                yield from script.release(hand)
                yield from script.move(15, **{hand: CARRYING[hand]})
        while not box.is_shut(world):
            yield from box.shut_lid(script)
        yield from script.move(9)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        first = next(each for each in cubes.COLOURS if each != goal)
        return {"lid": box.fall_shut(world, rng), "knock": cubes.knock(world, first, rng, _AREA)}


def _unpacked(world: World, goal: str) -> list[str]:
    return [each for each in cubes.COLOURS if each != goal and not box.holds(world, each)]


def next_loads(world: World, goal: str) -> dict[str, str]:
    """Returns the cube that each hand is to fetch next."""
    loads = dict(zip(["right_hand"], _unpacked(world, goal), strict=False))
    return loads if cubes.lies_alone_on(world, goal, MAT) else loads | {"left_hand": goal}


def take(script: Script, loads: dict[str, str]) -> Moves:
    """Crouches at the pallet, and stands up with a cube in each hand of `loads`."""
    standing, crouched = pallet.postures(script)
    yield from script.move(42, **crouched)
    for hand, colour in loads.items():
        yield from script.move(30, **{hand: script.world.position(colour) + 1.5 * HOVER})
        yield from cubes.pick(script, colour, hand=hand)
        yield from script.move(27, **{hand: crouched[hand]})
    yield from script.move(42, **standing)


def _fetch(script: Script, loads: dict[str, str]) -> Moves:
    yield from script.move(21, **{hand: pose(place) for hand, place in CARRYING.items()})
    yield from _walk_to(script, AT_THE_PALLET)
    yield from take(script, loads)
    yield from _walk_to(script, np.zeros(2))
    yield from script.move(9)


def _walk_to(script: Script, place: Float[np.ndarray, " 2"]) -> Moves:
    """Walks to `place`, which is counted from where the robot began."""
    home = script.world.home_action[script.world.embodiment.action_columns["right_foot"]][:2]
    stance = home + place + script.rng.uniform(-STANCE_SPREAD, STANCE_SPREAD)
    return script.walk(*stance - script.position("right_foot")[:2])
