"""Predicted chunks over a recorded episode, as PNG."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from lbm_jax.evaluation.offline.replay import Replay
from lbm_jax.files import pages

MAX_PANELS = 48

_COLUMNS, _CHUNKS, _SECONDS = 4, 16, 60
_STILL = 1e-6  # Of the widest range.


def episode_plot(replay: Replay, episode: int) -> bytes:
    """A panel for each action value that moves, in the recording or the predictions."""
    source, robot = replay.source, replay.source.embodiment
    rate, start, frames = source.rate_hz, source.index.episode_starts[episode], source.index.frames_of(episode)
    frames = frames[source.selection.has(frames)][: max(1, round(_SECONDS * rate))]
    recorded, seconds = source.chunks(frames, 1).actions[:, 0], (frames - start) / rate
    asked = frames[:: -(-len(frames) // _CHUNKS)]
    chunks = np.array([replay.sample(frame, replay.observe(frame))[0] for frame in asked.tolist()])
    times = (asked[:, None] - start) / rate + np.arange(chunks.shape[1]) / robot.rate_hz

    labels = [f"{field.name}[{number}]" for field in robot.action for number in range(field.size)]
    spread = np.ptp(np.concatenate([recorded, *chunks]), axis=0)
    moving = np.count_nonzero(spread > _STILL * spread.max())
    shown = np.sort(np.argsort(-spread, kind="stable")[: np.clip(moving, 1, MAX_PANELS)])
    rows = -(-len(shown) // _COLUMNS)
    figure = Figure(figsize=(12, 0.6 + 1.5 * rows), layout="constrained")
    grid = figure.subplots(rows, _COLUMNS, squeeze=False).ravel()
    for axes, column in zip(grid, shown, strict=False):
        axes.plot(seconds, recorded[:, column], color="#1c2128", linewidth=1.2)
        axes.add_collection(LineCollection(list(np.stack([times, chunks[..., column]], -1)), color="#d9600b", lw=0.9))
        axes.plot(times[:, 0], chunks[:, 0, column], ".", color="#d9600b", markersize=4)
        axes.set_title(labels[column], fontsize=9, loc="left", pad=2)
        axes.tick_params(labelsize=8)
        axes.ticklabel_format(useOffset=False)
    for axes in grid[len(shown) :]:
        axes.remove()
    figure.supxlabel(f"Seconds of episode {source.index.episode_numbers(np.array(episode))}", fontsize=9)
    return pages.png(figure)
