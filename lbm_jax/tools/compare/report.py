"""Compares the evaluations, and writes one page with the results and their violin plots."""

import base64
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from lbm_jax.tools.compare.analysis import analyse, cautions
from lbm_jax.tools.compare.inputs import read_entries
from lbm_jax.tools.compare.summary import KINDS, Rate, Summary, ranked_rates
from lbm_jax.tools.compare.trials import Entry
from lbm_jax.web import reports

_INK = "#1c2128"
_SIMULATED = "#8fb8de"
_CSV = "#f0a868"

MAX_VIDEO_BYTES = 24 * 2**20  # Of all together. The page grows by a third more.


def violin_plot(rates: Sequence[Rate], from_csv: Collection[str]) -> bytes:
    """Plots each policy's posterior as a PNG. The violins are horizontal, to fit long names and many policies."""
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
    return reports.png(figure)


def compare(paths: Sequence[Path], out: Path, *, alpha: float, budget: int | None) -> Summary:
    """Compares the evaluations at `paths`, and writes the report to `out`. A `budget` selects the sequential test."""
    reports.check_name(out)
    entries, warnings = read_entries(paths)
    sections = analyse(entries, alpha, budget)
    warnings += cautions(entries, sections, sequential=bool(budget))
    videos = _embed_videos(entries, warnings)
    summary = Summary(entries, sections, alpha, budget, warnings)
    from_csv = {each.name for each in entries if each.kind == "csv"}
    plots = [(section, violin_plot(ranked_rates(section), from_csv)) for section in sections]
    reports.write(out, __package__, summary=summary, sections=plots, videos=videos, kinds=KINDS)
    return summary


def _embed_videos(entries: Sequence[Entry], warnings: list[str]) -> dict[Path, str]:
    """Returns the videos as data URIs, taken case by case so that the size limit does not favour the first policy."""
    cases = dict.fromkeys(case for entry in entries for case in entry.cases)
    paths = [v.path for case in cases for entry in entries if case in entry.cases for v in entry.cases[case].videos]
    embedded = {}
    bytes_left = MAX_VIDEO_BYTES
    unusable = []
    too_large = []
    for path in paths:
        # A link in someone else's log could put a private file into a page that is then shared.
        if not path.is_file() or path.is_symlink() or path.parent.is_symlink():
            unusable.append(path)
        elif path.stat().st_size > bytes_left:
            too_large.append(path)
        elif (content := path.read_bytes())[4:8] != b"ftyp":
            unusable.append(path)
        else:
            embedded[path] = "data:video/mp4;base64," + base64.b64encode(content).decode()
            bytes_left -= len(content)
    reasons = {"are missing, links or not MP4": unusable, f"exceed {MAX_VIDEO_BYTES // 2**20} MiB in all": too_large}
    warnings += [
        f"The report leaves out videos that {reason}: {len(left)}, such as {left[0]}."
        for reason, left in reasons.items()
        if left
    ]
    return embedded
