"""Carries trained weights over to a model with other robots or other sizes."""

from collections.abc import Iterator, Sequence

import numpy as np

from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders.base import ImageEncoder
from lbm_jax.model.network import AGE_SCALE
from lbm_jax.model.params import Weights
from lbm_jax.robot.layout import Layout, Part

_HEADS: dict[str, Part] = {"state_in": "state", "action_in": "action", "action_out": "action"}
_VELOCITY = "velocity_in/kernel"


def carry_over(trained: Weights, before: Layout, fresh: Weights, now: Layout) -> Weights:
    """`fresh`, with all of `trained` that fits. Robots, fields and cameras are matched by name, wherever they lie."""
    weights = {path: trained[path] if _fits(trained, fresh, path) else fresh[path] for path in fresh}
    robots = [(before.names.index(name), place) for place, name in enumerate(now.names) if name in before.names]
    cameras = [(before.cameras.index(name), place) for place, name in enumerate(now.cameras) if name in before.cameras]

    def move(path: str, places: Sequence[tuple[int, ...]]) -> None:
        """Each of `places` is an index into the trained array, followed by one into the new."""
        if path not in fresh or path not in trained:  # One of the two has only the shared head.
            return
        weights[path] = np.array(fresh[path])
        for place in places:
            old = trained[path][place[: len(place) // 2]]
            new = place[len(place) // 2 :]
            if old.shape == weights[path][new].shape:
                weights[path][new] = old

    move("cameras", cameras)
    for head, part in _HEADS.items():
        columns = [(old, was, new, goes) for old, new in robots for was, goes in _columns(before, old, now, new, part)]
        old_rows = before.index_map(part)
        new_rows = now.index_map(part)
        move(f"{head}/shared", [(old_rows[old][was], new_rows[new][goes]) for old, was, new, goes in columns])
        move(f"{head}/residual", columns)
        move(f"{head}/residual_bias", columns if head == "action_out" else robots)
    return weights


def resized(trained: Weights, before: ModelConfig, now: ModelConfig, encoder: ImageEncoder) -> Weights:
    """Adapts weights to another image size, history or step width. The step width alone changes no prediction."""
    weights = dict(trained)
    rng = np.random.default_rng(0)
    if now.image.size != before.image.size:
        own = {path.partition("/")[2]: each for path, each in trained.items() if encoder.owns(path)}
        weights |= {
            f"{encoder.scope}/{path}": each for path, each in encoder.resize_weights(own, now.image.size).items()
        }
    ages = weights.pop("ages", np.zeros((0, now.width), np.float32))[: now.history]
    if now.history:
        added = AGE_SCALE * rng.standard_normal((now.history - len(ages), now.width), np.float32)
        weights["ages"] = np.concatenate([ages, added])
    if not (now.history and now.history_velocity):
        weights.pop(_VELOCITY, None)
    elif _VELOCITY not in weights:
        weights[_VELOCITY] = np.zeros((now.width, 2 * now.width), np.float32)
    if now.step_width > before.step_width:
        weights |= _with_step_features(trained, now.steps_per_token, now.step_width - before.step_width, rng)
    return weights


def _with_step_features(trained: Weights, steps: int, added: int, rng: np.random.Generator) -> Weights:
    """The heads ignore the added features at first. The tokens mix them at random, so that the heads get gradients."""
    heads = ("action_in/", "action_out/", "step_flags/")
    weights = {
        path: np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, added)])
        for path, each in trained.items()
        if path.startswith(heads) and path != "action_out/residual_bias"
    }
    for path, axis in (("token_in/kernel", 0), ("token_out/kernel", 1), ("token_out/bias", 0)):
        by_feature = np.moveaxis(trained[path], axis, 0)
        by_step = by_feature.reshape(steps, -1, *by_feature.shape[1:])
        new = by_step.std() * rng.standard_normal((steps, added, *by_feature.shape[1:]), np.float32)
        joined = np.concatenate([by_step, new], axis=1).reshape(-1, *by_feature.shape[1:])
        weights[path] = np.ascontiguousarray(np.moveaxis(joined, 0, axis))
    return weights


def misfits(trained: Weights, fresh: Weights) -> list[str]:
    """The paths that start anew, other than those that have a row for each robot or camera."""
    return [path for path in fresh if not has_rows(path) and not _fits(trained, fresh, path)]


def has_rows(path: str) -> bool:
    """Whether the array has a row for each robot, slot or camera."""
    return path.partition("/")[0] in (*_HEADS, "cameras")


def own_rows(layout: Layout, name: str) -> dict[str, tuple[int, ...]]:
    """By path, the rows that reach this robot and no other."""
    robot = layout.names.index(name)
    others = [each for each in layout.embodiments if each.name != name]
    cameras = set(layout.embodiment(name).cameras).difference(*(each.cameras for each in others))
    rows = {"cameras": tuple(sorted(map(layout.cameras.index, cameras)))}
    for head, part in _HEADS.items():
        used = list(layout.index_map(part))
        slots = set(used.pop(robot)).difference([-1], *used)
        rows |= {
            f"{head}/shared": tuple(sorted(slots)),
            f"{head}/residual": (robot,),
            f"{head}/residual_bias": (robot,),
        }
    return {path: each for path, each in rows.items() if each}


def _fits(trained: Weights, fresh: Weights, path: str) -> bool:
    return path in trained and trained[path].shape == fresh[path].shape


def _columns(before: Layout, old: int, now: Layout, new: int, part: Part) -> Iterator[tuple[int, int]]:
    """Where each value of a robot's surviving fields was, and where it goes."""

    def starts(layout: Layout, robot: int) -> dict[tuple[str, int], int]:
        fields = [(field.name, field.encoded_size) for field in getattr(layout.embodiments[robot], part)]
        return dict(zip(fields, np.cumsum([0, *(size for _, size in fields)]).tolist(), strict=False))

    was = starts(before, old)
    for (name, size), start in starts(now, new).items():
        if (name, size) in was:
            yield from ((was[name, size] + each, start + each) for each in range(size))
