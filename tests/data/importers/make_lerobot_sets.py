"""Has the `lerobot` package write the archives in `written_by_lerobot/`. It runs in an environment without lbm_jax.

Run it once under each release:
  lerobot 0.3.3 (datasets 3.6.0, av 15.1.0) writes v2.1_video and v2.1_images
  lerobot 0.4.4 (datasets 4.1.1, av 15.1.0) writes v3.0_video and v3.0_images

    HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 python make_lerobot_sets.py
"""

import shutil
from pathlib import Path

import numpy as np

LENGTHS = (5, 7, 4)
TASKS = ("pick up the cube", "open the café door", "pick up the cube")
COLOURS = {"front": 0, "wrist": 2}  # The channel that each camera's stripes are in.
SETS = Path(__file__).with_name("written_by_lerobot")


def image(number, channel=0):
    """Eight stripes that spell `number` in binary, which survives any codec."""
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[..., channel] = np.repeat(np.unpackbits(np.uint8(number)), 8) * 255
    return pixels


def write(kind):
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    root = SETS / f"{CODEBASE_VERSION}_{'video' if kind == 'video' else 'images'}"
    shutil.rmtree(root, ignore_errors=True)
    camera = {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    features = {
        **{f"observation.images.{name}": dict(camera) for name in COLOURS},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["shoulder", "elbow"]},
        "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["turn", "lift"]}},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("made/up", 30, features, root=root, use_videos=kind == "video")
    number = 0
    for episode, (length, task) in enumerate(zip(LENGTHS, TASKS, strict=True)):
        for step in range(length):
            number += 1
            frame = {
                **{f"observation.images.{name}": image(number, channel) for name, channel in COLOURS.items()},
                "observation.state": np.array([episode, step], np.float32),
                "action": np.array([number, -number / 4], np.float32),
                "next.success": np.array([episode != 1 and step == length - 1]),
            }
            dataset.add_frame(*([frame, task] if CODEBASE_VERSION == "v2.1" else [frame | {"task": task}]))
        dataset.save_episode()
    if CODEBASE_VERSION != "v2.1":
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)  # Its scratch copies of the frames.
    shutil.make_archive(str(root), "xztar", root)  # Most of a set is repeated parquet headers.
    shutil.rmtree(root)


if __name__ == "__main__":
    write("video")
    write("image")
