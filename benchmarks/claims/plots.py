"""An experiment's success rates as a figure, with their intervals and each training seed's."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from protocol import rate

_SUCCESS = "Success, its 95% interval, and each training seed's"


def bars(sides: Mapping[str, dict], summary: dict) -> Figure:
    tasks = list(next(iter(summary["tasks"].values())))
    rows = [*tasks, "mean"] if len(tasks) > 1 else tasks
    figure = Figure(figsize=(8, 1.1 + len(rows) * (0.12 + 0.2 * len(sides))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(sides)
    for number, (name, side) in enumerate(sides.items()):
        found = summary["tasks"][name] | {"mean": summary["success"][name]}
        places = np.arange(len(rows)) + (number - (len(sides) - 1) / 2) * height
        axes.barh(places, [found[row]["value"] for row in rows], height, label=name, alpha=0.6)
        axes.hlines(places, *zip(*(found[row]["interval"] for row in rows), strict=True), color="black", lw=1)
        for outcomes in side["outcomes"]:
            axes.plot([_rate_in(outcomes, row) for row in rows], places, "k.", ms=5, clip_on=False)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel=_SUCCESS)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    if len(sides) > 1:
        figure.legend(loc="outside upper center", ncols=len(sides), frameon=False)
    return figure


def curves(label: str, lines: Mapping[str, Mapping[int, str]], sides: Mapping[str, dict], summary: dict) -> Figure:
    """Each of `lines` names a side for each count, and `label` says what is counted."""
    tasks = list(next(iter(summary["tasks"].values())))
    panels = ["mean", *tasks] if len(tasks) > 1 else tasks
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], strict=True):
        for name, points in lines.items():
            found = [(summary["tasks"][each] | {"mean": summary["success"][each]})[panel] for each in points.values()]
            (line,) = axes.plot(list(points), [each["value"] for each in found], "o-", label=name, clip_on=False)
            intervals = zip(*(each["interval"] for each in found), strict=True)
            axes.vlines(list(points), *intervals, color=line.get_color(), lw=6, alpha=0.3)
            for count, side in points.items():
                rates = [_rate_in(outcomes, panel) for outcomes in sides[side]["outcomes"]]
                axes.plot([count] * len(rates), rates, "k.", ms=4, clip_on=False)
        axes.set(title=panel, xscale="log", ylim=(0, 1))
        counts = sorted({count for points in lines.values() for count in points})
        axes.set_xticks(counts, map(str, counts))
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(label, size="medium")
    figure.supylabel(_SUCCESS, size="small")
    if len(lines) > 1:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def _rate_in(outcomes: Mapping[str, str], task: str) -> float:
    return rate(outcomes if task == "mean" else {task: outcomes[task]})
