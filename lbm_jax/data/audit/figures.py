"""The report's pictures, as PNG."""

import numpy as np
from matplotlib.figure import Figure

from lbm_jax.data.audit.sample import Steps, counterpart, spread
from lbm_jax.data.fetching import Pictures
from lbm_jax.data.frames import Source
from lbm_jax.data.pictures import encode_png
from lbm_jax.files import pages
from lbm_jax.robot.codec import CodecSettings, resize

_SAMPLES, _EPISODES, _ROWS, _LEGEND = 8, 3, 16, 8


def contact_sheet(source: Source, settings: CodecSettings) -> list[dict[str, object]]:
    """Training samples, through the loader's own path."""
    rng, table = np.random.default_rng(0), source.instructions()
    frames = np.sort(source.selection.draw("training", _SAMPLES, rng, None))
    instructions = table.choose(frames, rng)
    return [
        {
            **source.name_frame(frame),
            "instruction": table.texts[row],
            "pictures": {camera: encode_png(resize(picture, settings)) for camera, picture in pictures.items()},
        }
        for frame, row, pictures in zip(frames, instructions, Pictures(source.pictures(frames)), strict=True)
    ]


def action_plot(source: Source, steps: Steps) -> bytes:
    """A few episodes side by side. The state is dotted where it is the same quantity."""
    embodiment, episodes = source.embodiment, spread(np.unique(steps.episodes), _EPISODES)
    rows = [
        (field, label, columns)
        for field in embodiment.action
        for label, columns in (
            ((" xyz", slice(3)), (f" {field.rotation}", slice(3, None))) if field.rotation else (("", slice(None)),)
        )
    ][:_ROWS]
    height = 0.7 + 1.25 * len(rows)
    figure = Figure(figsize=(12, height))
    margins = {
        "left": 0.06,
        "right": 0.93,
        "top": 1 - 0.3 / height,
        "bottom": 0.5 / height,
        "wspace": 0.04,
        "hspace": 0.3,
    }
    grid = figure.subplots(len(rows), len(episodes), sharex="col", sharey="row", squeeze=False, gridspec_kw=margins)
    for column, episode in enumerate(episodes):
        shown = steps.where(steps.episodes == episode)
        seconds = np.arange(len(shown.frames)) / source.rate_hz
        for axes, (field, label, columns) in zip(grid[:, column], rows, strict=True):
            lines = axes.plot(seconds, shown.of_action(field)[:, columns], linewidth=1.2)
            state = counterpart(embodiment, field)
            if state and state.kind == field.kind and (label == " xyz" or state.rotation == field.rotation):
                axes.set_prop_cycle(None)
                axes.plot(seconds, shown.of_state(state)[:, columns], ":", linewidth=1.2)
            axes.set_title(field.name + label, fontsize=9, loc="left", pad=2)
            axes.tick_params(labelsize=8)
            axes.ticklabel_format(useOffset=False)
            if column == len(episodes) - 1 and 1 < len(lines) <= _LEGEND:
                names = map(str, range(field.size)[columns])
                axes.legend(
                    lines, names, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1.1), frameon=False, labelspacing=0.1
                )
        grid[-1, column].set_xlabel(f"Seconds of episode {source.index.episode_numbers(episode)}", fontsize=9)
    return pages.png(figure)
