"""How many samples each source gives to a batch, and which device gets each."""

import numpy as np
from jaxtyping import Float, Int


def draw_sources(
    probabilities: Float[np.ndarray, " sources"], cameras: Int[np.ndarray, " sources"], size: int, offset: float
) -> Int[np.ndarray, " size"]:
    """Systematic sampling from one uniform `offset` in [0, 1): each count is within one of its expectation.

    Sources with more cameras come first. The count of all those with at least k cameras is then also within one of its
    expectation, which `image_capacity` relies on.
    """
    order = np.argsort(-cameras, kind="stable")
    order = order[probabilities[order] > 0]
    edges = np.cumsum(probabilities[order])[:-1] * size
    return order[np.searchsorted(edges, np.arange(size) + offset, side="right")]


def deal(size: int, shards: int) -> Int[np.ndarray, " size"]:
    """Each row's place in the draw. Shards take turns, and so get nearly equal numbers of images."""
    return np.arange(size).reshape(-1, shards).T.ravel()


def image_capacity(
    probabilities: Float[np.ndarray, "*cases sources"], cameras: Int[np.ndarray, " sources"], size: int, shards: int
) -> int:
    """The most images that any shard can be dealt. At least 1, so that the arrays are never empty.

    Of several cases, each number of cameras takes its worst.
    """
    capacity, cases = 0, np.atleast_2d(probabilities)
    for count in range(1, cameras[cases.any(axis=0)].max() + 1):
        samples = min(size, int(size * cases[:, cameras >= count].sum(axis=1).max() + 1e-6) + 1)
        capacity += -(-samples // shards)
    return max(capacity, 1)
