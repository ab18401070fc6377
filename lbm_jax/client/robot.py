"""A robot's action fields, read from the plain description that a policy or its server gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lbm_jax.errors import LbmError
from lbm_jax.robot import geometry

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_MOTION_OF_KIND = {"delta_pose": "step", "velocity": "velocity", "gripper": "switch"}


@dataclasses.dataclass(frozen=True)
class Part:
    """Describes one action field: its columns, how it moves and holds still, and its limits."""

    name: str
    kind: str
    columns: slice
    rotation: geometry.Convention | None
    hold: str  # `zero`, `last`, or a state field.
    measured_by: str | None  # The state field that it drives.
    in_own_frame: bool
    limits: Mapping[str, Any]
    default_limits: Mapping[str, Any]  # From the training data, at its pace.
    motions: tuple[str | None, ...]  # How each column moves the robot. None is unknown.
    rest: Float[np.ndarray, " size"]  # The value at which each column moves nothing, or NaN if it has none.

    @property
    def is_step(self) -> bool:
        """Returns whether every column is a step, so that successive values add up."""
        return bool(self.moving_as("step").all())

    def moving_as(self, *motions: str | None) -> Bool[np.ndarray, " size"]:
        """Returns the mask of the columns whose motion is one of `motions`."""
        return np.array([each in motions for each in self.motions])

    def no_motion(self) -> Float[np.ndarray, " size"]:
        """Returns the step that moves nothing: zeros, with the identity for any rotation."""
        return geometry.no_motion(self.columns.stop - self.columns.start, self.rotation)


@dataclasses.dataclass(frozen=True)
class Robot:
    """Describes a robot's rate, action chunk, and action and state fields, as the client needs them."""

    name: str
    rate_hz: float
    chunk_steps: int
    history_steps: tuple[int, ...]
    parts: tuple[Part, ...]
    state: Mapping[str, Mapping[str, Any]]  # Each field's description.

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> Robot:
        """Parses the description that `Policy.describe` returns."""
        state = {field["name"]: field for field in description["state"]}
        parts: list[Part] = []
        for field in description["action"]:
            parts.append(_part(field, parts[-1].columns.stop if parts else 0, state))
        sizes = description["rate_hz"], description["chunk_steps"], tuple(description["history_steps"])
        return cls(description["embodiment"], *sizes, tuple(parts), state)

    @property
    def width(self) -> int:
        return self.parts[-1].columns.stop

    def check_motions(self) -> None:
        """Raises unless it is known how to hold each column still."""
        for part in self.parts:
            if unknown := np.flatnonzero(part.moving_as(None)).tolist():
                which = "" if len(unknown) == len(part.motions) else f" in its values {unknown}"
                raise LbmError(
                    f"The policy does not know how {self.name}'s action '{part.name}' moves the robot{which}, so it "
                    "could not hold it still. In the robot's file, give that field a `motion`: target, step, velocity, "
                    "switch or flag, or a list with one for each value. Then name the file in `lbm serve --robot FILE` "
                    "or `Policy.load(run, robot=FILE)`. It needs no new training."
                )


def _part(field: Mapping[str, Any], start: int, state: Mapping[str, Mapping[str, Any]]) -> Part:
    hold = "zero" if field["kind"] in ("velocity", "delta_pose") else field["hold"]
    is_plain = field["kind"] in ("joints", "vector")
    # A description that is written by hand, or by an earlier server, has only the kind and the hold.
    usual = _MOTION_OF_KIND.get(field["kind"], "step" if is_plain and hold == "zero" else "target")
    motions = tuple(field.get("motion") or [usual] * field["size"])
    rest = np.full(field["size"], np.nan)
    if "rest" in field:
        rest = np.array(field["rest"], np.float64)
    elif is_plain:
        rest[[each in ("step", "velocity", "flag") for each in motions]] = 0
    elif hold == "zero":
        rest = geometry.no_motion(field["size"], field.get("rotation"))
    return Part(
        name=field["name"],
        kind=field["kind"],
        columns=slice(start, start + field["size"]),
        rotation=field.get("rotation"),
        hold=hold,
        measured_by=None if hold == "zero" else _driven(field, state),
        in_own_frame=field.get("frame") in ("hand", "tool"),
        limits=field.get("limits", {}),
        default_limits=field.get("default_limits", {}),
        motions=motions,
        rest=rest,
    )


def _driven(field: Mapping[str, Any], state: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Returns the state field that an action drives: the one it names, or its namesake with the same conventions."""
    keys = ("kind", "units", "frame", "open", "closed", *["size"] * (field["kind"] != "pose"))
    alike = field["kind"] != "vector" and all(state.get(field["name"], {}).get(key) == field.get(key) for key in keys)
    return next(
        (name for name in (field["hold"], field.get("relative_to"), field["name"] if alike else None) if name in state),
        None,
    )
