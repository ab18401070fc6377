"""The first move of `pick_place`, as tasks to record. With one seed, the three have the same scenes.

A policy then sees each image with every instruction, so it cannot learn the move from the scene alone.
"""

import numpy as np

from lbm_jax.sim.robots.parts import TABLE_HEIGHT
from lbm_jax.sim.script import HOVER, pose
from lbm_jax.sim.tasks import cubes
from lbm_jax.sim.tasks.pick_place import PickPlace
from lbm_jax.sim.tasks.task import Stage


class _Reach(PickPlace):
    """Until the hand is above the cube. Half of the starts are over the cubes, where a wrong first move would end."""

    time_limit = 1.0

    def reset(self, world, rng):
        start = super().reset(world, rng)
        if rng.random() < 0.5:
            place = [*rng.uniform(*cubes.TABLE_AREA), TABLE_HEIGHT + rng.uniform(0.1, 0.16)]
            start[world.embodiment.action_columns["right_hand"]][:3] = place
            world.reset(start, {each: world.data.joint(each).qpos.copy() for each in cubes.COLOURS})
        return start

    def stages(self, world, goal):
        def is_above():
            gap = world.data.site("right_hand").xpos - world.position(goal) - HOVER
            return world.data.time > 0.5 and np.linalg.norm(gap) < 0.02

        return [Stage("above", is_above)]

    def expert(self, script, goal):
        yield from script.move(21, right_hand=pose(script.world.position(goal) + HOVER))


class Red(_Reach):
    name = "reach_red"
    goals = ("red",)


class Green(_Reach):
    name = "reach_green"
    goals = ("green",)


class Blue(_Reach):
    name = "reach_blue"
    goals = ("blue",)
