"""A towel lies bunched up on the table. Atlas presses on two opposite edges, and draws them apart."""

import functools

import mujoco
import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull

from lbm_jax.sim import disturbances
from lbm_jax.sim.disturbances import Disturbance
from lbm_jax.sim.robots.parts import SIDES, TABLE_HEIGHT
from lbm_jax.sim.script import Moves, Script
from lbm_jax.sim.tasks import scenery
from lbm_jax.sim.tasks.task import Stage, Task
from lbm_jax.sim.world import World

_ROWS = 5
_COLUMNS = 11
_SPACING = 0.048
_THICKNESS = 0.008
_FLAT_AREA = (_ROWS - 1) * (_COLUMNS - 1) * _SPACING**2
_AREA = (0.36, -0.05), (0.42, 0.03)
_EDGES = {"right_hand": _ROWS // 2 * _COLUMNS, "left_hand": (_ROWS // 2 + 1) * _COLUMNS - 1}  # Their middle vertices.
_PRESSING = TABLE_HEIGHT + 0.02
_INSET = 0.015
_SPREAD = 0.9  # Of its flat area.
_SENTENCES = "spread the {}", "spread out the {} on the table", "Pull the {} flat.", "please straighten the {}"
_UNSEEN_SENTENCES = "unfurl the {}", "Smooth the {} so that it lies open."


class Cloth(Task):
    """Spreads a bunched towel with both hands."""

    name = "cloth"
    robots = ("atlas",)
    time_limit = 12.0

    def add_scene(self, spec: mujoco.MjSpec) -> None:
        scenery.add_table(spec, friction=[0.3, 0.005, 0.0001], priority=1)
        grid = {"count": [_ROWS, _COLUMNS, 1], "spacing": [_SPACING] * 3, "radius": _THICKNESS}
        cloth = spec.worldbody.make_flex("cloth", "grid", dim=2, mass=0.15, equality=1, **grid)
        cloth.rgba = (0.75, 0.2, 0.55, 1)
        cloth.selfcollide = mujoco.mjtFlexSelf.mjFLEXSELF_NONE
        cloth.friction[0] = 1.5
        spec.equalities[-1].solimp = scenery.GRASPABLE["solimp"]  # Or it stretches like rubber.

    def reset(self, world: World, rng: np.random.Generator) -> Float[np.ndarray, " action"]:
        pleats = rng.uniform(1.1, 1.35, _COLUMNS // 2 - 1)
        slopes = np.pad(np.column_stack([pleats, -pleats]).ravel(), 1)  # Its two edges lie flat.
        across, up = (np.cumsum([0, *_SPACING * each(slopes)]) for each in (np.cos, np.sin))
        along = (np.arange(_ROWS) - _ROWS // 2) * _SPACING
        centre = rng.uniform(*_AREA)
        joints: dict[int, float] = {}
        for number, (row, column) in enumerate(np.ndindex(_ROWS, _COLUMNS)):
            place = [
                *centre + np.array([along[row], across[column] - across.mean()]),
                TABLE_HEIGHT + _THICKNESS + up[column],
            ]
            body = world.model.body(f"cloth_{number}")
            joints |= {body.jntadr[0] + axis: each for axis, each in enumerate(place - body.pos)}
        return scenery.begin(world, joints, rng, scenery.STRAIGHT_AHEAD)

    def part(self, goal: str) -> str:
        return f"cloth_{_EDGES['right_hand']}"

    def stages(self, world: World, goal: str) -> list[Stage]:
        return [
            Stage("pressed", lambda: world.touching("cloth") >= scenery.HANDS, 0.2),
            Stage("pulled apart", lambda: _covered(world) > _SPREAD),
            Stage("spread", lambda: _is_spread(world), 0.2),
        ]

    def wordings(self, goal: str, reached: int, unseen: bool) -> list[str]:
        return scenery.phrases(_UNSEEN_SENTENCES if unseen else _SENTENCES, ("cloth", "towel", "purple fabric"))

    def expert(self, script: Script, goal: str) -> Moves:
        world = script.world
        yield from script.grip(6, 1, *_EDGES)
        while not _is_spread(world):
            yield from script.grasp("cloth", 1, **{hand: functools.partial(_edge, world, hand) for hand in _EDGES})
            x, y, _ = world.data.flexvert_xpos.mean(axis=0)
            half = (_COLUMNS - 1) / 2 * _SPACING - _INSET + 0.01
            yield from script.move(
                30, **{f"{side}_hand": [x, y + sign * half, _PRESSING] for side, sign in SIDES.items()}
            )
            yield from script.lift(12, 0.1, *_EDGES)
            yield from script.move(6)

    def disturbances(self, world: World, goal: str, rng: np.random.Generator) -> dict[str, Disturbance]:
        vertices = [f"cloth_{number}" for number in range(_ROWS * _COLUMNS)]

        def slide() -> Float[np.ndarray, " 2"]:
            return disturbances.slide_within(world.data.flexvert_xpos.mean(axis=0), _AREA, rng)

        return {"knock": disturbances.knock(world, vertices, lambda: _edge(world, "right_hand"), slide, rng)}


def _edge(world: World, hand: str) -> Float[np.ndarray, " 3"]:
    x, y, _ = world.data.flexvert_xpos[_EDGES[hand]]
    return np.array([x, y - _INSET * SIDES[hand.removesuffix("_hand")], _PRESSING])


def _covered(world: World) -> float:
    """Returns the area of the cloth's outline from above, as a share of its flat area."""
    return float(ConvexHull(world.data.flexvert_xpos[:, :2], qhull_options="QJ").volume / _FLAT_AREA)


def _is_spread(world: World) -> bool:
    is_down = (abs(world.data.flexvert_xpos[:, 2] - TABLE_HEIGHT) < 4 * _THICKNESS).all()
    return bool(is_down) and world.touching("cloth") <= {"world"} and _covered(world) > _SPREAD
