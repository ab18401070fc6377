"""Workers that take trials until the sweep has ended: in this job, in local processes or on Slurm."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import signal
import sys
import time
import traceback
from multiprocessing.process import BaseProcess
from typing import Any

import jax

from lbm_jax.data.sources.source import Source
from lbm_jax.errors import Diverged, JobError, LbmError, Preempted, StorageError, explain
from lbm_jax.parallel import follow_parent, keep_to_cores
from lbm_jax.policy.policy import Parts
from lbm_jax.progress import hide_bars, notice
from lbm_jax.runtime import distributed
from lbm_jax.runtime.devices import check_platform
from lbm_jax.sweep import folder, objective
from lbm_jax.sweep.plan import Plan, Request, make_plan
from lbm_jax.sweep.report import write_report
from lbm_jax.sweep.schedule import MOST_STARTS, Assignment, Schedule
from lbm_jax.sweep.study import Run
from lbm_jax.sweep.trial import Segment, SegmentTrainer, realised_shares
from lbm_jax.training.run_folder import RunFolder

_WAIT = "wait"
_END = "end"
_WAIT_SECONDS = 1
_NOT_THE_TRIALS = Preempted, KeyboardInterrupt, OSError, StorageError


class _OutOfStep(JobError):
    """Reports that a trial failed in a job of several processes. Only a restart brings them into step again."""


def work(plan: Plan) -> None:
    """Runs trials until the sweep has ended. Every process of a job calls it, and process 0 chooses the trials."""
    check_platform()  # Within a trial, it would count as that trial's failure, and then as every other's.
    with distributed.process_0_first():
        record, sources = folder.set_up(plan)
    segments = SegmentTrainer(plan, sources, distributed.broadcast(lambda: record.id))
    if distributed.is_process_0():
        targets = {each: objective.open_targets(plan, segments.stage(each), sources) for each in (False, True)}
        _Coordinator(Schedule(plan), segments, targets).work()
        return
    while (order := distributed.broadcast(str)) != _END:
        with contextlib.suppress(Diverged):
            _obey(segments, order)


def _obey(segments: SegmentTrainer, order: str) -> None:
    if order == _WAIT:
        with distributed.watching_for_sigterm() as got_sigterm:
            time.sleep(_WAIT_SECONDS)
            if got_sigterm():
                raise Preempted("Stopped by SIGTERM. Run the same command again to go on.")
        return
    try:
        segments.train(Segment.model_validate_json(order))
    except Exception as error:
        if jax.process_count() == 1 or isinstance(error, (Diverged, JobError, *_NOT_THE_TRIALS)):
            raise
        raise _OutOfStep(_message(error)) from None


def _message(error: Exception) -> str:
    if explained := explain(error):
        return explained[1]
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


class _Coordinator:
    def __init__(self, schedule: Schedule, segments: SegmentTrainer, targets: dict[bool, list[Source]]) -> None:
        self._schedule = schedule
        self._segments = segments
        self._targets = targets
        self._parts = Parts()
        self._since = time.monotonic()
        self._evaluating = 0.0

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
        distributed.broadcast(lambda: _END)

    def _order(self, order: str) -> None:
        _obey(self._segments, distributed.broadcast(lambda: order))

    def _lap(self) -> dict[str, float]:
        seconds = {"all": time.monotonic() - self._since, "evaluation": self._evaluating}
        self._since = time.monotonic()
        self._evaluating = 0.0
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
        taken = assignment.taken
        stage = self._segments.stage(assignment.confirming)
        steps = stage.with_keys(assignment.candidate.keys).steps
        checks = assignment.checks
        common = {key: getattr(assignment, key) for key in ("folder_name", "candidate", "confirming")}
        pauses = sorted({steps * (number + 1) // (checks + 1) for number in range(checks)} - {0})
        segments = [Segment(seed=assignment.seeds[0], until=step, **common) for step in pauses][
            len(taken.trial.checks) :
        ]
        segments += [Segment(seed=seed, until=steps, **common) for seed in assignment.seeds][len(taken.trial.runs) :]
        self._count_start(assignment, segments)
        for segment in segments:
            runs = self._segments.runs(segment)
            if taken.is_hopeless():
                taken.finish("pruned")
                _remove_checkpoints(runs)
                self._lap()
                return f"pruned at {taken.trial.checks[-1]:.4g}"
            self._order(segment.model_dump_json())
            score = self._score(segment, runs[-1])
            if segment.until < steps:
                taken.note(checks=(*taken.trial.checks, score))
            else:
                run = Run(seed=segment.seed, score=score, shares=realised_shares(runs[0]), seconds=self._lap())
                taken.note(runs=(*taken.trial.runs, run))
            _remove_checkpoints(runs[segment.until < steps :])
        taken.finish("complete")
        return f"{stage.objective.measure} {taken.trial.score:.4g}"

    def _count_start(self, assignment: Assignment, segments: list[Segment]) -> None:
        trial = assignment.taken.trial
        progress = str(
            [
                len(segments),
                *(run.saved_steps()[-1:] for segment in segments[:1] for run in self._segments.runs(segment)),
            ]
        )
        starts = trial.starts if progress == trial.progress else 0
        if starts >= MOST_STARTS:
            raise LbmError(f"Its process ended {starts} times before the next checkpoint. Look at the job's output.")
        assignment.taken.note(progress=progress, starts=starts + 1)
        notice(f"{assignment.title}: {'going on' if trial.progress else 'starting'}")

    def _score(self, segment: Segment, run: RunFolder) -> float:
        began = time.monotonic()
        measure = self._segments.stage(segment.confirming).objective
        targets = self._targets[segment.confirming]
        score = objective.score(run.place, measure, targets, segment.seed, self._parts, self._segments.code(segment))
        self._evaluating += time.monotonic() - began
        if not math.isfinite(score):
            raise LbmError("The policy's actions are not finite. Lower optimizer.learning_rate.")
        return score


def _remove_checkpoints(runs: list[RunFolder]) -> None:
    """Removes the runs' checkpoints. Once a score is stored, only the policy is of use."""
    for run in runs:
        for step in run.saved_steps():
            run.remove_checkpoint(step)
        run.remove_policies()


def work_in_parallel(plan: Plan, count: int) -> None:
    """Runs `count` local worker processes. One that crashes is replaced, for as long as trials keep ending."""
    schedule = Schedule(plan)
    workers = dict[int, BaseProcess]()

    def start(number: int) -> None:
        workers[number] = multiprocessing.get_context("spawn").Process(target=_work, args=(plan.request, number, count))
        workers[number].start()

    def stop(*_: object) -> None:
        raise Preempted("Stopped by SIGTERM. Run the same command again to go on.")

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop) or signal.SIG_DFL)
        stack.callback(_stop, workers)
        for number in range(count):
            start(number)
        crashes = 0
        ended = 0
        while workers:
            multiprocessing.connection.wait([each.sentinel for each in workers.values()])
            for number in [number for number, each in workers.items() if each.exitcode is not None]:
                if not (status := workers.pop(number).exitcode):
                    continue
                if status == 2:
                    raise LbmError(f"Worker {number} has stopped for the reason above.")
                if status in (Preempted.status, -signal.SIGTERM):
                    stop()
                now = sum(each.state != "running" for study in schedule.studies() for each in study.trials())
                crashes = crashes + 1 if now == ended else 1
                ended = now
                if crashes > MOST_STARTS * count:
                    raise JobError(
                        f"Workers crashed {crashes} times, and no trial ended. Try again with fewer --workers."
                    )
                notice(f"Worker {number} ended with status {status}. Starting another.")
                start(number)


def _stop(workers: dict[int, BaseProcess]) -> None:
    """Sends the workers SIGTERM, which lets each save its step, and waits for them."""
    for worker in workers.values():
        worker.terminate()
    for worker in workers.values():
        worker.join()


def _work(request: Request, number: int, count: int) -> None:
    keep_to_cores(number, count)
    follow_parent()
    hide_bars()
    jax.config.update("jax_cuda_visible_devices", str(number))
    try:
        work(make_plan(request))
    except Exception as error:
        if not (explained := explain(error)):
            raise
        print(f"lbm: worker {number}: {explained[1]}", file=sys.stderr)
        sys.exit(explained[0])


def run_sweep(plan: Plan, workers: int, *, retry_failed: bool = False) -> dict[str, Any] | None:
    """Runs a sweep and returns its results, or None except on process 0.

    With no workers it only reports. With several, this process takes no accelerator.
    """
    if workers > 1:
        _set_up(plan, retry_failed)
        work_in_parallel(plan, workers)
    elif workers:
        if retry_failed and distributed.is_process_0():
            _set_up(plan, retry_failed)
        work(plan)
        if not distributed.is_process_0():
            return None
    results = write_report(plan)
    if workers and results["best_trial"] is None:
        error = next((f" The first error was: {row['error']}" for row in results["ranking"] if row["error"]), "")
        raise LbmError(
            f"No trial within the bounds was finished.{error} Then pass --retry-failed, or name a new --workdir."
        )
    return results


def submit(plan: Plan, workers: int, *, retry_failed: bool = False) -> list[str]:
    """Sets up the sweep, submits a Slurm job for each worker, and returns the jobs' ids."""
    from lbm_jax.sweep import slurm  # Importing submitit closes every handler of `logging`.

    executor = slurm.executor(plan)
    _set_up(plan, retry_failed)
    return slurm.submit(plan, executor, workers)


def _set_up(plan: Plan, retry_failed: bool) -> None:
    folder.set_up(plan)
    for study in Schedule(plan).studies() if retry_failed else ():
        study.retry_failed()
