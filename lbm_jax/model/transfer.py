"""Carries trained weights over to a model with other robots."""

from collections.abc import Iterator, Sequence

import numpy as np

from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.heads import BIAS, RESIDUAL, SHARED
from lbm_jax.model.params import Weights
from lbm_jax.robot.layout import Layout, Part


def carry_over(trained: Weights, before: Layout, fresh: Weights, now: Layout) -> Weights:
    """Returns the `fresh` weights of the layout `now`, with all that fits of those `trained` with layout `before`.

    Robots, fields and cameras are matched by name, wherever they lie.
    """
    weights = {path: trained[path] if _fits(trained, fresh, path) else fresh[path] for path in fresh}
    robots = [(before.names.index(name), place) for place, name in enumerate(now.names) if name in before.names]
    cameras = [(before.cameras.index(name), place) for place, name in enumerate(now.cameras) if name in before.cameras]

    def move(path: str, places: Sequence[tuple[int, ...]]) -> None:
        """Copies parts of a weight. Each of `places` is an index into the trained array, then one into the new."""
        if path not in fresh or path not in trained:  # One of the two has only the shared head.
            return
        weights[path] = np.array(fresh[path])
        for place in places:
            old = trained[path][place[: len(place) // 2]]
            new = place[len(place) // 2 :]
            if old.shape == weights[path][new].shape:
                weights[path][new] = old

    move(BaseNetwork.CAMERAS, cameras)
    for head, part in BaseNetwork.HEADS.items():
        columns = [(old, was, new, goes) for old, new in robots for was, goes in _columns(before, old, now, new, part)]
        old_rows = before.index_map(part)
        new_rows = now.index_map(part)
        shared = [(old_rows[old][was], new_rows[new][goes]) for old, was, new, goes in columns]
        if before.padded_columns and now.padded_columns:  # All robots share by position, their padding included.
            shared = [(column, column) for column in range(min(before.width(part), now.width(part)))]
            columns = [(old, was, new, goes) for old, new in robots for was, goes in shared]
        move(f"{head}/{SHARED}", shared)
        move(f"{head}/{RESIDUAL}", columns)
        move(f"{head}/{BIAS}", columns if head == BaseNetwork.OUTPUT_HEAD else robots)
    return weights


def misfits(trained: Weights, fresh: Weights) -> list[str]:
    """Returns the paths that `trained` cannot fill, other than those with a row for each robot, slot or camera."""
    return [path for path in fresh if not has_rows(path) and not _fits(trained, fresh, path)]


def has_rows(path: str) -> bool:
    """Returns whether the weight has a row for each robot, slot or camera."""
    return path.partition("/")[0] in (*BaseNetwork.HEADS, BaseNetwork.CAMERAS)


def own_rows(layout: Layout, name: str) -> dict[str, tuple[int, ...]]:
    """Returns, by path, the rows of the weights that only the robot `name` uses."""
    robot = layout.names.index(name)
    others = [each for each in layout.embodiments if each.name != name]
    cameras = set(layout.embodiment(name).cameras).difference(*(each.cameras for each in others))
    rows = {BaseNetwork.CAMERAS: tuple(sorted(map(layout.cameras.index, cameras)))}
    for head, part in BaseNetwork.HEADS.items():
        used = list(layout.index_map(part))
        slots = set(used.pop(robot)).difference([-1], *used)
        rows |= {
            f"{head}/{SHARED}": tuple(sorted(slots)),
            f"{head}/{RESIDUAL}": (robot,),
            f"{head}/{BIAS}": (robot,),
        }
    return {path: each for path, each in rows.items() if each}


def _fits(trained: Weights, fresh: Weights, path: str) -> bool:
    return path in trained and trained[path].shape == fresh[path].shape


def _columns(before: Layout, old: int, now: Layout, new: int, part: Part) -> Iterator[tuple[int, int]]:
    """Yields the old and the new column of each value in the fields that a robot keeps."""

    def starts(layout: Layout, robot: int) -> dict[tuple[str, int], int]:
        fields = [(field.name, field.encoded_size) for field in getattr(layout.embodiments[robot], part)]
        return dict(zip(fields, np.cumsum([0, *(size for _, size in fields)]).tolist(), strict=False))

    was = starts(before, old)
    for (name, size), start in starts(now, new).items():
        if (name, size) in was:
            yield from ((was[name, size] + each, start + each) for each in range(size))
