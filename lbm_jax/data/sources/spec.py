"""A source file: a dataset folder, and how its features map onto an embodiment."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import NonNegativeInt

from lbm_jax.io.schema import YES_OR_NO, Document, KeyProblem, Schema
from lbm_jax.io.yaml_text import with_booleans
from lbm_jax.robot.embodiment import Embodiment, Field, Rate, load_embodiment
from lbm_jax.robot.geometry import ROTATION_SIZE, Convention

T = TypeVar("T")


class _ShortForm:
    """Adds a value's short form to the JSON schema, so that editors accept it."""

    @staticmethod
    def __get_pydantic_json_schema__(core: Any, handler: pydantic.GetJsonSchemaHandler) -> dict[str, Any]:
        whole = handler(core)
        return {"anyOf": [whole, whole.get("items", {"type": "string"})]}


# A bare string is short for `{key: ...}`, and one item for a list of one.
Keyed = Annotated[
    T, pydantic.BeforeValidator(lambda value: {"key": value} if isinstance(value, str) else value), _ShortForm
]
Some = Annotated[
    tuple[T, ...],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value),
    _ShortForm,
]


class CameraMapping(Schema):
    """Names a camera's feature, and says how to orient its images."""

    key: str
    channels: Literal["rgb", "bgr"] = "rgb"
    flip: Literal["horizontal", "vertical"] | None = None
    turn: Literal[0, 90, 180, 270] = 0  # Degrees clockwise, after the flip.


class FieldMapping(Schema):
    """Says how to build one field from stored features. The keys apply in this order."""

    key: Some[str] = pydantic.Field(min_length=1)  # Several features are joined end to end.
    shift: int = pydantic.Field(default=0, ge=-100, le=100)  # 1 takes the next step's value, within the episode.
    slice: tuple[NonNegativeInt, NonNegativeInt] | None = None  # Start, and end exclusive.
    columns: tuple[NonNegativeInt | None, ...] | None = None  # In place of a slice. None is a column of zeros.
    scale: float | tuple[float, ...] = 1.0
    clip: tuple[float, float] | None = None
    wrap: dict[NonNegativeInt, tuple[float, float]] = pydantic.Field(default={})  # By value: its angle's range.
    rotation: Convention | None = None  # As stored, where it differs from the embodiment's.
    open: float | None = None  # The gripper's values as stored, where they differ from the embodiment's.
    closed: float | None = None
    relative: bool = False  # `open` and `closed` are commands, and zero leaves the gripper as it is.
    constant: tuple[NonNegativeInt, ...] = ()  # The field's values that are known never to change. For the audit.

    def size_for(self, field: Field) -> int:
        """Returns how many stored values the field is made from."""
        return 3 + ROTATION_SIZE[self.rotation] if self.rotation else field.size

    @pydantic.model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.slice and self.columns is not None:
            raise ValueError("'slice' and 'columns' both choose values. Remove one")
        if any(low >= high for low, high in (self.clip or (0, 1), *self.wrap.values())):
            raise ValueError("a range is [lowest, highest]. Put the smaller value first")
        if self.relative and (self.open or 0) * (self.closed or 0) >= 0:
            raise ValueError("a relative gripper's commands have opposite signs. Set 'open' and 'closed' so")
        return self


class Condition(Schema):
    """Tests one number or text. With only a key, it asks for anything but zero, false or no text."""

    key: str
    equals: Annotated[Any, YES_OR_NO] = None
    contains: str | None = None
    at_least: float | None = None
    at_most: float | None = None

    @pydantic.field_validator("equals")
    @classmethod
    def _check_equals(cls, value: Any) -> Any:
        if not isinstance(value, str | int | float) or (isinstance(value, int) and abs(value) > 2**53):
            raise ValueError("give one number or text")
        return value if isinstance(value, str) else float(value)

    @property
    def is_bare(self) -> bool:
        """Tells whether the condition has only a key, and no test."""
        return (self.equals, self.contains, self.at_least, self.at_most) == (None,) * 4


class FrameWeight(Condition):
    """Makes a frame that meets the condition `weight` times as likely to be drawn."""

    weight: float = pydantic.Field(ge=0.001, le=1000)

    @pydantic.field_validator("weight", mode="before")
    @classmethod
    def _check_weight(cls, value: Any) -> Any:
        if value == 0:
            raise ValueError("a weight is 0.001 to 1000. To leave frames out, use 'keep_frames'")
        return value


class Idle(Schema):
    """A frame is idle if nothing moves in the `seconds` after it, by more than `tolerance` of its usual top speed."""

    seconds: float = pydantic.Field(default=1.0, gt=0, le=3600)
    tolerance: float = pydantic.Field(default=0.02, ge=0, lt=1)


class EarlyFrames(Schema):
    """Draws `share` of the samples from the first `count` frames of an episode."""

    count: int = pydantic.Field(ge=1)
    share: float = pydantic.Field(ge=0, le=1)


class Expected(Schema):
    """Describes the copy of the dataset that the mapping was written for. Another one gives a warning."""

    version: str | None = pydantic.Field(default=None, pattern=r"^\w[\w.-]*$")
    episodes: NonNegativeInt | None = None  # In all its splits.
    kept_episodes: NonNegativeInt | None = None  # In the source's split, after the filters.


# Either each field's own mapping, or the key of one vector that holds all the fields in the embodiment's order.
Mappings = dict[str, Keyed[FieldMapping]] | str


class FinetuneSpec(Schema):
    """Says how `lbm finetune` trains on this source. Nothing else reads it."""

    mode: Literal["full", "head", "lora"] = "full"
    freeze: Some[str] = ()  # Patterns of the weights' paths.
    lora_rank: int = pydantic.Field(default=16, ge=1, le=256)
    co_train: float = pydantic.Field(default=0.0, ge=0, lt=1)  # The pretraining mixture's share of the samples.
    config: dict[str, Any] = pydantic.Field(default={})


class SourceSpec(Document):
    """Holds a source file."""

    description: str = ""
    checked: Literal["real_episodes", "simulated_episodes", "schema", "documentation"] | None = None
    embodiment: Embodiment | str  # In this file, or a name or path.
    dataset: str
    format: str | None = pydantic.Field(default=None, pattern=r"^.+:\w+$")  # A user's own, as FILE.py:CLASS.
    expect: Expected = Expected()
    split: str = "train"
    held_out: float | None = pydantic.Field(default=None, ge=0, le=0.5)  # By default, it depends on the size.
    held_out_split: str | None = None  # In place of a share of `split`.
    group_duplicates: bool = True
    rate_hz: Rate | None = None  # Where it differs from the embodiment's.
    transform: str | None = pydantic.Field(default=None, pattern=r"^.+:\w+$")
    values: str | None = None  # A file from `lbm improve`. It adds the features `value` and `advantage`.
    cameras: dict[str, Keyed[CameraMapping]] = pydantic.Field({})
    mask_black: bool = True
    state: Mappings = pydantic.Field({})
    action: Mappings
    language: Some[str] = ()
    instructions: Some[str] = ()  # For the frames that have none in the data.
    keep_episodes: Some[Keyed[Condition]] = ()
    keep_frames: Some[Keyed[Condition]] = ()
    drop_idle: Idle | None = None
    stride: int = pydantic.Field(default=1, ge=1, le=1000)  # Only one frame in so many starts a sample.
    keep_wild_values: bool = False
    trim_non_finite: bool = True
    exclude: tuple[NonNegativeInt, ...] | str = ()  # Episode numbers, or a file of them.
    review: str | Literal[False] | None = None  # By default, the file in the dataset's folder, if there is one.
    frame_weights: Some[FrameWeight] = pydantic.Field(default=(), max_length=20)
    early_frames: EarlyFrames | None = None
    finetune: FinetuneSpec = pydantic.Field(default=FinetuneSpec(), exclude=True)

    def load_embodiment(self, path: Path) -> Embodiment:
        """Returns the source's embodiment. `path` is the source file, from which a relative path starts."""
        named = self.embodiment
        return load_embodiment(named, named_in=path) if isinstance(named, str) else named

    @pydantic.field_validator("review", mode="before")
    @classmethod
    def _check_review(cls, value: Any) -> Any:
        value = with_booleans(value)
        if value is not False and not (isinstance(value, str) and value):
            raise ValueError("give a file's path, or false. Without the key, the dataset's own review applies")
        return value

    @pydantic.model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.held_out_split == self.split:
            raise KeyProblem("held_out_split", problem=f"'{self.split}' is the split that is trained on. Name another")
        return self
