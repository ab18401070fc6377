"""Draws the docs' image of the tasks, or with --logs the README's animation: each log's first episodes."""

import argparse
import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from lbm_jax.evaluation.cases import simulated
from lbm_jax.evaluation.log import read_log
from lbm_jax.evaluation.rollout import Trajectory
from lbm_jax.evaluation.video import FRAMES_PER_SECOND, Clip, frames
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.sim.demonstration import perform, world_of
from lbm_jax.sim.episode import Episode
from lbm_jax.sim.script import Script
from lbm_jax.sim.tasks import TASKS
from lbm_jax.sim.world import SPECTATOR

DOCS, SIDE = Path(__file__).parent.parent / "docs", 320
COLUMNS = 5
ROBOTS = {"pick_place": "atlas_mts", "sort": "ramen"}
STEPS = {"pick_place": 62, "sort": 165, "crouch_pick": 95, "step_and_place": 150, "lid": 178, "tire": 84, "cloth": 72}
STEPS["fetch_and_pack"] = 680


def task_image(name: str) -> Image.Image:
    robot, rng = ROBOTS.get(name, "atlas"), np.random.default_rng(0)
    world = world_of(robot, name)
    episode = Episode(world, TASKS[name], 0, rng)
    list(itertools.islice(perform(episode, Script(world, episode.start, rng)), STEPS.get(name, 105)))
    view = RayCamera(world.model, SPECTATOR, 2 * SIDE, 2 * SIDE).render(world.data)
    image = Image.fromarray(view).reduce(2)
    ImageDraw.Draw(image).text((8, SIDE - 24), f"{name}, on {robot}", "white", font_size=16)
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", type=Path)
    if not (folders := parser.parse_args().logs):
        sheet = Image.new("RGB", (COLUMNS * SIDE, -(-len(TASKS) // COLUMNS) * SIDE))
        for number, name in enumerate(TASKS):
            sheet.paste(task_image(name), (number % COLUMNS * SIDE, number // COLUMNS * SIDE))
        sheet.quantize(256, Image.Quantize.FASTOCTREE).save(DOCS / "tasks.png", optimize=True)
        return
    film = []
    for folder, log in zip(folders, map(read_log, folders), strict=True):
        for case in log.cases:
            setting = simulated((case.embodiment, case.stand_in, case.task), log.protocol)
            clip = Clip(setting.make_scene, 0, Trajectory.load(folder / case.rollouts[0].trajectory))
            film += [
                frame.quantize(48, Image.Quantize.FASTOCTREE) for frame in itertools.islice(frames(clip), 0, None, 2)
            ]
    film[0].save(DOCS / "policy.gif", save_all=True, append_images=film[1:], duration=2000 / FRAMES_PER_SECOND, loop=0)


if __name__ == "__main__":
    main()
