"""Applies a source's mapping: stored columns in, an embodiment's vector out."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.datasets.base import MAX_COLUMN_VALUES, Feature
from lbm_jax.data.sources.columns import Columns
from lbm_jax.data.sources.spec import FieldMapping, Mappings
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import cache
from lbm_jax.io.schema import Key
from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.wild_values import WildValues

_COMMAND_THRESHOLD = 0.1  # The share of a relative gripper's command that counts as one. Octo uses the same.


@dataclasses.dataclass(frozen=True)
class VectorMapping:
    """Builds the state or the action of one source from its columns."""

    fields: tuple[tuple[Field, FieldMapping], ...]
    wild: WildValues | None = None  # `read` gives their replacements.

    def read(self, columns: Columns, frames: Int[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch size"]:
        """Returns the vector at each frame, in the embodiment's conventions and with wild values replaced."""
        places = {(mapping.key, mapping.shift) for _, mapping in self.fields}
        stored = {(keys, shift): _gather(columns, keys, _shifted(columns, frames, shift)) for keys, shift in places}
        parts = [_convert(field, each, _select(each, stored[each.key, each.shift])) for field, each in self.fields]
        values = np.concatenate(parts, axis=-1) if parts else np.zeros((*frames.shape, 0), np.float32)
        return self.wild.replace_in(values, frames) if self.wild else values

    def with_absolute_grippers(self, columns: Columns) -> "VectorMapping":
        """Returns the mapping with each relative gripper read from a derived column of absolute values.

        A relative gripper depends on all the earlier steps, so that column is added to `columns` once.
        """
        return VectorMapping(
            tuple((field, _integrated(columns, each) if each.relative else each) for field, each in self.fields)
        )


def check_feature(where: Key, key: str, kind: str, features: Mapping[str, Feature]) -> Feature:
    """Returns the indexed feature of this key and kind, or raises an error that suggests another."""
    usable = {name: feature for name, feature in features.items() if feature.kind == kind and feature.is_indexed}
    if key not in usable:
        what = f"tensor of at most {MAX_COLUMN_VALUES} values" if kind == "tensor" else kind
        raise LbmError(f"{where}: the dataset has no {what} named '{key}'. {suggest(key, usable)}")
    return usable[key]


def resolve(where: Key, mappings: Mappings, fields: Sequence[Field], features: Mapping[str, Feature]) -> VectorMapping:
    """Checks a source's mappings against the embodiment's fields and the dataset's features, and pairs them up."""
    if isinstance(mappings, str):
        size = check_feature(where, mappings, "tensor", features).size
        ends = np.cumsum([0, *(f.size for f in fields)])
        if size != ends[-1]:
            raise LbmError(f"{where}: '{mappings}' has {size} values, and the embodiment {ends[-1]}. Map each field.")
        mappings = {
            field.name: FieldMapping(key=(mappings,), slice=(int(start), int(start + field.size)))
            for field, start in zip(fields, ends[:-1], strict=True)
        }
    names = [field.name for field in fields]
    for name in mappings.keys() - set(names):
        raise LbmError(f"{where / name}: the embodiment has no such field. {suggest(name, names)}")
    for field in fields:
        if field.name not in mappings:
            raise LbmError(f"{where}: the embodiment's field '{field.name}' has no mapping. Add one.")
        _check(where / field.name, field, mappings[field.name], features)
    return VectorMapping(tuple((field, mappings[field.name]) for field in fields))


def _check(where: Key, field: Field, mapping: FieldMapping, features: Mapping[str, Feature]) -> None:
    stored = sum(check_feature(where, key, "tensor", features).size for key in mapping.key)
    name = " + ".join(mapping.key)
    if mapping.rotation and not field.rotation:
        raise LbmError(f"{where / 'rotation'}: a {field.kind} field has no rotation. Remove the key.")
    needed = mapping.size_for(field)
    start, end = mapping.slice or (0, stored)
    if mapping.columns is None and (end > stored or end - start != needed):
        nearest = min(start, stored - needed)
        remedy = f"Did you mean [{nearest}, {nearest + needed}]? The end is excluded."
        remedy = remedy if nearest >= 0 else f"Name another feature, or give the field the size {stored}."
        raise LbmError(
            f"{where / 'slice'}: the field needs {needed} values, and [{start}, {end}] of the {stored} in '{name}' "
            f"does not give that. {remedy}"
        )
    if mapping.columns is not None and (
        len(mapping.columns) != needed or max(c or 0 for c in mapping.columns) >= stored
    ):
        raise LbmError(
            f"{where / 'columns'}: give {needed} of the columns of '{name}', each 0 to {stored - 1}, or null."
        )
    if isinstance(mapping.scale, tuple) and len(mapping.scale) != needed:
        raise LbmError(f"{where / 'scale'}: it has {len(mapping.scale)} factors. Give one, or {needed}.")
    if max(mapping.wrap, default=0) >= needed:
        raise LbmError(f"{where / 'wrap'}: the field's values are 0 to {needed - 1}. Name those.")
    ends = (mapping.open, mapping.closed)
    if ends != (None, None) and (field.kind != "gripper" or None in ends or mapping.open == mapping.closed):
        raise LbmError(
            f"{where}: 'open' and 'closed' are a gripper's two different stored values. Give both or neither."
        )


def _shifted(columns: Columns, frames: Int[np.ndarray, "*batch"], shift: int) -> Int[np.ndarray, "*batch"]:
    return np.clip(frames + shift, *columns.review.bounds(columns.index.episode_of(frames))) if shift else frames


def _gather(columns: Columns, keys: Sequence[str], frames: Int[np.ndarray, "*batch"]) -> np.ndarray:
    return np.concatenate([columns[key][frames] for key in keys], axis=-1, dtype=np.float32)


def _select(mapping: FieldMapping, stored: Float[np.ndarray, "*batch stored"]) -> Float[np.ndarray, "*batch chosen"]:
    if mapping.columns is None:
        values = stored[..., slice(*mapping.slice or (None,))]
    else:
        given = [column is not None for column in mapping.columns]
        values = np.where(given, stored[..., [column or 0 for column in mapping.columns]], np.float32(0))
    if mapping.scale != 1:
        values = values * np.array(mapping.scale, np.float32)
    if mapping.clip:
        values = np.clip(values, *mapping.clip)
    if mapping.wrap:
        values = values.copy()
        for column, (low, high) in mapping.wrap.items():
            values[..., column] -= (high - low) * np.floor((values[..., column] - low) / (high - low))
    return values


def _convert(field: Field, mapping: FieldMapping, values: np.ndarray) -> Float[np.ndarray, "*batch size"]:
    if mapping.rotation and field.rotation and mapping.rotation != field.rotation:
        # SciPy raises on what is no rotation. NaN lets the caller name the episode.
        finite = np.isfinite(values).all(axis=-1)
        matrix = geometry.to_matrix(np.where(finite[..., None], values[..., 3:], 0), mapping.rotation)
        valid = finite & matrix[..., 2, :].any(axis=-1)
        matrix[~valid] = np.eye(3)
        rotation = np.where(valid[..., None], geometry.from_matrix(matrix, field.rotation), np.nan)
        return np.concatenate([values[..., :3], rotation], axis=-1)
    if mapping.open is not None and mapping.closed is not None:
        assert field.open is not None
        assert field.closed is not None
        openness = (values - mapping.closed) / (mapping.open - mapping.closed)
        return openness * field.open + (1 - openness) * field.closed
    return values


def _integrated(columns: Columns, mapping: FieldMapping) -> FieldMapping:
    """Derives a column of absolute values from a relative gripper's commands, and returns its mapping.

    The gripper stays as last commanded. Before any command it is the opposite of the first, or else open.
    """
    assert mapping.open is not None
    assert mapping.closed is not None
    opened = mapping.open
    closed = mapping.closed
    name = f"gripper {cache.digest(mapping.model_dump())}"
    looks_past_trims = mapping.shift > 0 and columns.review.cuts

    def compute(frames: Int[np.ndarray, " steps"]) -> dict[str, np.ndarray]:
        shifted = np.clip(frames + mapping.shift, frames[0], frames[-1])  # A command before a trim still holds in it.
        if looks_past_trims:
            shifted = np.minimum(shifted, columns.review.bounds(columns.index.episode_of(frames[:1]))[1])
        commands = _select(mapping, _gather(columns, mapping.key, shifted))
        opening = commands / opened > _COMMAND_THRESHOLD
        closing = commands / closed > _COMMAND_THRESHOLD
        given = opening | closing
        joints = np.arange(commands.shape[1])
        latest = np.maximum.accumulate(np.where(given, np.arange(len(frames))[:, None], -1))
        is_open = np.where(latest < 0, ~opening[given.argmax(axis=0), joints], opening[latest, joints])
        return {name: np.where(np.isfinite(commands), np.where(is_open, opened, closed), np.nan).astype(np.float32)}

    columns.derive([name, columns.review.cuts] if looks_past_trims else name, compute)
    return FieldMapping(key=(name,), open=opened, closed=closed)
