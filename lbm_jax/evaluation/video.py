"""A video of rollouts: a spectator's view, what the policy sees, and the instruction."""

import contextlib
import itertools
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import av
from PIL import Image, ImageDraw

from lbm_jax.files import atomic
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.sim.world import SPECTATOR, World

_FRAMES_PER_SECOND = 15
_VIEW, _INSET, _CAPTION = 256, 128, 48  # Pixels.

Watcher = Callable[[str], None]


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[Callable[[World], Watcher]]:
    """Yields a function that makes the watcher for one rollout. The video plays in real time."""
    with atomic.replacing(path) as scratch, av.open(str(scratch), "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=_FRAMES_PER_SECOND)
        stream.width, stream.height, stream.pix_fmt = _VIEW + _INSET, _VIEW + _CAPTION, "yuv420p"

        def watcher(world: World) -> Watcher:
            spectator, steps = RayCamera(world.model, SPECTATOR, _VIEW, _VIEW), itertools.count()

            def watch(prompt: str) -> None:
                if next(steps) % max(1, round(world.embodiment.rate_hz / _FRAMES_PER_SECOND)) == 0:
                    container.mux(stream.encode(av.VideoFrame.from_image(_compose(world, spectator, prompt))))

            return watch

        yield watcher
        container.mux(stream.encode())


def _compose(world: World, spectator: RayCamera, prompt: str) -> Image.Image:
    frame = Image.new("RGB", (_VIEW + _INSET, _VIEW + _CAPTION), "white")
    frame.paste(Image.fromarray(spectator.render(world.data)))
    for row, picture in enumerate(list(world.images().values())[: _VIEW // _INSET]):
        frame.paste(Image.fromarray(picture).resize((_INSET, _INSET), Image.Resampling.NEAREST), (_VIEW, row * _INSET))
    caption = textwrap.fill(f"{world.embodiment.name} (simulated stand-in): {prompt}", 58, max_lines=2)
    ImageDraw.Draw(frame).multiline_text((6, _VIEW + 6), caption, "black", font_size=13)
    return frame
