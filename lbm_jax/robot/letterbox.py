"""Black bars around an image, as openpi's `resize_with_pad` adds them: the model sees them only if training did."""

from collections.abc import Sequence

import numpy as np
import pydantic
from jaxtyping import Shaped, UInt8

from lbm_jax.io.schema import Schema

_CAMERA_SHAPES = 3 / 4, 9 / 16  # The short side over the long one, for most cameras.
# The share of a side that lies between two bars.
_LEAST_CONTENT = 0.4
_MOST_CONTENT = 0.97
_EDGE_ROWS = 8  # A scene that fades to black is brighter this far in than at its edge.
_CODEC_NOISE = 8  # JPEG and video leave levels up to about this in a bar.
_RINGING = 0.2  # Beside a bar's edge, they leave up to this share of the scene's brightness.
_ASPECT_TOLERANCE = 0.02
_BLACK = 2  # Video codecs may round black to a level or two above zero.


class Bars(Schema):
    """Describes the black bars of a camera's training images, in pixels. Only one of `top` and `left` is above 0."""

    height: pydantic.PositiveInt
    width: pydantic.PositiveInt
    top: pydantic.NonNegativeInt = 0
    left: pydantic.NonNegativeInt = 0


def as_in_training(image: UInt8[np.ndarray, "height width 3"], bars: Bars | None) -> UInt8[np.ndarray, "rows cols 3"]:
    """Removes an image's bars if training had none, and adds those that training had."""
    return _with_bars(image, bars) if bars else _without_bars(image)


def find_bars(images: Sequence[UInt8[np.ndarray, "height width 3"]]) -> Bars | None:
    """Finds the bars that some stored images of one camera all have."""
    if len({image.shape for image in images}) != 1:
        return None
    brightest = np.max(images, axis=(0, 3))
    height, width = brightest.shape
    for key, levels in (("top", brightest), ("left", brightest.T)):
        means = levels.mean(axis=1)
        is_lit = means > _RINGING * means[len(means) // 2]
        if means[[0, -1]].max() <= _CODEC_NOISE and (content := _content_rows(levels * is_lit[:, None])):
            return Bars(height=height, width=width, **{key: content.start})
    return None


def _without_bars(image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, "rows cols 3"]:
    """Crops a client's padding off. Clients pad to a square with exact zeros, so any other image is left alone."""
    if image.shape[0] != image.shape[1] or image[0, 0].any():
        return image
    levels = image.max(axis=2)
    if rows := _content_rows(levels):
        return image[rows]
    if columns := _content_rows(levels.T):
        return image[:, columns]
    return image


def _with_bars(image: UInt8[np.ndarray, "height width 3"], bars: Bars) -> UInt8[np.ndarray, "rows cols 3"]:
    """Pads only an image that has the shape of what lay between the bars."""
    height, width, _ = image.shape
    inner_height = bars.height - 2 * bars.top
    inner_width = bars.width - 2 * bars.left
    if abs(height * inner_width / (width * inner_height) - 1) > _ASPECT_TOLERANCE:
        return image
    top = round(bars.top * height / inner_height)
    left = round(bars.left * width / inner_width)
    return np.pad(image, ((top, top), (left, left), (0, 0)))


def _content_rows(levels: Shaped[np.ndarray, "height width"]) -> slice | None:
    """Finds the rows between two bars: equal runs of black rows that end at a sharp edge from side to side.

    One such edge is enough where the rows have a usual camera's shape, since the scene may be black at the other.
    """
    height, width = levels.shape
    lit = np.flatnonzero(levels.any(axis=1))
    if not len(lit):
        return None
    candidates = [(int(lit[-1] + 1 - lit[0]), 2), *((int(width * shape), 1) for shape in _CAMERA_SHAPES)]
    for count, edges_needed in candidates:
        start = (height - count) // 2  # An odd row goes to the second bar.
        rows = slice(start, start + count)
        if _LEAST_CONTENT <= count / height <= _MOST_CONTENT and rows.start <= lit[0] and lit[-1] < rows.stop:
            content = levels[rows]
            if _starts_sharply(content) + _starts_sharply(content[::-1]) >= edges_needed:
                return rows
    return None


def _starts_sharply(levels: Shaped[np.ndarray, "height width"]) -> bool:
    is_lit_across = np.count_nonzero(levels[0]) > 0.75 * levels.shape[1]
    return bool(is_lit_across and levels[0].mean() > levels[:_EDGE_ROWS].mean() / 2)


def is_placeholder(image: UInt8[np.ndarray, "height width 3"]) -> bool:
    """Tells whether an image is all black, which is how datasets and clients fill in for an absent camera."""
    return bool(image.max() <= _BLACK)
