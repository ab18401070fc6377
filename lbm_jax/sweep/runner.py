"""Runs a sweep in this job, in local workers or on Slurm."""

from typing import Any

from lbm_jax.errors import LbmError
from lbm_jax.sweep import folder
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.pool import work_in_parallel
from lbm_jax.sweep.report import write_report
from lbm_jax.sweep.schedule import Schedule
from lbm_jax.sweep.worker import work
from lbm_jax.training import hosts


def run(plan: Plan, workers: int, *, retry_failed: bool = False) -> dict[str, Any] | None:
    """The results, on the lead. With no workers it only reports. With several, this process takes no accelerator."""
    if workers > 1:
        _set_up(plan, retry_failed)
        work_in_parallel(plan, workers)
    elif workers:
        if retry_failed and hosts.is_lead():
            _set_up(plan, retry_failed)
        work(plan)
        if not hosts.is_lead():
            return None
    results = write_report(plan)
    if workers and results["best_trial"] is None:
        error = next((f" The first error was: {row['error']}" for row in results["ranking"] if row["error"]), "")
        raise LbmError(
            f"No trial within the bounds was finished.{error} Then pass --retry-failed, or name a new --workdir."
        )
    return results


def submit(plan: Plan, workers: int, *, retry_failed: bool = False) -> list[str]:
    from lbm_jax.sweep import slurm  # Importing submitit closes every handler of `logging`.

    executor = slurm.executor(plan)
    _set_up(plan, retry_failed)
    return slurm.submit(plan, executor, workers)


def _set_up(plan: Plan, retry_failed: bool) -> None:
    folder.set_up(plan)
    for study in Schedule(plan).studies() if retry_failed else ():
        study.retry_failed()
