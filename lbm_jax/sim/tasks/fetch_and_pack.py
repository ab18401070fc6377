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

_WAY = 1.1  # Metres to the left, from the table to the pallet.
_PALLET = 0.33  # Its height. Any lower, a hand could not reach across to the other side.
_AREA = (0.38, _WAY - 0.11), (0.48, _WAY + 0.11)
_MAT = 0.3, 0.22
_BOX = 0.52, -0.1
_IN_BOX = (-0.025, -0.06), (-0.025, 0.03)  # From its centre, for the last cube and the one before.
# Where the hands are on a walk, if the robot stands at the table. They pass in front of the open lid.
_CARRYING = {"right_hand": (0.26, -0.3, TABLE_HEIGHT + 0.16), "left_hand": (0.26, 0.3, TABLE_HEIGHT + 0.16)}
_FIRM = np.array([0, *[1, 0.3] * 3])  # A walk would shake a cube out of the usual pinch.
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
        spec.option.impratio = 100  # MuJoCo's soft friction lets a held cube creep out during so long a walk.
        scenery.add_table(spec, half_width=0.45)
        scenery.add_mat(spec, _MAT)
        pallet.add(spec, _WAY, _PALLET)
        cubes.add(spec)
        box.add(spec)
        add_camera(spec.worldbody, SPECTATOR, (2.9, 1.3, 1.9), (0.25, 0.55, 0.72), 42)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        joints = cubes.scatter(rng, _AREA, _PALLET) | {"box": box.random_pose(rng, _BOX)}
        return scenery.begin(world, joints, rng, 0.6 * scenery.STRAIGHT_AHEAD)

    def part(self, goal: str) -> str:
        return goal

    def stages(self, world: World, goal: str) -> list[Stage]:
        def has_delivered(boxed: int) -> bool:
            return len(_unpacked(world, goal)) <= 2 - boxed and cubes.lies_alone_on(world, goal, _MAT)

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
        while loads := _next_loads(world, goal):
            while not box.is_open(world):
                yield from box.open_lid(script)
            yield from _fetch(script, loads)
            if not all(cubes.is_held(world, each) for each in loads.values()):
                return  # A cube on the floor is out of reach.
            for hand, colour in loads.items():
                place = _MAT if colour == goal else world.position("box")[:2] + _IN_BOX[len(_unpacked(world, goal)) - 1]
                yield from cubes.place(script, place, 0.12, hand)
                yield from script.move(15, **{hand: _CARRYING[hand]})
        while not box.is_shut(world):
            yield from box.shut_lid(script)
        yield from script.move(9)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        return {"lid": box.fall_shut(world, rng), "knock": cubes.knock(world, _unpacked(world, goal)[0], rng, _AREA)}


def _unpacked(world: World, goal: str) -> list[str]:
    return [each for each in cubes.COLOURS if each != goal and not box.holds(world, each)]


def _next_loads(world: World, goal: str) -> dict[str, str]:
    """Returns the cube that each hand is to fetch next."""
    loads = dict(zip(["right_hand"], _unpacked(world, goal), strict=False))
    return loads if cubes.lies_alone_on(world, goal, _MAT) else loads | {"left_hand": goal}


def _fetch(script: Script, loads: dict[str, str]) -> Moves:
    """Walks from the table to the pallet, and comes back with a cube in each hand of `loads`."""
    yield from script.move(21, **{hand: pose(place) for hand, place in _CARRYING.items()})
    yield from script.walk(0, _WAY)
    standing, crouched = pallet.postures(script)
    yield from script.move(42, **crouched)
    for hand, colour in loads.items():
        yield from script.move(30, **{hand: script.world.position(colour) + 1.5 * HOVER})
        yield from script.move(6)
        # The feet slip as the body twists, so a hand ends up centimetres from where it was sent.
        offset = script.position(hand) - script.world.data.site(hand).xpos
        yield from cubes.pick(script, colour, hand=hand, offset=offset)
        yield from script.move(27, **{hand: crouched[hand], hand.replace("hand", "gripper"): _FIRM})
    yield from script.move(42, **standing)
    yield from script.walk(0, -_WAY)
