"""Scores each source that has held-out episodes, and writes one page with plots of predicted action chunks."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from lbm_jax.data.mixture_spec import load_mixture
from lbm_jax.data.opening import open_target
from lbm_jax.data.sources.access import Access, check_code_is_known
from lbm_jax.data.sources.source import Source
from lbm_jax.errors import LbmError, suggest
from lbm_jax.evaluation.offline.observations import Replay
from lbm_jax.evaluation.offline.scores import Score
from lbm_jax.io.upgrades import upgrade_part
from lbm_jax.policy.manifest import BaseManifest, Code
from lbm_jax.policy.opening import open_policy
from lbm_jax.progress import notice, progress_bar
from lbm_jax.web import reports

MAX_PANELS = 48

_COLUMNS = 4
_CHUNKS = 16
_SECONDS = 60
_STILL = 1e-6  # Of the widest range.


def episode_plot(replay: Replay, episode: int) -> bytes:
    """Plots recorded and predicted actions as a PNG, with a panel for each value that moves in either."""
    source = replay.source
    robot = replay.source.embodiment
    rate = source.rate_hz
    start = source.index.episode_starts[episode]
    frames = source.index.frames_of(episode)
    frames = frames[source.selection.has(frames)][: max(1, round(_SECONDS * rate))]
    recorded = source.chunks(frames, 1).actions[:, 0]
    seconds = (frames - start) / rate
    asked = frames[:: -(-len(frames) // _CHUNKS)]
    chunks = np.array([replay.sample(frame, replay.observe(frame))[0] for frame in asked.tolist()])
    times = (asked[:, None] - start) / rate + np.arange(chunks.shape[1]) / robot.rate_hz

    labels = [f"{field.name}[{number}]" for field in robot.action for number in range(field.size)]
    spread = np.ptp(np.concatenate([recorded, *chunks]), axis=0)
    moving = np.count_nonzero(spread > _STILL * spread.max())
    shown = np.sort(np.argsort(-spread, kind="stable")[: np.clip(moving, 1, MAX_PANELS)])
    rows = -(-len(shown) // _COLUMNS)
    figure = Figure(figsize=(12, 0.6 + 1.5 * rows), layout="constrained")
    grid = figure.subplots(rows, _COLUMNS, squeeze=False).ravel()
    for axes, column in zip(grid, shown, strict=False):
        axes.plot(seconds, recorded[:, column], color="#1c2128", linewidth=1.2)
        axes.add_collection(LineCollection(list(np.stack([times, chunks[..., column]], -1)), color="#d9600b", lw=0.9))
        axes.plot(times[:, 0], chunks[:, 0, column], ".", color="#d9600b", markersize=4)
        axes.set_title(labels[column], fontsize=9, loc="left", pad=2)
        axes.tick_params(labelsize=8)
        axes.ticklabel_format(useOffset=False)
    for axes in grid[len(shown) :]:
        axes.remove()
    figure.supxlabel(f"Seconds of episode {source.index.episode_numbers(np.array(episode))}", fontsize=9)
    return reports.png(figure)


def evaluate_offline(
    run: str,
    access: Access,
    out: Path,
    *,
    target: str | None,
    embodiment: str | None,
    samples: int,
    draws: int,
    seed: int,
    euler_steps: int | None,
    code: Code = (),
) -> list[Score]:
    """Scores a policy on held-out episodes, and writes the report to `out`.

    `target` is a source or a mixture: by default, what the policy was last trained for. Each source gives up to
    `samples` frames, and `draws` action chunks are sampled for each frame.
    """
    reports.check_name(out)
    policy = open_policy(run, euler_steps, code).accepting_any_state()
    sources = _choose(policy.manifest, target, embodiment, access)
    scores = []
    images = []
    done = itertools.count(1)
    with progress_bar("Evaluating", sum(min(samples, each.frame_count("held_out")) for each in sources)) as update:
        for source in sources:
            replay = Replay(policy, source, seed, draws)
            scores.append(Score.of(replay, samples, lambda: update(next(done))))
            images.append(episode_plot(replay, int(source.selection.episodes("held_out")[0])))
    for warning in (each for score in scores for each in score.warnings):
        notice(f"Warning: {warning}")
    reports.write(out, __package__, run=run, sections=list(zip(scores, images, strict=True)), panels=MAX_PANELS)
    return scores


def _choose(manifest: BaseManifest, target: str | None, embodiment: str | None, access: Access) -> list[Source]:
    # The default split may have changed since training, and would then hold out episodes that the policy has seen.
    stored = {each.name: upgrade_part(each.source_keys, "source") for each in (*manifest.inherited, *manifest.sources)}
    access = dataclasses.replace(access, stored=stored, every_frame=True)
    own = manifest.tuning.robot if manifest.tuning else manifest.mixture
    try:
        if not target and os.path.isfile(path := os.path.expanduser(own)):
            check_code_is_known(load_mixture(os.path.abspath(path)).sources().values(), f"pass --source {own}")
        sources = open_target(target or own, access)
    except LbmError as error:
        raise LbmError(f"{error}{'' if target else ' --source names another source or mixture.'}") from None
    names = {source.embodiment.name for source in sources}
    if embodiment and embodiment not in names:
        raise LbmError(
            f"--embodiment: no source is of '{embodiment}'. {suggest(embodiment, names)} Or name a --source."
        )
    wanted = [source for source in sources if embodiment in (None, source.embodiment.name)]
    if not (target or embodiment):  # The run's own mixture may give a robot no weight.
        wanted = [source for source in wanted if source.embodiment.name in manifest.embodiments] or wanted
    if not (chosen := [source for source in wanted if source.frame_count("held_out")]):
        raise LbmError(
            f"{wanted[0].path}: held_out: no episode is held out. Record two or more, and set it or held_out_split."
        )
    for source in chosen:
        name = source.embodiment.name
        if name not in manifest.layout.names:
            raise LbmError(
                f"{source.path}: embodiment: the policy has no '{name}'. {suggest(name, manifest.embodiments)}"
            )
        manifest.check_drives(name, f"{source.path}: embodiment: the policy")
        if not source.embodiment.is_same(manifest.layout.embodiment(name)):
            raise LbmError(f"{source.path}: embodiment: '{name}' has changed since training. Restore it, or fine-tune.")
    if changed := _not_as_in_training(manifest, chosen):  # Training counted the frames after a source's `stride`.
        with_strides = open_target(target or own, dataclasses.replace(access, every_frame=False))
        for file in sorted(changed & _not_as_in_training(manifest, with_strides)):
            notice(f"Warning: {file} is not as in training. The policy may have seen its held-out episodes.")
    return chosen


def _not_as_in_training(manifest: BaseManifest, sources: Sequence[Source]) -> set[Path]:
    trained = {(each.embodiment, each.episodes, each.frames) for each in (*manifest.inherited, *manifest.sources)}
    return {
        each.path
        for each in sources
        if (each.embodiment.name, each.episode_count("training"), each.frame_count("training")) not in trained
    }
