"""The tables that place several embodiments in one padded space."""

from collections.abc import Sequence
from typing import Literal, Self

from lbm_jax.errors import LbmError
from lbm_jax.io.schema import Schema
from lbm_jax.robot.embodiment import ActionField, Embodiment, Field

Part = Literal["state", "action"]


class Slot(Schema):
    """Names the fields, as `embodiment/field`, that share `size` rows of the shared projection."""

    size: int
    fields: tuple[str, ...]


class Layout(Schema):
    """Assigns every embodiment's fields to slots, and its cameras to rows of one table.

    Every table is ordered by first appearance, so appending an embodiment moves nothing.
    """

    embodiments: tuple[Embodiment, ...]
    state_slots: tuple[Slot, ...]
    action_slots: tuple[Slot, ...]
    cameras: tuple[str, ...]
    # If it is set, the slots are unused: robots share rows by position, and each is padded to at least so many.
    padded_columns: int = 0

    @classmethod
    def of(cls, embodiments: Sequence[Embodiment], padded_columns: int = 0) -> Self:
        """Builds the layout of these embodiments, in which matching fields share a slot."""
        return cls(
            embodiments=tuple(embodiments),
            state_slots=_assign_slots(embodiments, "state"),
            action_slots=_assign_slots(embodiments, "action"),
            cameras=tuple(dict.fromkeys(camera for embodiment in embodiments for camera in embodiment.cameras)),
            padded_columns=padded_columns,
        )

    @property
    def names(self) -> list[str]:
        return [embodiment.name for embodiment in self.embodiments]

    def embodiment(self, name: str) -> Embodiment:
        """Returns the embodiment with this name."""
        return self.embodiments[self.names.index(name)]

    def width(self, part: Part) -> int:
        """Returns the padded width. It is at least 1, so that a mixture of robots without state still has arrays."""
        return max(1, *(self.columns(each, part) for each in self.embodiments))

    def columns(self, embodiment: Embodiment, part: Part) -> int:
        """Returns the number of columns that the model sees of a robot: its own, and zeros up to `padded_columns`."""
        return max(self.padded_columns, sum(field.encoded_size for field in getattr(embodiment, part)))

    def index_map(self, part: Part) -> tuple[tuple[int, ...], ...]:
        """Returns the shared projection's row for each embodiment and padded column, or -1 for padding."""
        rows = {}
        start = 0
        for slot in self.state_slots if part == "state" else self.action_slots:
            rows.update(dict.fromkeys(slot.fields, range(start, start + slot.size)))
            start += slot.size
        used = [
            tuple(row for field in getattr(embodiment, part) for row in rows[f"{embodiment.name}/{field.name}"])
            for embodiment in self.embodiments
        ]
        if self.padded_columns:
            used = [tuple(range(self.columns(embodiment, part))) for embodiment in self.embodiments]
        return tuple(columns + (-1,) * (self.width(part) - len(columns)) for columns in used)


def _assign_slots(embodiments: Sequence[Embodiment], part: Part) -> tuple[Slot, ...]:
    slots: dict[tuple[object, ...], Slot] = {}
    for embodiment in embodiments:
        for field in getattr(embodiment, part):
            key = _sharing_key(embodiment, field)
            user = f"{embodiment.name}/{field.name}"
            slot = slots.get(key, Slot(size=field.encoded_size, fields=()))
            if slot.size != field.encoded_size:
                raise LbmError(
                    f"The {part} fields {slot.fields[0]} and {user} both have 'slot: {field.slot}', but {slot.size} "
                    f"and {field.encoded_size} values. Give one of them another slot."
                )
            slots[key] = Slot(size=slot.size, fields=(*slot.fields, user))
    return tuple(slots.values())


def _sharing_key(embodiment: Embodiment, field: Field) -> tuple[object, ...]:
    if field.slot:
        return ("explicit", field.slot)
    if field.kind in ("joints", "vector"):  # Equal names and sizes do not make two robots' joints mean the same.
        return ("own", embodiment.name, field.name)
    relative = isinstance(field, ActionField) and field.relative_to is not None
    rotation = None if field.kind == "pose" else field.rotation
    return (
        field.name,
        field.kind,
        field.encoded_size,
        field.frame,
        field.units,
        rotation,
        relative,
        field.open,
        field.closed,
    )
