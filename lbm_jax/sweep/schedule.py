"""Which trial comes next: those of the search, and then the winner and the baseline on each fresh seed."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import optuna

from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.search import Fit, suggested
from lbm_jax.sweep.space import OPTIMUM, Candidate
from lbm_jax.sweep.study import Journal, Study, Taken, Trial

MOST_STARTS = 3  # Of a trial that ends its process each time, before it has saved anything new.

_MOST_RANDOM_TRIALS = 10  # Before the Bayesian sampler has enough to go on.
_UNPRUNED_TRIALS = 3


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Holds a trial that this worker has taken, with what is needed to run it."""

    taken: Taken
    candidate: Candidate
    folder_name: str
    title: str
    confirming: bool
    seeds: tuple[int, ...]
    checks: int


class Schedule:
    """Hands out a sweep's trials to workers, and picks the winner."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._journal = Journal(plan.request.workdir)
        self.search = Study(self._journal, "search", plan.search.objective.sign)
        self.search.optuna.pruner = optuna.pruners.MedianPruner(_UNPRUNED_TRIALS)
        self.lock = self._journal.lock
        self._fit = functools.lru_cache(1)(self._fit_to)

    def fit(self) -> Fit | None:
        """Returns the regression on the finished trials, or None if there are too few.

        It leaves out its own optimum, which is its test, and listed trials that have a config of their own.
        """
        complete = {
            each.number: each.candidate for each in self.search.trials() if each.state == "complete" and each.candidate
        }
        keys = self._plan.space.keys.keys()
        return self._fit(
            tuple(number for number, each in complete.items() if each.label != OPTIMUM and each.keys.keys() <= keys)
        )

    def winner(self) -> Trial | None:
        """Returns the best trial so far within the bounds.

        A good fit's optimum rests on all the trials, and so wins a near tie.
        """
        sign = self._plan.search.objective.sign
        allowed = []
        for trial in self.search.trials():
            if trial.state == "complete" and trial.candidate and self._plan.space.allows(trial.candidate):
                allowed.append((trial, trial.candidate.label))
        fit = self.fit() if self._plan.spec.strategy == "regression" else None
        margin = 2 * fit.error if fit and fit.r_squared > 0 else 0
        return max(allowed, key=lambda each: sign * each[0].score + margin * (each[1] == OPTIMUM), default=[None])[0]

    def confirmation(self) -> tuple[Study, Trial] | None:
        """Returns the confirmation's study and the winner, once the search has ended with one that is not the baseline.

        The study's odd trials are the baseline's.
        """
        if not _all_ended(self.search.trials(), len(self._plan.trials)) or not self._plan.confirmation.seeds:
            return None
        if not (winner := self.winner()) or not winner.number:
            return None
        return Study(self._journal, f"confirm-{winner.number}", self._plan.confirmation.objective.sign), winner

    def has_ended(self) -> bool:
        """Tells whether every trial of the search and of any confirmation has ended."""
        if not _all_ended(self.search.trials(), len(self._plan.trials)):
            return False
        confirmation = self.confirmation()
        return not confirmation or _all_ended(confirmation[0].trials(), 2 * len(self._plan.confirmation.seeds))

    def studies(self) -> list[Study]:
        """Returns the search's study, and the confirmation's if there is one."""
        return [self.search, *(self.confirmation() or ())[:1]]

    @contextlib.contextmanager
    def taking(self) -> Iterator[Assignment | None]:
        """Locks and yields an interrupted trial, or else a new one, or None if none is free to start now."""
        with contextlib.ExitStack() as stack:
            with self.lock:
                confirmation = self.confirmation()
                assignment = self._confirm(stack, *confirmation) if confirmation else self._search(stack)
            yield assignment

    def _search(self, stack: contextlib.ExitStack) -> Assignment | None:
        plan = self._plan
        trials = self.search.trials()
        is_bayesian = plan.spec.strategy == "bayesian"
        count = len(plan.trials)
        waiting = (
            count - 1 if plan.spec.strategy == "regression" and not _all_ended(trials[: count - 1], count - 1) else None
        )
        if not (taken := _take(stack, self.search, plan.trials, waiting)):
            return None
        if not (candidate := taken.trial.candidate):
            if not (candidate := self._suggest(taken) if is_bayesian else self._optimum()):
                taken.note(error="Too few of the other trials finished for a fit.")
                taken.finish("failed")
                return None
            taken.note(candidate=candidate)
        number = taken.trial.number
        redrawn = taken.trial.redrawn
        checks = plan.spec.budget.checks * is_bayesian
        name = self.search.folder_name(number) + f"-retry-{redrawn}" * bool(redrawn)
        title = f"Trial {number} ({number + 1} of {count}, {candidate.label})"
        return Assignment(taken, candidate, name, title, False, plan.search.seeds, checks)

    def _confirm(self, stack: contextlib.ExitStack, study: Study, winner: Trial) -> Assignment | None:
        seeds = self._plan.confirmation.seeds
        taken = _take(stack, study, [winner.candidate, self._plan.space.baseline] * len(seeds))
        if not taken or not taken.trial.candidate:
            return None
        number = taken.trial.number
        title = (
            f"Confirmation {number + 1} of {2 * len(seeds)} ({'baseline' if number % 2 else f'trial {winner.number}'})"
        )
        return Assignment(
            taken, taken.trial.candidate, study.folder_name(number), title, True, (seeds[number // 2],), 0
        )

    def _suggest(self, taken: Taken) -> Candidate:
        # With one seed for all, every worker and every restart would make the same first suggestion.
        seed = int(np.random.default_rng([self._plan.search.seeds[0], taken.trial.number]).integers(2**31))
        random_trials = min(_MOST_RANDOM_TRIALS, max(2, len(self._plan.trials) // 3))
        # Without `group`, the baseline, which has no parameters, would keep the others from being drawn jointly.
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self.search.optuna.sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=random_trials, multivariate=True, group=True
            )
        return suggested(self._plan.space, taken.optuna)

    def _optimum(self) -> Candidate | None:
        return fit.optimum(self._plan.space, self._plan.search.objective.sign) if (fit := self.fit()) else None

    def _fit_to(self, numbers: tuple[int, ...]) -> Fit | None:
        known = [
            (each.candidate, each.score) for each in self.search.trials() if each.number in numbers and each.candidate
        ]
        return Fit.of(self._plan.space, [each[0] for each in known], [each[1] for each in known])


def _all_ended(trials: Sequence[Trial], count: int) -> bool:
    return len(trials) >= count and all(each.state != "running" for each in trials)


def _take(
    stack: contextlib.ExitStack, study: Study, planned: Sequence[Candidate | None], waiting: int | None = None
) -> Taken | None:
    """Locks an interrupted trial, or else adds and locks the next. `waiting` is a trial that cannot start yet."""
    trials = study.trials()
    for trial in trials:
        if (
            trial.state == "running"
            and trial.number != waiting
            and (taken := stack.enter_context(study.taking(trial.number)))
        ):
            return taken
    if len(trials) in (len(planned), waiting):
        return None
    study.add(len(trials), planned[len(trials)])
    return stack.enter_context(study.taking(len(trials)))
