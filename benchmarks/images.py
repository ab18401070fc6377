"""Draws the docs' image of the tasks, or with --log the README's animation, from a log of `fetch_and_pack`."""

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
SPEED, SKIP = 4, 6  # The animation is so much faster than life, and has one in so many of a video's frames.
ROBOTS = {"pick_place": "atlas_mts", "sort": "ramen"}
STEPS = {"pick_place": 62, "sort": 165, "crouch_pick": 95, "step_and_place": 150, "lid": 178, "tire": 84, "cloth": 72}
STEPS["fetch_and_pack"] = 600


def task_image(name: str) -> Image.Image:
    robot, rng = ROBOTS.get(name, "atlas"), np.random.default_rng(0)
    world = world_of(robot, name)
    episode = Episode(world, TASKS[name], 0, rng)
    list(itertools.islice(perform(episode, Script(world, episode.start, rng)), STEPS.get(name, 105)))
    view = RayCamera(world.model, SPECTATOR, 2 * SIDE, 2 * SIDE).render(world.data)
    image = Image.fromarray(view).reduce(2)
    ImageDraw.Draw(image).text((8, SIDE - 24), f"{name}, on {robot}", "white", font_size=16)
    return image


def animate(folder: Path) -> None:
    """Films the first successful episode of a log."""
    log = read_log(folder)
    (case,) = log.cases
    setting = simulated((case.embodiment, case.stand_in, case.task), log.protocol)
    rollout = next(each for each in case.rollouts if each.succeeded)
    clip = Clip(setting.make_scene, rollout.episode, Trajectory.load(folder / rollout.trajectory))
    film = [frame.quantize(48, Image.Quantize.FASTOCTREE) for frame in itertools.islice(frames(clip), 0, None, SKIP)]
    duration = 1000 * SKIP / SPEED / FRAMES_PER_SECOND
    film[0].save(DOCS / "long-task.gif", save_all=True, append_images=film[1:], duration=duration, loop=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path)
    if folder := parser.parse_args().log:
        animate(folder)
        return
    sheet = Image.new("RGB", (COLUMNS * SIDE, -(-len(TASKS) // COLUMNS) * SIDE))
    for number, name in enumerate(TASKS):
        sheet.paste(task_image(name), (number % COLUMNS * SIDE, number // COLUMNS * SIDE))
    sheet.quantize(256, Image.Quantize.FASTOCTREE).save(DOCS / "tasks.png", optimize=True)


if __name__ == "__main__":
    main()
