"""The report's images, as PNG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from matplotlib.figure import Figure

from lbm_jax.data.audit.labels import column_labels
from lbm_jax.data.audit.sample import Steps, counterpart, spread
from lbm_jax.data.fetching import Pictures
from lbm_jax.data.frames import Source
from lbm_jax.data.pictures import encode_png
from lbm_jax.files import pages
from lbm_jax.robot.codec import CodecSettings, resize
from lbm_jax.robot.embodiment import Field

_SAMPLES = 8
_EPISODES = 3
_ROWS = 16  # In one plot.
_LINES = 8  # In one row. More would repeat colours, and outgrow the legend.
_LABEL_CHARACTERS = 36


class _Row(NamedTuple):
    field: Field
    columns: Int[np.ndarray, " lines"]
    labels: list[str]


def contact_sheet(source: Source, settings: CodecSettings) -> list[dict[str, object]]:
    """Training samples, through the loader's own path."""
    rng, table = np.random.default_rng(0), source.instructions()
    frames = np.sort(source.selection.draw("training", _SAMPLES, rng, None))
    instructions = table.choose(frames, rng)
    return [
        {
            **source.name_frame(frame),
            "episode": source.name_episode(int(source.index.episode_of(frame))),
            "instruction": table.texts[row],
            "pictures": {camera: encode_png(resize(picture, settings)) for camera, picture in pictures.items()},
        }
        for frame, row, pictures in zip(frames, instructions, Pictures(source.real_images(frames)), strict=True)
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
    return pages.png(figure)


def _literal(text: str, length: int) -> str:
    """Cuts out the middle of a long text, since names differ at their ends, and keeps `$` from starting a formula."""
    short = text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
    return short.replace("$", r"\$")
