"""A cube lies in a closed box. The right hand swings the lid open by its handle, and puts the cube on the mat."""

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import TABLE_HEIGHT
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.tasks import box, cubes, scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_CUBE = ("red",)
_MAT = 0.36, -0.34
_BOX = 0.46, -0.1
_SENTENCES = (
    "open the {} and put the {} on the mat",
    "lift the lid of the {} and take the {} out",
    "Get what is in the {}: the {} goes on the mat.",
    "please open the {}, then move the {} to the pad",
)
_UNSEEN_SENTENCES = "unpack the {} and leave the {} on the mat", "Raise the cover of the {} and fetch the {}."


class Lid(Task):
    """Opens a box, and moves the cube inside it to the mat."""

    name = "lid"
    time_limit = 20.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec)
        scenery.add_mat(spec, _MAT)
        cubes.add(spec, _CUBE)
        box.add(spec)

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        place = box.random_pose(rng, _BOX)
        joints = cubes.scatter(rng, _inside(place[:2]), colours=_CUBE) | {"box": place}
        return scenery.begin(world, joints, rng)

    def part(self, goal: str) -> str:
        return _CUBE[0]

    def stages(self, world: World, goal: str) -> list[Stage]:
        was_out = False  # Shoving the closed box can also bring the cube to the mat.

        def is_out() -> bool:
            nonlocal was_out
            is_high = world.position(_CUBE[0])[2] > TABLE_HEIGHT + box.WALL + cubes.HALF_CUBE
            was_out = was_out or (is_high and cubes.is_held(world, _CUBE[0]))
            return was_out

        return [
            Stage("opened", lambda: box.is_open(world)),
            Stage("taken out", is_out),
            Stage("placed", lambda: was_out and cubes.lies_alone_on(world, _CUBE[0], _MAT, colours=_CUBE)),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        sentences = _UNSEEN_SENTENCES if unseen else _SENTENCES
        return scenery.phrases(sentences, ("box", "case"), cubes.names(_CUBE[0], unseen))

    def expert(self, script: Script, goal: str) -> Moves:
        world = script.world
        while not cubes.lies_alone_on(world, _CUBE[0], _MAT, colours=_CUBE):
            if not box.is_open(world):
                yield from box.open_lid(script)
            elif (yield from script.unless(lambda: not box.is_open(world), cubes.pick(script, _CUBE[0], 0.13))):
                yield from cubes.place(script, _MAT, 0.11)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        def knock() -> Disturbance:
            yield from cubes.knock(world, _CUBE[0], rng, _inside(world.position("box")[:2]), _CUBE)

        return {"lid": box.fall_shut(world, rng), "knock": knock()}


def _inside(centre: Float[np.ndarray, " 2"]) -> cubes.Area:
    x, y = centre
    return (x - 0.035, y - 0.05), (x + 0.02, y + 0.03)
