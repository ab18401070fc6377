"""Takes trials until the sweep has ended. In a job of several processes, the lead takes them and tells the others."""

import contextlib
import math
import time
import traceback

import jax

from lbm_jax.data.frames import Source
from lbm_jax.errors import Diverged, JobError, LbmError, Preempted, StorageError, explain
from lbm_jax.policy.parts import Parts
from lbm_jax.progress import notice
from lbm_jax.sweep import folder, objective
from lbm_jax.sweep.legs import Leg, Legs, realised_shares
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.schedule import Assignment, Schedule
from lbm_jax.sweep.study import Run
from lbm_jax.training import hosts
from lbm_jax.training.run_folder import RunFolder

MOST_STARTS = 3  # Of a trial that ends its process each time, before it has saved anything new.

_WAIT, _END = "wait", "end"
_WAIT_SECONDS = 1
_NOT_THE_TRIALS = Preempted, KeyboardInterrupt, OSError, StorageError


class _OutOfStep(JobError):
    """A trial failed in a job of several processes. Only a restart brings them into step again."""


def work(plan: Plan) -> None:
    """Every process of a job calls it."""
    with hosts.lead_first():
        record, sources = folder.set_up(plan)
    legs = Legs(plan, sources, hosts.from_lead(lambda: record.id))
    if hosts.is_lead():
        targets = {each: objective.open_targets(plan, legs.stage(each), sources) for each in (False, True)}
        _Lead(Schedule(plan), legs, targets).work()
        return
    while (order := hosts.from_lead(str)) != _END:
        with contextlib.suppress(Diverged):
            _obey(legs, order)


def _obey(legs: Legs, order: str) -> None:
    if order == _WAIT:
        with hosts.watching_for_sigterm() as got_sigterm:
            time.sleep(_WAIT_SECONDS)
            if got_sigterm():
                raise Preempted("Stopped by SIGTERM. Run the same command again to go on.")
        return
    try:
        legs.train(Leg.model_validate_json(order))
    except Exception as error:
        if jax.process_count() == 1 or isinstance(error, (Diverged, JobError, *_NOT_THE_TRIALS)):
            raise
        raise _OutOfStep(_message(error)) from None


def _message(error: Exception) -> str:
    if explained := explain(error):
        return explained[1]
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


class _Lead:
    def __init__(self, schedule: Schedule, legs: Legs, targets: dict[bool, list[Source]]) -> None:
        self._schedule, self._legs, self._targets, self._parts = schedule, legs, targets, Parts()
        self._since, self._evaluating = time.monotonic(), 0.0

    def work(self) -> None:
        waiting = False
        while not self._schedule.has_ended():
            with self._schedule.taking() as assignment:
                if assignment:
                    self._try(assignment)
            if not assignment:
                if not waiting:
                    notice("Waiting for the other workers' trials.")
                self._order(_WAIT)
                self._lap()
            waiting = not assignment
        hosts.from_lead(lambda: _END)

    def _order(self, order: str) -> None:
        _obey(self._legs, hosts.from_lead(lambda: order))

    def _lap(self) -> dict[str, float]:
        seconds = {"all": time.monotonic() - self._since, "evaluation": self._evaluating}
        self._since, self._evaluating = time.monotonic(), 0.0
        return seconds

    def _try(self, assignment: Assignment) -> None:
        taken = assignment.taken
        try:
            outcome = self._run(assignment)
        except _NOT_THE_TRIALS:
            with contextlib.suppress(OSError):
                taken.note(starts=0)
            raise
        except Exception as error:
            if isinstance(error, JobError) and not isinstance(error, _OutOfStep):
                raise
            taken.note(error=_message(error))
            taken.finish("failed")
            if isinstance(error, _OutOfStep):
                raise
            self._lap()
            outcome = f"failed. {taken.trial.error}"
        notice(f"{assignment.title}: {outcome}")

    def _run(self, assignment: Assignment) -> str:
        taken, stage = assignment.taken, self._legs.stage(assignment.confirming)
        steps, checks = stage.with_keys(assignment.candidate.keys).steps, assignment.checks
        common = {key: getattr(assignment, key) for key in ("folder_name", "candidate", "confirming")}
        pauses = sorted({steps * (number + 1) // (checks + 1) for number in range(checks)} - {0})
        legs = [Leg(seed=assignment.seeds[0], until=step, **common) for step in pauses][len(taken.trial.checks) :]
        legs += [Leg(seed=seed, until=steps, **common) for seed in assignment.seeds][len(taken.trial.runs) :]
        self._count_start(assignment, legs)
        for leg in legs:
            runs = self._legs.runs(leg)
            if taken.is_hopeless():
                taken.finish("pruned")
                _remove_checkpoints(runs)
                self._lap()
                return f"pruned at {taken.trial.checks[-1]:.4g}"
            self._order(leg.model_dump_json())
            score = self._score(leg, runs[-1])
            if leg.until < steps:
                taken.note(checks=(*taken.trial.checks, score))
            else:
                run = Run(seed=leg.seed, score=score, shares=realised_shares(runs[0]), seconds=self._lap())
                taken.note(runs=(*taken.trial.runs, run))
            _remove_checkpoints(runs[leg.until < steps :])
        taken.finish("complete")
        return f"{stage.objective.measure} {taken.trial.score:.4g}"

    def _count_start(self, assignment: Assignment, legs: list[Leg]) -> None:
        trial = assignment.taken.trial
        progress = str([len(legs), *(run.saved_steps()[-1:] for leg in legs[:1] for run in self._legs.runs(leg))])
        starts = trial.starts if progress == trial.progress else 0
        if starts >= MOST_STARTS:
            raise LbmError(f"Its process ended {starts} times before the next checkpoint. Look at the job's output.")
        assignment.taken.note(progress=progress, starts=starts + 1)
        notice(f"{assignment.title}: {'going on' if trial.progress else 'starting'}")

    def _score(self, leg: Leg, run: RunFolder) -> float:
        began, measure = time.monotonic(), self._legs.stage(leg.confirming).objective
        score = objective.score(run.place, measure, self._targets[leg.confirming], leg.seed, self._parts)
        self._evaluating += time.monotonic() - began
        if not math.isfinite(score):
            raise LbmError("The policy's actions are not finite. Lower optimizer.learning_rate.")
        return score


def _remove_checkpoints(runs: list[RunFolder]) -> None:
    """Once a score is stored, only the policy is of use."""
    for run in runs:
        for step in run.saved_steps():
            run.remove_checkpoint(step)
        run.remove_policies()
