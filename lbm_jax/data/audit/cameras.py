"""Cameras that show nothing, or nothing new."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Int, UInt8

from lbm_jax.data.audit import findings
from lbm_jax.data.audit.findings import Finding, Kind
from lbm_jax.data.audit.sample import SAMPLE_EPISODES, kept_episodes, numbers, spread
from lbm_jax.data.fetching import Pictures
from lbm_jax.data.frames import Source
from lbm_jax.data.source import Idle
from lbm_jax.robot.codec import CodecSettings, resize

_FRAMES = 5  # Of each episode that is decoded.
# Shrinking averages away the noise of sensors and of codecs.
_THUMBNAIL = CodecSettings(horizon=1, image_size=32, fast_resize=True)
_BLACK, _CHANGE = 12, 2  # Levels.


def camera_faults(source: Source, repeating: Mapping[str, Sequence[int]]) -> Iterator[Finding]:
    """`repeating` has each camera's episodes with a stretch of identical pictures. A sample is decoded as well."""
    sampled = spread(kept_episodes(source), SAMPLE_EPISODES).tolist()
    faults: dict[str, dict[Kind, set[int]]] = {}
    for camera, stored in source.spec.cameras.items():
        black, frozen = set(), set(repeating[camera])
        for episode in {*sampled, *spread(np.array(repeating[camera], int), SAMPLE_EPISODES).tolist()}:
            frames = source.review.frames_of(episode)
            pictures = _thumbnails(source, stored.key, spread(frames[source.selection.has(frames)], _FRAMES))
            if (pictures.max(axis=(1, 2, 3)) < _BLACK).mean() > 0.25:
                black.add(episode)
            elif (
                np.ptp(pictures, axis=0).max()
                < _CHANGE
                < min(len(pictures), source.filters.moving(frames, Idle()).sum())
            ):
                frozen.add(episode)
        faults[camera] = {"black_camera": black, "frozen_camera": frozen - black}
    working = {
        name: each.key if each.channels == "rgb" else each.model_dump()
        for name, each in source.spec.cameras.items()
        if len(set().union(*faults[name].values()).intersection(sampled)) <= len(sampled) / 2
    }
    for camera, kinds in faults.items():
        for kind, found in kinds.items():
            if not found:
                continue
            listed = numbers(source, np.array(sorted(found)))
            what = "is black" if kind == "black_camera" else "stays the same while the robot moves"
            if camera in working:
                advice, fix = "leave them out:", findings.exclude(source, listed)
            else:
                also = "" if isinstance(source.spec.embodiment, str) else ", and remove it from the embodiment's too"
                advice, fix = f"go without this camera{also}:", findings.set_key(source, "cameras", working)
            if kind == "black_camera" and camera in source.placeholders.cameras:
                advice = f"Training takes an all-black image for an absent camera. If the camera failed, {advice}"
            where = findings.name_episodes(source, listed)
            yield Finding(kind, f"cameras.{camera} {what} in {where}.", advice[0].upper() + advice[1:], fix, listed)


def _thumbnails(source: Source, key: str, frames: Int[np.ndarray, " frames"]) -> UInt8[np.ndarray, "frames 32 32 3"]:
    samples = Pictures([{key: picture} for picture in source.index.pictures(key, frames)])
    return np.array([resize(sample[key], _THUMBNAIL) for sample in samples])
