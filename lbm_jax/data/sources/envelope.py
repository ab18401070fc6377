"""Measures what a source's robot did in its training episodes. It reads the index alone and decodes no image."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.io import cache
from lbm_jax.io.schema import load_json
from lbm_jax.robot.envelope import Envelope
from lbm_jax.robot.motion import SAMPLE_FRAMES, Reading, read_columns, sample_runs
from lbm_jax.robot.wild_values import find_wild_values

if TYPE_CHECKING:  # A source asks for its own envelope.
    from lbm_jax.data.sources.source import Source

RANGE_FRAMES = 200_000  # Of each source, to find its rarest moves.

_VERSION = 2
_FILE = "envelope.json"


class _Sample(NamedTuple):
    state: Float[np.ndarray, "frames state"]
    actions: Float[np.ndarray, "frames action"]
    runs: Int[np.ndarray, " frames"]


def measure_envelope(source: Source) -> Envelope:
    """Returns the envelope of the source's training episodes, from the cache if it is there."""

    def build(folder: Path) -> None:
        (folder / _FILE).write_text(_measure(source).model_dump_json())

    mappings = source.spec.model_dump(include={"state", "action", "rate_hz"})
    key = [_VERSION, source.selection.key, mappings, source.embodiment.model_dump()]
    return load_json(cache.entry("envelope", key, build) / _FILE, Envelope)


def _measure(source: Source) -> Envelope:
    robot = source.embodiment
    readings = [Reading(None)] * robot.action_size
    if any(field.kind in ("joints", "vector") for field in robot.action):
        state, actions, runs = _sample(source, SAMPLE_FRAMES)
        is_velocity = np.array([field.kind == "velocity" for field in robot.state for _ in range(field.size)], bool)
        readings = read_columns(actions, state, runs, source.rate_hz, is_velocity)
    return Envelope.measure(robot, *_sample(source, RANGE_FRAMES), readings, source.rate_hz / robot.rate_hz)


def _sample(source: Source, count: int) -> _Sample:
    """Reads runs of successive frames, without values that are wild or not finite."""
    firsts, lasts = source.review.bounds(source.selection.episodes("training"))
    frames, runs = sample_runs(firsts, lasts + 1, count)
    state = source.state.read(source.columns, frames)
    actions = source.action.read(source.columns, frames)
    finite = np.isfinite(state).all(axis=1) & np.isfinite(actions).all(axis=1)
    if finite.any():
        sample = _Sample(state[finite], actions[finite], (runs + np.cumsum(~finite))[finite])
    else:  # Training refuses such data, and names an episode.
        sample = _Sample(np.zeros_like(state), np.zeros_like(actions), runs)
    for values, fields in ((sample.state, source.embodiment.state), (sample.actions, source.embodiment.action)):
        wild = find_wild_values(values, sample.runs, fields)
        values[wild.frames, wild.columns] = wild.replacements
    return sample
