"""Scores each source that has held-out episodes, and writes one page that needs no other file."""

import dataclasses
import itertools
from pathlib import Path

from lbm_jax.data.access import Access
from lbm_jax.data.frames import Source
from lbm_jax.data.targets import open_target
from lbm_jax.errors import LbmError, suggest
from lbm_jax.evaluation.offline import plots
from lbm_jax.evaluation.offline.replay import Replay
from lbm_jax.evaluation.offline.scores import Score
from lbm_jax.files import pages
from lbm_jax.files.upgrades import upgrade_part
from lbm_jax.policy.bundle import Manifest
from lbm_jax.policy.fetching import open_bundle
from lbm_jax.policy.inference import Policy
from lbm_jax.progress import notice, progress_bar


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
) -> list[Score]:
    """`target` is a source or a mixture: by default, what the policy was last trained for."""
    pages.check_name(out)
    bundle = open_bundle(run)
    sources = _choose(bundle.manifest, target, embodiment, access)
    policy, scores, pictures, done = Policy(bundle, euler_steps).accepting_any_state(), [], [], itertools.count(1)
    with progress_bar("Evaluating", sum(min(samples, each.frame_count("held_out")) for each in sources)) as update:
        for source in sources:
            replay = Replay(policy, source, seed, draws)
            scores.append(Score.of(replay, samples, lambda: update(next(done))))
            pictures.append(plots.episode_plot(replay, int(source.selection.episodes("held_out")[0])))
    for warning in (each for score in scores for each in score.warnings):
        notice(f"Warning: {warning}")
    pages.write(out, __package__, run=run, sections=list(zip(scores, pictures, strict=True)), panels=plots.MAX_PANELS)
    return scores


def _choose(manifest: Manifest, target: str | None, embodiment: str | None, access: Access) -> list[Source]:
    # The default split may have changed since training, and would then hold out episodes that the policy has seen.
    stored = {each.name: upgrade_part(each.source_keys, "source") for each in (*manifest.inherited, *manifest.sources)}
    access = dataclasses.replace(access, stored=stored)
    try:
        sources = open_target(target or (manifest.tuning.robot if manifest.tuning else manifest.mixture), access)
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
    trained = {(each.embodiment, each.episodes, each.frames) for each in (*manifest.inherited, *manifest.sources)}
    for source in chosen:
        name = source.embodiment.name
        if name not in manifest.layout.names:
            raise LbmError(
                f"{source.path}: embodiment: the policy has no '{name}'. {suggest(name, manifest.embodiments)}"
            )
        manifest.check_drives(name, f"{source.path}: embodiment: the policy")
        if not source.embodiment.is_same(manifest.layout.embodiment(name)):
            raise LbmError(f"{source.path}: embodiment: '{name}' has changed since training. Restore it, or fine-tune.")
        if (name, source.episode_count("training"), source.frame_count("training")) not in trained:
            notice(f"Warning: {source.path} is not as in training. The policy may have seen its held-out episodes.")
    return chosen
