"""Fits a mixture's codec. It reads the index alone and decodes no image."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from lbm_jax.data.frames import Chunks, Source
from lbm_jax.data.mixture import Mixture
from lbm_jax.errors import LbmError
from lbm_jax.files import cache
from lbm_jax.files.documents import Key
from lbm_jax.progress import notice
from lbm_jax.robot import representation
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Statistics, fit_statistics

SAMPLE_FRAMES = 10_000  # For each embodiment, drawn uniformly from its sources' pooled training frames.
EXTREME_FRAMES = 200_000  # The same, to find the rarest moves.

_VERSION = 1
_FILE = "statistics.safetensors"
_TOO_MUCH_CLIPPED = 0.1  # Of a column's values.


def fit_codec(mixture: Mixture, settings: CodecSettings, clip_rare_moves: bool = True) -> Codec:
    """The statistics do not depend on the mixture's weights."""
    statistics = {}
    for robot in mixture.embodiments:
        sources, steps = _sources_of(mixture, robot.name), robot.chunk_steps(settings.horizon)
        statistics[robot.name] = _cached_statistics(sources, steps, None if clip_rare_moves else settings.clip)
        if clip_rare_moves and len(sources) > 1:  # One task's usual move may be rare among them all.
            for source in sources:
                _warn_of_clipping(source, statistics[robot.name], settings.clip)
    return Codec(Layout.of(mixture.embodiments), statistics, settings)


def extend_codec(settings: CodecSettings, trained: Codec | None, mixture: Mixture, clip_rare_moves: bool) -> Codec:
    """Known robots keep their statistics, on which their weights depend. Of a new one, no recorded value is clipped.

    Without `clip_rare_moves`, that goes for the first source too: just the ranges that it exceeds are widened.
    """
    robots, statistics = (list(trained.layout.embodiments), dict(trained.statistics)) if trained else ([], {})
    for robot in mixture.embodiments:
        sources, steps = _sources_of(mixture, robot.name), robot.chunk_steps(settings.horizon)
        if not (known := next((each for each in robots if each.name == robot.name), None)):
            robots.append(robot)
            statistics[robot.name] = _cached_statistics(sources, steps, settings.clip)
        elif not known.is_same(robot):
            raise LbmError(
                f"{Key(sources[0].path) / 'embodiment'}: the policy has a different robot named '{robot.name}'. "
                "Change 'name'."
            )
        elif sources[0] is mixture.sources[0]:
            if clip_rare_moves:
                _warn_of_clipping(sources[0], statistics[robot.name], settings.clip)
            else:
                statistics[robot.name] = _holding(statistics[robot.name], sources[:1], settings.clip)
    return Codec(Layout.of(robots), statistics, settings)


def _sources_of(mixture: Mixture, embodiment: str) -> list[Source]:
    return [source for source in mixture.sources if source.embodiment.name == embodiment]


def _warn_of_clipping(source: Source, known: Statistics, clip: float) -> None:
    scaling = known.action
    actions = np.concatenate([each.actions for each in _represented([source], len(scaling.centre), 500)])
    share = (np.abs(actions - scaling.centre) > clip * scaling.half_range).mean(axis=(0, 1)).max()
    if share > _TOO_MUCH_CLIPPED:
        notice(
            f"Warning: {source.path}: up to {share:.0%} of an action value's samples lie outside the range that the "
            f"policy has for '{source.embodiment.name}'. Set --config.clip_rare_moves=false."
        )


def _cached_statistics(sources: Sequence[Source], steps: int, clip: float | None = None) -> Statistics:
    def build(folder: Path) -> None:
        safetensors.numpy.save_file(_fit(sources, steps, clip).to_arrays(), folder / _FILE)

    data = [
        (source.selection.key, source.spec.model_dump(include={"state", "action", "rate_hz"})) for source in sources
    ]
    key = [_VERSION, SAMPLE_FRAMES, steps, sources[0].embodiment.model_dump(), data, *([clip] if clip else [])]
    return Statistics.from_arrays(safetensors.numpy.load_file(cache.entry("statistics", key, build) / _FILE))


def _fit(sources: Sequence[Source], steps: int, clip: float | None) -> Statistics:
    parts = _represented(sources, steps, SAMPLE_FRAMES)
    fitted = fit_statistics(sources[0].embodiment, *map(np.concatenate, zip(*parts, strict=True)))
    return _holding(fitted, sources, clip) if clip else fitted


def _holding(statistics: Statistics, sources: Sequence[Source], clip: float) -> Statistics:
    for state, actions, _ in _represented(sources, len(statistics.action.centre), EXTREME_FRAMES):
        statistics = Statistics(statistics.state.holding(state, clip), statistics.action.holding(actions, clip))
    return statistics


def _represented(sources: Sequence[Source], steps: int, count: int) -> Iterator[Chunks]:
    embodiment = sources[0].embodiment
    starts = np.cumsum([0, *(source.frame_count("training") for source in sources)])
    chosen = np.sort(np.random.default_rng(0).choice(starts[-1], min(count, starts[-1]), replace=False))
    for source, start, end in zip(sources, starts[:-1], starts[1:], strict=True):
        frames = source.selection.frames("training", chosen[(start <= chosen) & (chosen < end)] - start)
        for first in range(0, len(frames), 256):  # Small runs stay in the processor's cache.
            state, actions, recorded = source.chunks(frames[first : first + 256], steps)
            actions = representation.represent_actions(embodiment, actions, state)
            yield Chunks(representation.represent_state(embodiment, state), actions, recorded)
