"""Finds the video frame of each of an episode's rows."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from jaxtyping import Float

from lbm_jax.data.datasets.encoding import RgbImage
from lbm_jax.tools.importers.origin import IncompleteEpisode, reading

_TOLERANCE = 0.4  # Of a step. Under a half, so that a neighbour never stands in for an absent frame.
_REORDERED_FRAMES = 17  # With open GOPs, a seek may land on a keyframe that is shown this much later.


@dataclasses.dataclass(frozen=True)
class Clip:
    path: Path
    span: tuple[float, float] | None = None  # The episode's seconds, where a video holds several episodes.


def frames_of_rows(clip: Clip, timestamps: Float[np.ndarray, " steps"], rate_hz: float) -> Iterator[RgbImage]:
    """Yields a frame for each row: by position if the counts agree, and otherwise the nearest in time.

    Recorders write one frame a row at the nominal rate, while the rows' timestamps may come from a real clock.
    """
    tolerance = _TOLERANCE / rate_hz
    # Without a format, FFmpeg would follow a playlist that is named like a video.
    with reading(clip.path), clip.path.open("rb") as file, av.open(file, "r", "mp4") as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1  # The cores are busy with other episodes.
        start, end = clip.span or (-np.inf, np.inf)
        _seek_before(container, start, rate_hz)
        times = _frame_times(container, start - tolerance, end - tolerance)
        counts = f"It has {len(times)} frames for {len(timestamps)} rows"
        if len(times) != len(timestamps):
            if not (np.isfinite(timestamps).all() and (np.diff(timestamps) > 0).all()):
                raise IncompleteEpisode(clip.path, f"cannot be matched. {counts}, whose 'timestamp' does not rise")
            times = timestamps + (start if clip.span else 0)
        _seek_before(container, times[0], rate_hz)
        frames = (frame for frame in container.decode(stream) if frame.time > start - tolerance)
        nearest = next(frames, None)
        following = next(frames, None)
        for step, time in enumerate(times):
            while nearest and following and abs(following.time - time) <= abs(nearest.time - time):
                nearest = following
                following = next(frames, None)
            if not nearest or nearest.is_corrupt or abs(nearest.time - time) > tolerance or time > end - tolerance:
                raise IncompleteEpisode(clip.path, f"has no frame at {time:.3f} s, for step {step}. {counts}")
            yield nearest.to_ndarray(format="rgb24")


def _seek_before(container: av.container.InputContainer, time: float, rate_hz: float) -> None:
    stream = container.streams.video[0]
    earlier = max(time - _REORDERED_FRAMES / rate_hz, 0)
    container.seek(round(earlier / float(stream.time_base or 1)), stream=stream)


def _frame_times(container: av.container.InputContainer, start: float, end: float) -> Float[np.ndarray, " frames"]:
    """Lists when each frame from `start` to `end` is shown, without decoding any."""
    stream = container.streams.video[0]
    tick = float(stream.time_base or 0)
    times = []
    for packet in container.demux(stream):
        if packet.dts is not None and packet.dts * tick >= end:  # No frame is shown before it is decoded.
            break
        if packet.pts is not None and not packet.is_discard and start < packet.pts * tick < end:
            times.append(packet.pts * tick)
    return np.sort(times)
