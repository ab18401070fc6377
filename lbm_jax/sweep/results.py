"""What a sweep has found so far, with the paired test of its winner against the baseline on fresh seeds."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import stats

from lbm_jax.sweep.folder import BEST_FILE, REPORT_FILE
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.schedule import Schedule
from lbm_jax.sweep.search import Fit
from lbm_jax.sweep.space import Candidate
from lbm_jax.sweep.study import Trial, scored

LEVEL = 0.05

_STATE_ORDER = "complete", "pruned", "running", "failed"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Holds the paired test of the winner against the baseline."""

    difference: float  # The mean of the winner's score less the baseline's.
    interval: tuple[float, float]
    p_value: float  # Two-sided.

    @classmethod
    def of(cls, winner: Sequence[float], baseline: Sequence[float], episodes: int | None = None) -> Self:
        """Runs a paired t-test. `episodes` is the number behind each score, if the scores are success rates.

        A few rates may agree by chance, as at 0 and 1, so the variance is never taken to be below the binomial one.
        """
        differences = np.subtract(winner, baseline)
        count = len(winner)
        mean = float(differences.mean())
        variance = float(differences.var(ddof=1)) / count
        if episodes:
            rates = (np.sum([winner, baseline], axis=1) * episodes + 1) / (count * episodes + 2)  # Agresti and Caffo's.
            variance = max(variance, float((rates * (1 - rates)).sum()) / (count * episodes + 2))
        error = max(math.sqrt(variance), 1e-12)
        student = stats.t(count - 1)
        margin = float(student.isf(LEVEL / 2)) * error
        return cls(mean, (mean - margin, mean + margin), 2 * float(student.sf(abs(mean) / error)))


def seed_noise(groups: Sequence[Sequence[float]]) -> float | None:
    """Returns the standard deviation between seeds, pooled over groups that each share a mixture."""
    freedom = sum(len(each) - 1 for each in groups if each)
    return math.sqrt(sum(float(np.var(each)) * len(each) for each in groups if each) / freedom) if freedom else None


def collect(plan: Plan, schedule: Schedule) -> dict[str, Any]:
    """Returns the sweep's results so far, as `results.json` holds them."""
    trials = schedule.search.trials()
    winner = schedule.winner()
    fit = schedule.fit()
    confirmation = _confirmation(plan, schedule)
    has_ended = schedule.has_ended()
    tested = confirmation and confirmation["p_value"] is not None
    gain = plan.confirmation.objective.sign * confirmation["difference"] if confirmation and tested else 0
    differs = bool(confirmation and tested and confirmation["p_value"] < LEVEL)
    keeps_baseline = differs and gain < 0 and plan.space.allows(plan.space.baseline)
    best = trials[0] if keeps_baseline else winner
    candidate = best.candidate if best else None
    failed = sum(each.state == "failed" for each in trials)
    sign = plan.search.objective.sign
    folder = plan.request.workdir
    ranked = sorted(
        trials, key=lambda each: (_STATE_ORDER.index(each.state), -sign * each.score if each.state == "complete" else 0)
    )
    return {
        "format_version": 1,
        "finished": has_ended,
        "trials": sum(each.state != "running" for each in trials),
        "failed": sum(each.state == "failed" for study in schedule.studies() for each in study.trials()),
        "best_trial": best.number if best else None,
        "best_weights": plan.space.weights(candidate) if candidate else {},
        "best_config": candidate.keys if candidate else {},
        "baseline_weights": plan.space.weights(plan.space.baseline),
        "significant": differs and gain > 0,
        "verdict": _verdict(plan, winner, confirmation, has_ended, keeps_baseline)
        + f" {failed} of the search's {len(trials)} trials failed." * bool(failed),
        "measure": plan.search.objective.measure,
        "seed_noise": seed_noise([[run.score for run in each.runs] for each in trials]),
        "ranking": [_row(plan, each) for each in ranked],
        "fit": fit
        and {
            "trials": len(fit.scores),
            "error": fit.error,
            "r_squared": fit.r_squared,
            "rank_correlation": fit.rank_correlation,
        },
        "effects": {name: _effect(plan, name, trials, fit) for name in plan.space.groups},
        "confirmation": confirmation,
        "report": str(folder / REPORT_FILE),
        "best_mixture": str(folder / BEST_FILE) if candidate and has_ended else None,
        "command": _command(plan, candidate) if candidate and has_ended else None,
    }


def _row(plan: Plan, trial: Trial) -> dict[str, Any]:
    candidate = trial.candidate
    scores = [run.score for run in trial.runs]
    return {
        "trial": trial.number,
        "label": candidate.label if candidate else "",
        "state": trial.state,
        "score": trial.score if trial.state == "complete" else None,
        "scores": scores,
        "seed_noise": seed_noise([scores]),
        "checks": list(trial.checks),
        "shares": candidate.shares if candidate else {},
        "weights": plan.space.weights(candidate) if candidate else {},
        "realised": {
            name: float(np.mean([run.shares[name] for run in trial.runs])) for name in plan.space.sources if scores
        },
        "config": candidate.keys if candidate else {},
        "seconds": [run.seconds for run in trial.runs],
        "error": trial.error,
    }


def _confirmation(plan: Plan, schedule: Schedule) -> dict[str, Any] | None:
    """Returns the confirmation's scores and test, or None if there is no confirmation.

    There is no test until every seed has both scores, since leaving out a seed that failed would favour one side.
    """
    if not (found := schedule.confirmation()):
        return None
    stage = plan.confirmation
    trials = {each.number: each for each in found[0].trials()}
    scores = [
        trials[n].score if n in trials and trials[n].state == "complete" else None for n in range(2 * len(stage.seeds))
    ]
    winner, baseline = ([each for each in scores[side::2] if each is not None] for side in (0, 1))
    objective = stage.objective
    test = dict.fromkeys(("difference", "interval", "p_value"))
    if None not in scores:
        episodes = objective.episodes * max(1, len(objective.sources)) if objective.measure == "success" else None
        test = dataclasses.asdict(Comparison.of(winner, baseline, episodes))
    return test | {
        "trial": found[1].number,
        "measure": objective.measure,
        "seeds": list(stage.seeds),
        "winner": scores[0::2],
        "baseline": scores[1::2],
        "seed_noise": seed_noise([winner, baseline]),
        "errors": [each.error for each in trials.values() if each.error],
    }


def _verdict(
    plan: Plan, winner: Trial | None, test: dict[str, Any] | None, has_ended: bool, keeps_baseline: bool
) -> str:
    if not has_ended:
        return "The sweep has not ended, so there is no significant winner yet."
    if not winner:
        return "There is no winner: no trial within the bounds was finished."
    if not winner.number:
        return "There is no significant winner: no trial beat the baseline."
    if not test or test["p_value"] is None:
        cause = "a run on a fresh seed failed" if test else "it was not trained again on fresh seeds"
        return f"There is no significant winner: trial {winner.number} leads the search, but {cause}."
    figures = (
        f"{test['measure']} {np.mean(test['winner']):.4g} against {np.mean(test['baseline']):.4g} on "
        f"{len(test['seeds'])} fresh seeds, p = {test['p_value']:.2g}"
    )
    if test["p_value"] >= LEVEL:
        return (
            f"There is no significant winner: trial {winner.number} and the baseline may be equally good ({figures})."
        )
    if plan.confirmation.objective.sign * test["difference"] > 0:
        return f"Trial {winner.number} is significantly better than the baseline ({figures})."
    kept = " The baseline is kept." * keeps_baseline
    return f"There is no significant winner: trial {winner.number} proved worse than the baseline ({figures}).{kept}"


def _effect(plan: Plan, group: str, trials: list[Trial], fit: Fit | None) -> dict[str, Any]:
    """Returns how the score changes if the group goes from the baseline's share to its least, and to its most."""
    space = plan.space
    effect = dict[str, Any]()
    complete = scored(trials)

    def measured(shares: np.ndarray) -> float | None:
        same = (
            score for each, score in complete if not each.keys and np.allclose(space.shares(each), shares, atol=1e-5)
        )
        return next(same, None)

    for end, share in zip(("least", "most"), space.reach(group), strict=True):
        shares = space.moved(group, share)
        there = measured(shares)
        start = measured(space.base_shares)
        effect[end] = {"share": share, "change": None, "method": None}
        if there is not None and start is not None:
            effect[end] |= {"change": there - start, "method": "measured"}
        elif fit:
            change = np.diff(fit.predict([space.baseline, space.candidate("", shares)]))
            effect[end] |= {"change": float(change[0]), "method": "fitted"}
    return effect


def _command(plan: Plan, best: Candidate) -> str:
    stage = plan.confirmation
    # The changes to a confirmation's own base would only shorten a full-size run.
    kept = {key: value for key, value in stage.kept.items() if key not in stage.changes}
    changes = {} if plan.spec.confirmation.base else kept | stage.changes
    changes = changes | best.keys | {"mixture": plan.request.workdir / BEST_FILE}
    flags = (f"--config.{key}={value}" for key, value in changes.items())
    return shlex.join(["lbm", "train", stage.base, "--workdir", "runs/best", *flags, *plan.access.flags()])
