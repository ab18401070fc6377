"""The report's violins, as PNG."""

import textwrap
from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from lbm_jax.evaluation.compare.summary import Rate
from lbm_jax.files import pages

_INK, _SIMULATED, _CSV = "#1c2128", "#8fb8de", "#f0a868"


def violin_plot(rates: Sequence[Rate], from_csv: Collection[str]) -> bytes:
    """They lie on their sides, which leaves room for long names and many policies."""
    figure = Figure(figsize=(10, 0.7 + 0.7 * len(rates)), layout="constrained")
    axes = figure.subplots()
    for row, rate in enumerate(rates):
        low, high = stats.beta.interval(0.9999, *rate.posterior)
        grid = np.linspace(low, high, 200)
        density = stats.beta.pdf(grid, *rate.posterior)
        width = 0.42 * density / density.max()
        axes.fill_between(grid, row - width, row + width, color=_CSV if rate.policy in from_csv else _SIMULATED, lw=0)
        axes.plot(rate.credible_interval, [row, row], color=_INK)
        axes.plot(rate.successes / rate.episodes, row, "o", color=_INK, clip_on=False)
        axes.text(1.025, row, rate.letters, va="center", weight="bold", size=13)
    labels = [
        f"{textwrap.fill(rate.policy, 36, max_lines=2, placeholder='...')}\n"
        f"{rate.successes}/{rate.episodes}, {'CSV' if rate.policy in from_csv else 'simulated'}"
        for rate in rates
    ]
    axes.set_yticks(range(len(rates)), labels, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(rates) - 0.5, -0.5), xlabel="Success rate", axisbelow=True)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    return pages.png(figure)
