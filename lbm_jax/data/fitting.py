"""Fits a mixture's codec. It reads the index alone and decodes no image."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Int

from lbm_jax.data.mixture import Mixture
from lbm_jax.data.sources.source import Chunks, Source
from lbm_jax.errors import LbmError
from lbm_jax.io import cache
from lbm_jax.io.schema import Key
from lbm_jax.progress import notice
from lbm_jax.robot import representation
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Statistics, borrow_moments, fit_moments, fit_statistics

SAMPLE_FRAMES = 10_000  # For each embodiment, drawn uniformly from its sources' pooled training frames.
EXTREME_FRAMES = 100_000  # Of each source. In a larger one, fewer chunks are searched for the extremes.

_VERSION = 2
_FILE = "statistics.safetensors"
_CHUNKS_AT_ONCE = 256  # Few enough to stay in the CPU's cache.


def fit_codec(mixture: Mixture, settings: CodecSettings) -> Codec:
    """Fits each robot's statistics. They do not depend on the mixture's weights."""
    return extend_codec(settings, None, mixture)


def extend_codec(settings: CodecSettings, trained: Codec | None, mixture: Mixture) -> Codec:
    """Fits the robots that `trained` lacks, and extends every robot's bounds to hold the mixture's moves.

    A known robot keeps its centres and ranges, on which its weights depend, unless the data goes vastly further.
    """
    robots = list(trained.layout.embodiments) if trained else []
    statistics = dict(trained.statistics) if trained else {}
    for robot in mixture.embodiments:
        sources = [source for source in mixture.sources if source.embodiment.name == robot.name]
        steps = robot.chunk_steps(settings.horizon)
        if not (known := next((each for each in robots if each.name == robot.name), None)):
            robots.append(robot)
            statistics[robot.name] = _new_statistics(settings, trained, sources, steps)
        elif not known.is_same(robot):
            raise LbmError(
                f"{Key(sources[0].path) / 'embodiment'}: the policy has a different robot named '{robot.name}'. "
                "Change 'name'."
            )
        extremes = _cached(_find_extremes, sources, steps)
        usual = statistics[robot.name]
        statistics[robot.name] = Statistics(
            usual.state.holding(extremes["state"]), usual.action.holding(extremes["action"])
        )
    return Codec(Layout.of(robots, settings.padded_columns), statistics, settings)


def _new_statistics(
    settings: CodecSettings, trained: Codec | None, sources: Sequence[Source], steps: int
) -> Statistics:
    """Fits a new robot. Where robots share weights by position, one that matches a known robot takes its scaling."""
    if settings.normalisation == "percentiles":
        return Statistics.from_arrays(_cached(_fit, sources, steps))
    robot = sources[0].embodiment
    own = Statistics.from_arrays(_cached(_fit_moments, sources, steps))
    if not (trained and settings.padded_columns):
        return own
    for name, other in trained.statistics.items():
        if borrowed := borrow_moments(robot, own, other):
            notice(f"The values of {robot.name} match those of {name}, so it keeps that normalisation.")
            return borrowed
    notice(f"{robot.name} gets its own normalisation, so the policy needs training before it can drive that robot.")
    return own


def _cached(
    compute: Callable[[Sequence[Source], int], dict[str, np.ndarray]], sources: Sequence[Source], steps: int
) -> dict[str, np.ndarray]:
    def build(folder: Path) -> None:
        safetensors.numpy.save_file(compute(sources, steps), folder / _FILE)

    mapped: Any = {"state", "action", "rate_hz", "keep_wild_values"}
    data = [(source.selection.key, source.spec.model_dump(include=mapped)) for source in sources]
    key = [_VERSION, compute.__name__, SAMPLE_FRAMES, EXTREME_FRAMES, steps, sources[0].embodiment.model_dump(), data]
    return safetensors.numpy.load_file(cache.entry("statistics", key, build) / _FILE)


def _fit(sources: Sequence[Source], steps: int) -> dict[str, np.ndarray]:
    return fit_statistics(sources[0].embodiment, *_sample(sources, steps)).to_arrays()


def _fit_moments(sources: Sequence[Source], steps: int) -> dict[str, np.ndarray]:
    return fit_moments(sources[0].embodiment, *_sample(sources, steps)).to_arrays()


def _sample(sources: Sequence[Source], steps: int) -> Chunks:
    starts = np.cumsum([0, *(source.frame_count("training") for source in sources)])
    chosen = np.sort(np.random.default_rng(0).choice(starts[-1], min(SAMPLE_FRAMES, starts[-1]), replace=False))
    parts = [
        part
        for source, start, end in zip(sources, starts[:-1], starts[1:], strict=True)
        for part in _represented(source, chosen[(start <= chosen) & (chosen < end)] - start, steps)
    ]
    return Chunks(*map(np.concatenate, zip(*parts, strict=True)))


def _find_extremes(sources: Sequence[Source], steps: int) -> dict[str, np.ndarray]:
    """Finds the lowest and the highest represented value of each state column, and of each action column and step."""
    extremes: dict[str, np.ndarray] = {}
    for source in sources:
        count = source.frame_count("training")
        # However large the source is, the chunks overlap by half, so that they miss no move.
        stride = min(-(-count // EXTREME_FRAMES), max(1, steps // 2 // source.spec.stride))
        for state, actions, _ in _represented(source, np.arange(0, count, stride), steps):
            for part, values in (("state", state), ("action", actions)):
                lowest, highest = extremes.get(part, (np.inf, -np.inf))
                extremes[part] = np.stack([np.minimum(lowest, values.min(0)), np.maximum(highest, values.max(0))])
    return extremes


def _represented(source: Source, positions: Int[np.ndarray, " chunks"], steps: int) -> Iterator[Chunks]:
    for first in range(0, len(positions), _CHUNKS_AT_ONCE):
        frames = source.selection.frames("training", positions[first : first + _CHUNKS_AT_ONCE])
        state, actions, recorded = source.chunks(frames, steps)
        actions = representation.represent_actions(source.embodiment, actions, state)
        yield Chunks(representation.represent_state(source.embodiment, state), actions, recorded)
