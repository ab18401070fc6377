"""What the page shows of a source's episodes, as JSON. Steps count from an episode's start."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from PIL import Image

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.datasets.images import encode_jpeg
from lbm_jax.data.datasets.provenance import SUCCESS_KEY
from lbm_jax.data.sources.columns import VALUE_KEY
from lbm_jax.data.sources.source import Source
from lbm_jax.data.sources.spec import Idle
from lbm_jax.tools.audit.sample import spread
from lbm_jax.web.server import image_url

_LONGEST_SIDE = 640
_QUALITY = 88
_PLOTTED_STEPS = 400
_PLOTTED_VALUES = 64
_RLDS_FLAGS = ("is_first", "is_last", "is_terminal")


class Playback:
    """Turns a source's episodes into the timelines, plots and images that the page shows."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._instructions = source.instructions()

    def first_instruction(self, episode: int) -> str:
        """Returns the episode's first instruction, or "" if it has none."""
        rows = self._instructions.alternatives(self._source.index.frames_of(episode))
        return self._instructions.texts[next(iter(rows[rows > 0]), 0)]

    def has_failed(self, episode: int) -> bool:
        """Tells whether the dataset marks the episode as unsuccessful."""
        index = self._source.index
        feature = index.split.episode_features.get(SUCCESS_KEY)
        return bool(feature and _is_flag(feature) and not index.column(SUCCESS_KEY)[episode, 0])

    def timeline(self, episode: int) -> dict[str, Any]:
        """Returns an episode's flagged ranges of steps, its instructions and its action plot."""
        source = self._source
        frames = self._source.index.frames_of(episode)
        lanes = {
            "moving": source.filters.moving(frames, source.spec.drop_idle or Idle()),
            "filtered out": ~source.selection.has(frames),
        }
        for key, feature in source.index.split.step_features.items():
            if _is_flag(feature):
                lanes[key] = source.index.column(key)[frames, 0] != 0
        return {
            "lanes": [
                {"name": name, "runs": _runs(marked)}
                for name, marked in lanes.items()
                if marked.any() and name not in _RLDS_FLAGS
            ],
            "spoken": self._spoken(frames),
            "plot": self._plot(frames),
        }

    def images(self, frame: int) -> dict[str, str]:
        """Returns a frame's images as JPEG data URLs, by camera."""
        urls = {}
        for camera, pixels in read_samples(self._source.images(np.array([frame])))[0].items():
            image = Image.fromarray(pixels)
            image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            urls[camera] = image_url(encode_jpeg(np.asarray(image), _QUALITY))
        return urls

    def _spoken(self, frames: Int[np.ndarray, " steps"]) -> list[dict[str, Any]]:
        """Returns the source's own instructions, at each step where they change."""
        rows = self._instructions.alternatives(frames)
        texts = self._instructions.texts
        starts = np.flatnonzero(np.diff(rows, axis=0, prepend=-1).any(axis=1)).tolist()
        return [{"start": at, "texts": [texts[row] for row in dict.fromkeys(rows[at]) if row]} for at in starts]

    def _plot(self, frames: Int[np.ndarray, " steps"]) -> dict[str, Any]:
        """Returns each action value scaled from 0 to 1, and any learned value as `progress`.

        A field's values share a scale, so a still one's noise is flat.
        """
        source = self._source
        shown = spread(frames, _PLOTTED_STEPS)
        actions = np.nan_to_num(source.action.read(source.columns, shown).astype(float), posinf=0, neginf=0)
        lines = []
        for name, columns in source.embodiment.action_columns.items():
            values = actions[:, columns] - (actions[:, columns].min(axis=0) + actions[:, columns].max(axis=0)) / 2
            if width := np.ptp(values):
                lines += [{"field": name, "values": each} for each in (values.T / width + 0.5).round(3).tolist()]
        progress = source.columns[VALUE_KEY][shown, 0].astype(float).round(3).tolist() if source.spec.values else []
        return {"steps": (shown - frames[0]).tolist(), "lines": lines[:_PLOTTED_VALUES], "progress": progress}


def _is_flag(feature: Feature) -> bool:
    return (feature.kind, feature.dtype, feature.size, feature.ragged) == ("tensor", "bool", 1, False)


def _runs(marked: Bool[np.ndarray, " steps"]) -> list[list[int]]:
    """Returns the start and end of each run of marked steps."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).tolist()
