"""Names each column of a source's state and action, for the report."""

from lbm_jax.data.audit import findings
from lbm_jax.data.frames import Source
from lbm_jax.data.provenance import read_import_note
from lbm_jax.data.source import FieldMapping
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.geometry import Convention
from lbm_jax.robot.layout import Part

_ROTATIONS: dict[Convention, str] = {
    "rows": "r00 r01 r02 r10 r11 r12",
    "euler_xyz": "roll pitch yaw",
    "euler_zxy": "euler_z euler_x euler_y",
    "rotvec": "rx ry rz",
    "quat_xyzw": "qx qy qz qw",
    "quat_wxyz": "qw qx qy qz",
}
_WRENCH = "fx fy fz tx ty tz"


def column_labels(source: Source, part: Part) -> dict[str, list[str]]:
    """Returns the labels by field: the dataset's own names where an import kept them, or else what the kind implies."""
    note = read_import_note(source.index.split.folder)
    labels = {}
    for field, mapping in findings.declared(source, part):
        stored: list[str | None] = []
        for key in mapping.key:
            size = source.columns.features[key].size
            names = note.column_names.get(key, ()) if note else ()
            stored += names if len(names) == size else [None] * size
        pairs = zip(_mapped(field, mapping, stored), _implied(field), strict=True)
        labels[field.name] = [own or implied for own, implied in pairs]
    return labels


def _mapped(field: Field, mapping: FieldMapping, stored: list[str | None]) -> list[str | None]:
    if mapping.columns is None:
        names = stored[slice(*mapping.slice or (None,))]
    else:
        names = [None if column is None else stored[column] for column in mapping.columns]
    is_converted = mapping.rotation not in (None, field.rotation)
    return [*names[:3], *[None] * (field.size - 3)] if is_converted else names


def _implied(field: Field) -> list[str]:
    if field.rotation:
        return ["x", "y", "z", *_ROTATIONS[field.rotation].split()]
    if (field.kind, field.size) == ("wrench", 6):
        return _WRENCH.split()
    return [f"{field.name}[{column}]" for column in range(field.size)] if field.size > 1 else [field.name]
