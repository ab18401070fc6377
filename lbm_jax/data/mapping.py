"""Applies a source's mapping: stored columns in, an embodiment's vector out."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.index import MAX_COLUMN_VALUES, Index, is_indexed
from lbm_jax.data.metadata import Feature
from lbm_jax.data.source import FieldMapping, Mappings
from lbm_jax.errors import LbmError, suggest
from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Field


@dataclasses.dataclass(frozen=True)
class VectorMapping:
    """The state or the action of one source."""

    fields: tuple[tuple[Field, FieldMapping], ...]

    def read(self, index: Index, frames: Int[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch size"]:
        stored = {key: index.column(key)[frames] for key in {mapping.key for _, mapping in self.fields}}
        parts = [_convert(field, mapping, stored[mapping.key]) for field, mapping in self.fields]
        return np.concatenate(parts, axis=-1) if parts else np.zeros((*frames.shape, 0), np.float32)


def check_feature(where: str, key: str, kind: str, features: dict[str, Feature]) -> Feature:
    """`where` is the file and key that errors name."""
    usable = {name: feature for name, feature in features.items() if feature.kind == kind and is_indexed(feature)}
    if key not in usable:
        what = f"tensor of at most {MAX_COLUMN_VALUES} values" if kind == "tensor" else kind
        raise LbmError(f"{where}: the dataset has no {what} named '{key}'. {suggest(key, usable)}")
    return usable[key]


def resolve(where: str, mappings: Mappings, fields: Sequence[Field], features: dict[str, Feature]) -> VectorMapping:
    if isinstance(mappings, str):
        size, ends = check_feature(where, mappings, "tensor", features).size, np.cumsum([0, *(f.size for f in fields)])
        if size != ends[-1]:
            raise LbmError(f"{where}: '{mappings}' has {size} values, and the embodiment {ends[-1]}. Map each field.")
        mappings = {
            field.name: FieldMapping(key=mappings, slice=(int(start), int(start + field.size)))
            for field, start in zip(fields, ends[:-1], strict=True)
        }
    names = [field.name for field in fields]
    for name in mappings.keys() - set(names):
        raise LbmError(f"{where}.{name}: the embodiment has no such field. {suggest(name, names)}")
    for field in fields:
        if field.name not in mappings:
            raise LbmError(f"{where}: the embodiment's field '{field.name}' has no mapping. Add one.")
        _check(f"{where}.{field.name}", field, mappings[field.name], features)
    return VectorMapping(tuple((field, mappings[field.name]) for field in fields))


def _check(where: str, field: Field, mapping: FieldMapping, features: dict[str, Feature]) -> None:
    stored = check_feature(where, mapping.key, "tensor", features).size
    start, end = mapping.slice or (0, stored)
    if mapping.rotation and not field.rotation:
        raise LbmError(f"{where}.rotation: a {field.kind} field has no rotation. Remove the key.")
    needed = 3 + geometry.ROTATION_SIZE[mapping.rotation] if mapping.rotation else field.size
    if end > stored or end - start != needed:
        raise LbmError(
            f"{where}.slice: the field needs {needed} values, and [{start}, {end}] of the {stored} in '{mapping.key}' "
            "does not give that. Set it to [start, end], with the end excluded."
        )
    if isinstance(mapping.scale, tuple) and len(mapping.scale) != needed:
        raise LbmError(f"{where}.scale: it has {len(mapping.scale)} factors. Give one, or {needed}.")
    ends = (mapping.open, mapping.closed)
    if ends != (None, None) and (field.kind != "gripper" or None in ends or mapping.open == mapping.closed):
        raise LbmError(
            f"{where}: 'open' and 'closed' are a gripper's two different stored values. Give both or neither."
        )


def _convert(field: Field, mapping: FieldMapping, stored: np.ndarray) -> Float[np.ndarray, "*batch size"]:
    values = stored[..., slice(*mapping.slice or (None,))].astype(np.float32, copy=False)
    if mapping.scale != 1:
        values = values * np.array(mapping.scale, np.float32)
    if mapping.rotation and field.rotation:
        return geometry.convert_pose(values, mapping.rotation, field.rotation)
    if mapping.open is not None and mapping.closed is not None:
        assert field.open is not None
        assert field.closed is not None
        openness = (values - mapping.closed) / (mapping.open - mapping.closed)
        return openness * field.open + (1 - openness) * field.closed
    return values
