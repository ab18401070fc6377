"""Compares the evaluations, and writes one page that needs no other file."""

import base64
from collections.abc import Sequence
from pathlib import Path

from lbm_jax.evaluation.compare.analysis import analyse
from lbm_jax.evaluation.compare.cautions import cautions
from lbm_jax.evaluation.compare.inputs import read_entries
from lbm_jax.evaluation.compare.plots import violin_plot
from lbm_jax.evaluation.compare.summary import KINDS, Summary, ranked_rates
from lbm_jax.evaluation.compare.trials import Entry
from lbm_jax.files import pages

MAX_VIDEO_BYTES = 24 * 2**20  # Of all together. The page grows by a third more.


def compare(paths: Sequence[Path], out: Path, *, alpha: float, budget: int | None) -> Summary:
    pages.check_name(out)
    entries, warnings = read_entries(paths)
    sections = analyse(entries, alpha, budget)
    warnings += cautions(entries, sections, sequential=bool(budget))
    videos = _embed_videos(entries, warnings)
    summary = Summary(entries, sections, alpha, budget, warnings)
    from_csv = {each.name for each in entries if each.kind == "csv"}
    plots = [(section, violin_plot(ranked_rates(section), from_csv)) for section in sections]
    pages.write(out, __package__, summary=summary, sections=plots, videos=videos, kinds=KINDS)
    return summary


def _embed_videos(entries: Sequence[Entry], warnings: list[str]) -> dict[Path, str]:
    """As data URIs. They are taken case by case, so that the limit does not favour the first policy."""
    cases = dict.fromkeys(case for entry in entries for case in entry.cases)
    paths = [v.path for case in cases for entry in entries if case in entry.cases for v in entry.cases[case].videos]
    embedded, room, unusable, too_large = {}, MAX_VIDEO_BYTES, [], []
    for path in paths:
        # A link in someone else's log could put a private file into a page that is then shared.
        if not path.is_file() or path.is_symlink() or path.parent.is_symlink():
            unusable.append(path)
        elif path.stat().st_size > room:
            too_large.append(path)
        elif (content := path.read_bytes())[4:8] != b"ftyp":
            unusable.append(path)
        else:
            embedded[path] = "data:video/mp4;base64," + base64.b64encode(content).decode()
            room -= len(content)
    reasons = {"are missing, links or not MP4": unusable, f"exceed {MAX_VIDEO_BYTES // 2**20} MiB in all": too_large}
    warnings += [
        f"The report leaves out videos that {reason}: {len(left)}, such as {left[0]}."
        for reason, left in reasons.items()
        if left
    ]
    return embedded
