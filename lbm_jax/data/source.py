"""A source file: a dataset folder, and how its features map onto an embodiment."""

from typing import Annotated, Any, Literal

import pydantic

from lbm_jax.files.documents import Document, Schema
from lbm_jax.robot.geometry import Convention


class _Reference(Schema):
    """Names a step feature. A bare string is short for `{key: ...}`."""

    key: str


def _from_key(value: Any) -> Any:
    return {"key": value} if isinstance(value, str) else value


def _from_one(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class CameraMapping(_Reference):
    channels: Literal["rgb", "bgr"] = "rgb"


class FieldMapping(_Reference):
    slice: tuple[pydantic.NonNegativeInt, pydantic.NonNegativeInt] | None = None  # Start, and end exclusive.
    scale: float | tuple[float, ...] = 1.0  # Applied first, to all the values or to each.
    rotation: Convention | None = None  # As stored, where it differs from the embodiment's.
    open: float | None = None  # The gripper's values as stored, where they differ from the embodiment's.
    closed: float | None = None


class EarlyFrames(Schema):
    """Draws `share` of the samples from the first `count` frames of an episode."""

    count: int = pydantic.Field(ge=1)
    share: float = pydantic.Field(ge=0, le=1)


# Either each field's own mapping, or the key of one vector that holds all the fields in the embodiment's order.
Mappings = dict[str, Annotated[FieldMapping, pydantic.BeforeValidator(_from_key)]] | str


class SourceSpec(Document):
    description: str = ""
    embodiment: str
    dataset: str
    split: str = "train"
    held_out: float = pydantic.Field(default=0.05, ge=0, le=0.5)
    cameras: dict[str, Annotated[CameraMapping, pydantic.BeforeValidator(_from_key)]] = pydantic.Field({})
    state: Mappings = pydantic.Field({})
    action: Mappings
    language: Annotated[tuple[str, ...], pydantic.BeforeValidator(_from_one)] = ()
    early_frames: EarlyFrames | None = None
