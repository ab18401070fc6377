"""Runs every check on every source, and writes one page with the findings, sample images and plots."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from jaxtyping import Int
from matplotlib.figure import Figure

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.datasets.images import encode_png
from lbm_jax.data.opening import open_target
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import Source
from lbm_jax.data.sources.spec import FieldMapping
from lbm_jax.progress import progress_bar
from lbm_jax.robot.codec import CodecSettings, resize
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.geometry import Convention
from lbm_jax.robot.layout import Part
from lbm_jax.tools.audit import conventions, findings
from lbm_jax.tools.audit.faults import Survey, camera_faults, duplicates
from lbm_jax.tools.audit.findings import Finding, SourceFinding, merge_fixes
from lbm_jax.tools.audit.sample import SAMPLE_EPISODES, Steps, counterpart, sampled_steps, spread
from lbm_jax.web import reports

_ROTATIONS: dict[Convention, str] = {
    "rows": "r00 r01 r02 r10 r11 r12",
    "euler_xyz": "roll pitch yaw",
    "euler_zxy": "euler_z euler_x euler_y",
    "rotvec": "rx ry rz",
    "quat_xyzw": "qx qy qz qw",
    "quat_wxyz": "qw qx qy qz",
}
_WRENCH = "fx fy fz tx ty tz"

_SAMPLES = 8
_EPISODES = 3
_ROWS = 16  # In one plot.
_LINES = 8  # In one row. More would repeat colours, and outgrow the legend.
_LABEL_CHARACTERS = 36

_LISTED_INSTRUCTIONS = 10


def column_labels(source: Source, part: Part) -> dict[str, list[str]]:
    """Returns the labels by field: the dataset's own names where an import kept them, or else what the kind implies."""
    labels = {}
    for field, mapping in findings.declared(source, part):
        stored: list[str | None] = []
        for key in mapping.key:
            size = source.columns.features[key].size
            names = source.index.split.column_names.get(key, ())
            stored += names if len(names) == size else [None] * size
        pairs = zip(_mapped(field, mapping, stored), _implied(field), strict=True)
        labels[field.name] = [own or implied for own, implied in pairs]
    return labels


def _mapped(field: Field, mapping: FieldMapping, stored: list[str | None]) -> list[str | None]:
    if mapping.columns is None:
        names = stored[slice(*mapping.slice or (None,))]
    else:
        names = [None if column is None else stored[column] for column in mapping.columns]
    is_converted = mapping.rotation not in (None, field.rotation)
    return [*names[:3], *[None] * (field.size - 3)] if is_converted else names


def _implied(field: Field) -> list[str]:
    if field.rotation:
        return ["x", "y", "z", *_ROTATIONS[field.rotation].split()]
    if (field.kind, field.size) == ("wrench", 6):
        return _WRENCH.split()
    return [f"{field.name}[{column}]" for column in range(field.size)] if field.size > 1 else [field.name]


class _Row(NamedTuple):
    field: Field
    columns: Int[np.ndarray, " lines"]
    labels: list[str]


def contact_sheet(source: Source, settings: CodecSettings) -> list[dict[str, object]]:
    """Returns a few training samples' images and instructions, read as the loader reads them."""
    rng = np.random.default_rng(0)
    table = source.instructions()
    frames = np.sort(source.selection.draw("training", _SAMPLES, rng, None))
    instructions = table.choose(frames, rng)
    return [
        {
            **source.name_frame(frame),
            "episode": source.name_episode(int(source.index.episode_of(frame))),
            "instruction": table.texts[row],
            "images": {camera: encode_png(resize(image, settings)) for camera, image in images.items()},
        }
        for frame, row, images in zip(frames, instructions, read_samples(source.real_images(frames)), strict=True)
    ]


def action_plots(source: Source, steps: Steps) -> list[bytes]:
    """Plots every action column in a few episodes side by side. The state is dotted where it is the same quantity."""
    labels = column_labels(source, "action")
    rows = []
    for field in source.embodiment.action:
        columns = np.arange(field.size)
        groups = np.split(columns, [3]) if field.rotation else np.array_split(columns, math.ceil(field.size / _LINES))
        rows += [_Row(field, group, [labels[field.name][column] for column in group]) for group in groups]
    return [_plot(source, steps, rows[first : first + _ROWS]) for first in range(0, len(rows), _ROWS)]


def _plot(source: Source, steps: Steps, rows: Sequence[_Row]) -> bytes:
    episodes = spread(np.unique(steps.episodes), _EPISODES)
    height = 0.7 + 1.25 * len(rows)
    figure = Figure(figsize=(12, height))
    longest = min(_LABEL_CHARACTERS, max(len(label) for row in rows for label in row.labels))
    margins = {
        "left": 0.06,
        "right": 0.95 - 0.0055 * longest,
        "top": 1 - 0.3 / height,
        "bottom": 0.5 / height,
        "wspace": 0.04,
        "hspace": 0.3,
    }
    grid = figure.subplots(len(rows), len(episodes), sharex="col", sharey="row", squeeze=False, gridspec_kw=margins)
    for column, episode in enumerate(episodes):
        shown = steps.where(steps.episodes == episode)
        seconds = np.arange(len(shown.frames)) / source.rate_hz
        for axes, (field, columns, labels) in zip(grid[:, column], rows, strict=True):
            lines = axes.plot(seconds, shown.of_action(field)[:, columns], linewidth=1.2)
            state = counterpart(source.embodiment, field)
            if state and state.kind == field.kind and (columns[0] == 0 or state.rotation == field.rotation):
                axes.set_prop_cycle(None)
                axes.plot(seconds, shown.of_state(state)[:, columns], ":", linewidth=1.2)
            part = "" if not field.rotation else " xyz" if columns[0] == 0 else f" {field.rotation}"
            axes.set_title(field.name + part, fontsize=9, loc="left", pad=2)
            axes.tick_params(labelsize=8)
            axes.ticklabel_format(useOffset=False)
            if column == len(episodes) - 1:
                names = [_literal(label, _LABEL_CHARACTERS) for label in labels]
                axes.legend(
                    lines, names, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1.1), frameon=False, labelspacing=0.1
                )
        grid[-1, column].set_xlabel(_literal(f"Seconds of {source.name_episode(episode)}", 54), fontsize=8)
    return reports.png(figure)


def _literal(text: str, length: int) -> str:
    """Cuts out the middle of a long text, since names differ at their ends, and keeps `$` from starting a formula."""
    short = text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
    return short.replace("$", r"\$")


def check(target: str, access: Access, out: Path, settings: CodecSettings) -> list[SourceFinding]:
    """Audits every source of `target`, writes the report to `out`, and returns the findings."""
    reports.check_name(out)
    sources = open_target(target, dataclasses.replace(access, every_frame=True))
    sections = []
    with progress_bar("Checking", len(sources)) as update:
        for source in sources:
            sections.append(_section(source, settings))
            update(len(sections))
    reports.write(out, __package__, target=target, sections=sections, settings=settings, sample=SAMPLE_EPISODES)
    return [SourceFinding.of(each["source"], found) for each in sections for found in each["findings"]]


def find_faults(source: Source, survey: Survey, steps: Steps) -> list[Finding]:
    """Runs every check on one source. `steps` is the sample on which its conventions are checked."""
    found = list(survey.findings())
    if len(steps.frames):
        for rule in (
            conventions.absolute_as_delta,
            conventions.far_from_state,
            conventions.inverted_grippers,
            conventions.angle_wraps,
            conventions.future_inputs,
        ):
            found += rule(source, steps)
    return merge_fixes(source, [*found, *camera_faults(source, survey.frozen), *duplicates(source)])


def _section(source: Source, settings: CodecSettings) -> dict[str, Any]:
    survey = Survey(source)
    steps = sampled_steps(source)
    embodiment = source.embodiment
    columns = {f"state.{name}": place for name, place in embodiment.state_columns.items()}
    for name, place in embodiment.action_columns.items():
        columns[f"action.{name}"] = slice(embodiment.state_size + place.start, embodiment.state_size + place.stop)
    labels = {f"{part}.{name}": each for part in get_args(Part) for name, each in column_labels(source, part).items()}
    common = 1 + np.argsort(-survey.text_frames[1:], kind="stable")[: np.count_nonzero(survey.text_frames[1:])]
    return {
        "source": source,
        "findings": find_faults(source, survey, steps),
        "samples": contact_sheet(source, settings),
        "plots": action_plots(source, steps) if len(steps.frames) else [],
        "ranges": {
            name: list(zip(labels[name], survey.lowest[place], survey.highest[place], strict=True))
            for name, place in columns.items()
        },
        "instruction_count": len(common),
        "instructions": {survey.texts[row]: int(survey.text_frames[row]) for row in common[:_LISTED_INSTRUCTIONS]},
    }
