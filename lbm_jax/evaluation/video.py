"""A video of replayed rollouts: a spectator's view, what the policy sees, and the instruction."""

import contextlib
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image, ImageDraw, ImageOps

from lbm_jax.errors import LbmError
from lbm_jax.evaluation.rollout import MakeScene, Scene, Trajectory
from lbm_jax.io import atomic

FRAMES_PER_SECOND = 15
# Sizes in pixels.
_VIEW = 256
_INSET = 128
_CAPTION = 48


class Clip(NamedTuple):
    """Holds what is needed to replay one episode for a video."""

    make_scene: MakeScene
    episode: int
    trajectory: Trajectory


def check_name(path: Path) -> None:
    """Checks that `--video` names an MP4 file."""
    if path.suffix != ".mp4" or path.is_dir():
        raise LbmError(f"--video: {path} is not an MP4 file's name. Give one that ends in .mp4.")


def write(path: Path, clips: Iterable[Clip]) -> None:
    """Replays the clips one after another into an MP4 file that plays in real time."""
    with atomic.replacing(path) as scratch, av.open(str(scratch), "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=FRAMES_PER_SECOND)
        stream.width = _VIEW + _INSET
        stream.height = _VIEW + _CAPTION
        stream.pix_fmt = "yuv420p"
        for frame in (frame for clip in clips for frame in frames(clip)):
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def frames(clip: Clip) -> Iterator[Image.Image]:
    """Replays a clip, and yields its frames at the video's rate."""
    with contextlib.closing(clip.make_scene()) as scene:
        scene.start(clip.episode)
        if not len(clip.trajectory.actions):  # Its first state was refused.
            yield _compose(scene)
        shown = 0
        for step, preview in enumerate(clip.trajectory.actions, 1):
            scene.step(preview)
            while shown < step * FRAMES_PER_SECOND / scene.rate_hz:
                yield _compose(scene)
                shown += 1


def _compose(scene: Scene) -> Image.Image:
    frame = Image.new("RGB", (_VIEW + _INSET, _VIEW + _CAPTION), "white")
    if (view := scene.view(_VIEW)) is not None:
        frame.paste(ImageOps.pad(Image.fromarray(view), (_VIEW, _VIEW), color="white"))
    for row, image in enumerate(list(scene.images().values())[: _VIEW // _INSET]):
        frame.paste(Image.fromarray(image).resize((_INSET, _INSET), Image.Resampling.NEAREST), (_VIEW, row * _INSET))
    caption = textwrap.fill(f"{scene.label}: {scene.prompt()}", 58, max_lines=2)
    ImageDraw.Draw(frame).multiline_text((6, _VIEW + 6), caption, "black", font_size=13)
    return frame
