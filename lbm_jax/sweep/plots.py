"""The report's pictures, as PNG."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lbm_jax.files import pages
from lbm_jax.sweep.regression import Fit
from lbm_jax.sweep.space import Candidate, Space

_COLUMNS, _PANELS = 3, 36
_INK, _ACCENT, _QUIET = "#1c2128", "#d9600b", "#8c959f"


def effect_plot(
    space: Space, scored: Sequence[tuple[Candidate, float]], best: Candidate, fit: Fit | None, measure: str
) -> bytes:
    """A panel for each group and key, with every trial. The fit's curve moves one group away from the baseline."""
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
    return pages.png(figure)


def fit_plot(fit: Fit) -> bytes:
    figure = Figure(figsize=(4.2, 4), layout="constrained")
    axes = figure.subplots()
    axes.axline((fit.scores.mean(),) * 2, slope=1, color=_QUIET, linewidth=0.8)
    axes.plot(fit.held_out, fit.scores, "o", color=_INK, markersize=5)
    axes.set(xlabel="Predicted without that trial", ylabel="Measured")
    return pages.png(figure)


def _plain(text: str) -> str:
    """matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
