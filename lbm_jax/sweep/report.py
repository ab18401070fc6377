"""Writes what a sweep has found into its folder: the page, the JSON and the best mixture."""

from typing import Any

from lbm_jax.errors import LbmError
from lbm_jax.files import atomic, pages
from lbm_jax.sweep import folder, plots, tables
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.results import collect
from lbm_jax.sweep.schedule import Schedule
from lbm_jax.sweep.study import scored


def write_report(plan: Plan) -> dict[str, Any]:
    """Returns the results. There is a best mixture only when the sweep has ended."""
    workdir = plan.request.workdir
    if not folder.check_same(plan):
        raise LbmError(f"--workdir: no sweep has begun in {workdir}. Check the path, or leave out --report.")
    schedule = Schedule(plan)
    with schedule.lock:  # So that no worker's view of an earlier moment is the last to be written.
        results, trials, fit = collect(plan, schedule), schedule.search.trials(), schedule.fit()
        best = next((each.candidate for each in trials if each.number == results["best_trial"]), None)
        if best and results["finished"]:
            folder.write_mixture(
                workdir / folder.BEST_FILE, plan, best, f"From the sweep {plan.path.stem}. {results['verdict']}"
            )
        else:
            (workdir / folder.BEST_FILE).unlink(missing_ok=True)
        atomic.write_json(workdir / folder.RESULTS_FILE, results)
        pages.write(
            workdir / folder.REPORT_FILE,
            __package__,
            plan=plan,
            results=results,
            tables=tables,
            effect_plot=best and plots.effect_plot(plan.space, scored(trials), best, fit, results["measure"]),
            fit_plot=fit and plots.fit_plot(fit),
        )
    return results
