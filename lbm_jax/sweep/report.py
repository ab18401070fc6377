"""A sweep's results as tables, plots and a page, and the files that it leaves in its folder."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lbm_jax.errors import LbmError
from lbm_jax.io import atomic
from lbm_jax.sweep import folder
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.results import collect
from lbm_jax.sweep.schedule import Schedule
from lbm_jax.sweep.search import Fit
from lbm_jax.sweep.space import Candidate, Space
from lbm_jax.sweep.study import scored
from lbm_jax.web import reports

_COLUMNS = 3
_PANELS = 36
_INK = "#1c2128"
_ACCENT = "#d9600b"
_QUIET = "#8c959f"


class Table(NamedTuple):
    """Holds a table's cells. The first `text_columns` are text, and the rest numbers."""

    headings: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def ranking(results: Mapping[str, Any]) -> Table:
    """Returns the table of the search's trials, the best first."""
    rows = results["ranking"]
    groups = list(results["effects"])
    keys = list(dict.fromkeys(key for row in rows for key in row["config"]))
    noisy = results["seed_noise"] is not None
    cells = [
        [
            *(str(row["trial"]), row["label"]),
            _number(row["score"]) if row["state"] == "complete" else row["state"],
            *[_number(row["seed_noise"], 2)] * noisy,
            *(_share(row["shares"].get(name)) for name in groups),
            *(str(row["config"].get(key, "-")) for key in keys),
        ]
        for row in rows
    ]
    return Table(["Trial", "Label", results["measure"], *["Seeds' SD"] * noisy, *groups, *keys], cells, 2)


def noise(results: Mapping[str, Any]) -> str:
    """Returns a sentence on the standard deviation between seeds."""
    sentences = []
    if results["seed_noise"] is not None:
        sentences.append(f"{results['measure']} {results['seed_noise']:.2g} in the search")
    if (test := results["confirmation"]) and test["seed_noise"] is not None:
        sentences.append(f"{test['measure']} {test['seed_noise']:.2g} in the confirmation")
    if not sentences:
        return "The noise between seeds was not measured. Raise budget.seeds to see it."
    return f"Standard deviation between seeds: {', and '.join(sentences)}."


def confirmation(test: Mapping[str, Any]) -> Table:
    """Returns the table of the winner's and the baseline's scores on each fresh seed."""
    rows = [
        [str(seed), _number(a), _number(b)]
        for seed, a, b in zip(test["seeds"], test["winner"], test["baseline"], strict=True)
    ]
    return Table(["Fresh seed", f"Trial {test['trial']}", "Baseline"], rows)


def effects(results: Mapping[str, Any]) -> Table:
    """Returns the table of how the score changes at each group's least and greatest share."""

    def cells(end: Mapping[str, Any]) -> list[str]:
        return [_share(end["share"]), "-" if end["change"] is None else f"{end['change']:+.3g} ({end['method']})"]

    rows = [[name, *cells(each["least"]), *cells(each["most"])] for name, each in results["effects"].items()]
    return Table(["Source or group", "Least share", "Change there", "Greatest share", "Change there"], rows)


def shares(results: Mapping[str, Any]) -> Table:
    """Returns the table of each source's planned and realised share, in the baseline and the best trial."""
    rows = {row["trial"]: row for row in results["ranking"]}
    baseline, best = (rows.get(number, {}).get("realised", {}) for number in (0, results["best_trial"]))
    cells = [
        [
            name,
            *(
                _share(each.get(name), 2)
                for each in (results["baseline_weights"], baseline, results["best_weights"], best)
            ),
        ]
        for name in results["baseline_weights"]
    ]
    return Table(["Source", "Baseline", "Realised", "Best", "Realised"], cells)


def _number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:#.{digits}g}"


def _share(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:.{decimals}%}"


def effect_plot(
    space: Space, scored: Sequence[tuple[Candidate, float]], best: Candidate, fit: Fit | None, measure: str
) -> bytes:
    """Plots every trial's score against each group and key, as a PNG.

    The fit's curve moves one group away from the baseline.
    """
    groups = list(space.groups) if len(space.groups) > 1 else []
    names = [*((name, True) for name in groups), *((key, False) for key in space.keys)][:_PANELS] or [
        (next(iter(space.groups)), True)
    ]
    rows = -(-len(names) // _COLUMNS)
    figure = Figure(figsize=(12, 0.3 + 2.8 * rows), layout="constrained")
    grid = figure.subplots(rows, _COLUMNS, squeeze=False, sharey=True).ravel()
    for axes, (name, is_group) in zip(grid, names, strict=False):
        span = None if is_group else space.keys[name]
        for candidate, score in scored:
            place = candidate.keys.get(name, space.base_values[name]) if span else candidate.shares[name]
            style = (
                ("*", _ACCENT, 13)
                if candidate == best
                else ("s", _INK, 6)
                if candidate.label == "baseline"
                else ("o", _QUIET, 5)
            )
            axes.plot(
                [_plain(str(place)) if span and span.values else place],
                [score],
                style[0],
                color=style[1],
                markersize=style[2],
                zorder=style[2],
            )
        if span and span.log:
            axes.set_xscale("log")
        if is_group:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        if is_group and fit:
            curve = [space.candidate("", space.moved(name, share)) for share in np.linspace(*space.reach(name), 60)]
            axes.plot([each.shares[name] for each in curve], fit.predict(curve), color=_ACCENT, linewidth=1.2)
        axes.set_title(_plain(name), fontsize=10, loc="left")
    for axes in grid[len(names) :]:
        axes.remove()
    figure.supylabel(measure, fontsize=10)
    return reports.png(figure)


def fit_plot(fit: Fit) -> bytes:
    """Plots the measured scores against the fit's held-out predictions, as a PNG."""
    figure = Figure(figsize=(4.2, 4), layout="constrained")
    axes = figure.subplots()
    axes.axline((fit.scores.mean(),) * 2, slope=1, color=_QUIET, linewidth=0.8)
    axes.plot(fit.held_out, fit.scores, "o", color=_INK, markersize=5)
    axes.set(xlabel="Predicted without that trial", ylabel="Measured")
    return reports.png(figure)


def _plain(text: str) -> str:
    """Escapes dollar signs, between which matplotlib would read a formula."""
    return text.replace("$", r"\$")


def write_report(plan: Plan) -> dict[str, Any]:
    """Writes the results and the report, and returns the results.

    The best mixture is written only once the sweep has ended.
    """
    workdir = plan.request.workdir
    if not folder.check_same(plan):
        raise LbmError(f"--workdir: no sweep has begun in {workdir}. Check the path, or leave out --report.")
    schedule = Schedule(plan)
    with schedule.lock:  # So that no worker's view of an earlier moment is the last to be written.
        results = collect(plan, schedule)
        trials = schedule.search.trials()
        fit = schedule.fit()
        best = next((each.candidate for each in trials if each.number == results["best_trial"]), None)
        if best and results["finished"]:
            folder.write_mixture(
                workdir / folder.BEST_FILE, plan, best, f"From the sweep {plan.path.stem}. {results['verdict']}"
            )
        else:
            (workdir / folder.BEST_FILE).unlink(missing_ok=True)
        atomic.write_json(workdir / folder.RESULTS_FILE, results)
        reports.write(
            workdir / folder.REPORT_FILE,
            __package__,
            plan=plan,
            results=results,
            tables={each.__name__: each for each in (shares, confirmation, ranking, noise, effects)},
            effect_plot=best and effect_plot(plan.space, scored(trials), best, fit, results["measure"]),
            fit_plot=fit and fit_plot(fit),
        )
    return results
