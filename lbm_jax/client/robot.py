"""A robot's action fields, read from the plain description that a policy or its server gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lbm_jax.robot import geometry

if TYPE_CHECKING:
    from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    kind: str
    columns: slice
    rotation: geometry.Convention | None
    hold: str  # `zero`, `last`, or a state field.
    measured_by: str | None  # The state field that it drives.
    in_own_frame: bool
    limits: Mapping[str, Any]

    @property
    def is_step(self) -> bool:
        """Whether successive values add up."""
        return self.kind == "delta_pose" or (self.hold == "zero" and self.kind in ("joints", "vector"))

    def no_motion(self) -> Float[np.ndarray, " size"]:
        return geometry.no_motion(self.columns.stop - self.columns.start, self.rotation)


@dataclasses.dataclass(frozen=True)
class Robot:
    name: str
    rate_hz: float
    chunk_steps: int
    history_steps: tuple[int, ...]
    parts: tuple[Part, ...]
    state: Mapping[str, Mapping[str, Any]]  # Each field's description.

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> Robot:
        state, parts, start = {field["name"]: field for field in description["state"]}, [], 0
        for field in description["action"]:
            hold = "zero" if field["kind"] in ("velocity", "delta_pose") else field["hold"]
            driven = None if hold == "zero" else _driven(field, state)
            columns, own = slice(start, start := start + field["size"]), field.get("frame") in ("hand", "tool")
            details = field.get("rotation"), hold, driven, own, field.get("limits", {})
            parts.append(Part(field["name"], field["kind"], columns, *details))
        sizes = description["rate_hz"], description["chunk_steps"], tuple(description["history_steps"])
        return cls(description["embodiment"], *sizes, tuple(parts), state)

    @property
    def width(self) -> int:
        return self.parts[-1].columns.stop


def _driven(field: Mapping[str, Any], state: Mapping[str, Mapping[str, Any]]) -> str | None:
    """The state field that it names, or its namesake if that has the same conventions."""
    keys = ("kind", "units", "frame", "open", "closed", *["size"] * (field["kind"] != "pose"))
    alike = field["kind"] != "vector" and all(state.get(field["name"], {}).get(key) == field.get(key) for key in keys)
    return next(
        (name for name in (field["hold"], field.get("relative_to"), field["name"] if alike else None) if name in state),
        None,
    )
