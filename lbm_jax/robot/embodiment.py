"""An embodiment: one action space, with its rate, cameras and typed fields."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from lbm_jax.errors import suggest
from lbm_jax.io import builtin
from lbm_jax.io.schema import YES_OR_NO, Document, KeyProblem, Schema, load_yaml
from lbm_jax.robot.geometry import ROTATION_SIZE, Convention

Kind = Literal["pose", "delta_pose", "joints", "gripper", "velocity", "wrench", "vector"]
# How an action column moves a robot. docs/data.md says how each is held, retimed and smoothed.
Motion = Literal["target", "step", "velocity", "switch", "flag", "constant"]

CHUNK_SECONDS = 1.6
MAX_FIELD_SIZE = 1024
MAX_RATE_HZ = 1000
NOT_TRAINED_ON: dict[str, Any] = {
    "description": True,
    "client": True,
    "gymnasium": True,
    "state": {"__all__": {"limits"}},
    "action": {"__all__": {"limits", "motion"}},
}


# Says where a state field lies in a Gymnasium environment's observation.
class Reading(Schema):
    key: str = ""  # The key in the observation. Empty if the observation is a single array.
    slice: tuple[int, int] | None = None


class EnvironmentTask(Schema):
    prompt: str
    id: str = ""
    kwargs: Annotated[dict[str, pydantic.JsonValue], YES_OR_NO] = pydantic.Field(default={})


# Describes the Gymnasium environment in which a policy for the robot is evaluated.
class Environment(Schema):
    id: str = ""
    kwargs: Annotated[dict[str, pydantic.JsonValue], YES_OR_NO] = pydantic.Field(default={})
    images: dict[str, str] = pydantic.Field(default={})
    state: dict[str, Reading] = pydantic.Field(default={})
    success: str = "is_success"
    max_steps: pydantic.PositiveInt | None = None
    tasks: dict[str, EnvironmentTask] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _check_ids(self) -> Self:
        if not self.id and not all(task.id for task in self.tasks.values()):
            raise KeyProblem("id", problem="a task has no environment. Add an id here, or to each task")
        return self


def _explain_name(name: Any, check: pydantic.ValidatorFunctionWrapHandler) -> str:
    try:
        return check(name)
    except pydantic.ValidationError:
        raise ValueError(
            f"{name!r:.60} is no name. Use up to 100 letters, digits, '_', '-' and '.', as in my_arm"
        ) from None


def _require_rate(rate: Any) -> Any:
    if rate is None:
        raise ValueError("it is empty. Put in the steps a second at which the robot was recorded")
    return rate


def _check_rate(rate: float) -> float:
    if rate > MAX_RATE_HZ:
        raise ValueError(f"{rate:g} steps a second are too many. The nearest valid rate is {MAX_RATE_HZ}")
    if rate <= 0:
        raise ValueError(f"{rate:g} steps a second are impossible. Give a rate above 0, such as {-rate or 30:g}")
    return rate


Name = Annotated[
    str, pydantic.StringConstraints(pattern=r"^\w[\w.-]*$", max_length=100), pydantic.WrapValidator(_explain_name)
]
Rate = Annotated[
    float,
    pydantic.AfterValidator(_check_rate),
    pydantic.WithJsonSchema({"type": "number", "exclusiveMinimum": 0, "maximum": MAX_RATE_HZ}),
]


class Limits(Schema):
    """What the executor lets through, or the states that a policy accepts. For a pose, of its position."""

    low: float | tuple[float, ...] | None = None
    high: float | tuple[float, ...] | None = None
    step: pydantic.PositiveFloat | None = None  # The largest change from one action to the next.
    turn: pydantic.PositiveFloat | None = None  # The same for a rotation, in radians.


class Field(Schema):
    """A named run of columns in the state."""

    misplaced: ClassVar = dict.fromkeys(("key", "slice"), "Move it to the field's mapping, below 'dataset'.")

    name: Name
    kind: Kind
    size: int = pydantic.Field(default=0, ge=1, le=MAX_FIELD_SIZE)
    units: str | None = None
    frame: str | None = None
    rotation: Convention | None = None
    open: float | None = None
    closed: float | None = None
    slot: Name | None = None
    limits: Limits | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_in_what_the_kind_implies(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = str(data.get("kind"))
        implied: dict[str, Any] = {}
        if kind in ("pose", "delta_pose"):
            rotation = data.get("rotation") or ("rows" if kind == "pose" else "rotvec")
            sizes = {str(name): size for name, size in ROTATION_SIZE.items()}
            implied = {"rotation": rotation, "size": 3 + sizes.get(str(rotation), 0), "units": "m"}
        elif kind in ("wrench", "gripper"):
            implied = {"size": 6 if kind == "wrench" else 1}
        return implied | {key: value for key, value in data.items() if value is not None or key not in implied}

    @pydantic.model_validator(mode="after")
    def _check_against_the_kind(self) -> Self:
        if not self.size:
            raise ValueError(f"a {self.kind} field needs its number of values. Add 'size'")
        if self.rotation and self.kind not in ("pose", "delta_pose"):
            raise ValueError(f"a {self.kind} field has no rotation. Remove 'rotation'")
        if self.rotation and self.size != (size := 3 + ROTATION_SIZE[self.rotation]):
            raise ValueError(f"xyz and a {self.rotation} rotation make {size} values. Correct 'size' or 'rotation'")
        if self.kind == "gripper" and (self.open is None or self.closed is None or self.open == self.closed):
            raise ValueError("a gripper needs two different values. Set 'open' and 'closed'")
        if self.kind != "gripper" and (self.open, self.closed) != (None, None):
            raise ValueError(f"a {self.kind} field is not a gripper. Remove 'open' and 'closed'")
        return self

    @pydantic.model_validator(mode="after")
    def _check_limits(self) -> Self:
        limits = self.limits or Limits()
        size = 3 if self.rotation else self.size
        low = -np.inf if limits.low is None else limits.low
        high = np.inf if limits.high is None else limits.high
        for key, bound in (("low", low), ("high", high)):
            if isinstance(bound, tuple) and len(bound) != size:
                raise KeyProblem("limits", key, problem=f"it has {len(bound)} values. Give one, or {size}")
        if np.greater(low, high).any():
            raise KeyProblem("limits", "low", problem="it is above 'high'. Exchange them")
        if limits.turn and not self.rotation:
            raise KeyProblem("limits", "turn", problem=f"a {self.kind} field has no rotation. Use 'step'")
        return self

    @property
    def stroke(self) -> float:
        """Returns a gripper's signed travel from closed to open, or 0 for any other field."""
        return (self.open or 0) - (self.closed or 0)

    @property
    def encoded_size(self) -> int:
        """Returns the field's size in the model, which sees every pose as xyz and two rotation matrix rows."""
        return 9 if self.kind == "pose" else self.size


class ToneCurve(Schema):
    """Maps a 16-bit camera's values to 8 bits, in training and on the robot alike."""

    black: int = pydantic.Field(default=0, ge=0, lt=2**16)
    white: int = pydantic.Field(default=2**16 - 1, gt=0, lt=2**16)
    gamma: float = pydantic.Field(default=2.2, ge=0.1, le=10)  # 1 keeps values in proportion.

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.black >= self.white:
            raise KeyProblem("white", problem=f"it must lie above black, {self.black}. Raise it")
        return self

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Converts a uint16 image to uint8. Any other image is returned unchanged."""
        return _tone_table(self)[image] if image.dtype == np.uint16 else image


@functools.cache
def _tone_table(curve: ToneCurve) -> np.ndarray:
    share = np.clip((np.arange(2**16) - curve.black) / (curve.white - curve.black), 0, 1)
    return np.round(255 * share ** (1 / curve.gamma)).astype(np.uint8)


class ClientKeys(Schema):
    """Where the server finds each input in what an existing robot program sends."""

    images: dict[Name, str] = pydantic.Field(default={})
    state: dict[Name, str] | str = "state"  # Each field's key, or that of one vector.
    prompt: str = "prompt"
    steps: pydantic.PositiveInt | None = None  # Steps per action chunk, for a program that needs a fixed number.


class ActionField(Field):
    """A named run of columns in the action."""

    relative_to: Name | None = None
    hold: Name | None = None
    motion: Motion | tuple[Motion, ...] | None = None

    @pydantic.model_validator(mode="after")
    def _check_motion(self) -> Self:
        if self.motion is not None and self.kind not in ("joints", "vector"):
            raise KeyProblem("motion", problem=f"a {self.kind} field's kind says how it moves. Remove the key")
        if isinstance(self.motion, tuple) and len(self.motion) != self.size:
            raise KeyProblem("motion", problem=f"it has {len(self.motion)} values. Give one, or {self.size}")
        return self

    @property
    def holds_by(self) -> str:
        """Returns how the field holds still: `zero`, `last` (repeat the last command), or a state field's name."""
        adds_up = self.kind in ("delta_pose", "velocity") or self.motion in ("step", "velocity")
        return self.hold or ("zero" if adds_up else "last")

    @property
    def declared_motions(self) -> list[Motion | None]:
        """Returns how each column moves the robot, or None for a plain vector that declares nothing about it."""
        if self.motion:
            return list(self.motion) if isinstance(self.motion, tuple) else [self.motion] * self.size
        of_kind: dict[Kind, Motion] = {"delta_pose": "step", "velocity": "velocity", "gripper": "switch"}
        if self.hold == "zero" and self.kind in ("joints", "vector"):
            return ["step"] * self.size
        if self.kind == "vector" and not (self.hold or self.relative_to):
            return [None] * self.size
        return [of_kind.get(self.kind, "target")] * self.size


class Embodiment(Document):
    name: Name
    description: str = ""
    rate_hz: Annotated[Rate, pydantic.BeforeValidator(_require_rate)]
    cameras: tuple[Name, ...] = ()
    tone_curves: dict[Name, ToneCurve] = pydantic.Field(default={})  # By camera, for those of 16 bits.
    state: tuple[Field, ...] = ()
    action: tuple[ActionField, ...] = pydantic.Field(min_length=1)
    client: ClientKeys | None = None
    gymnasium: Environment | None = None

    @pydantic.model_validator(mode="after")
    def _check_references(self) -> Self:
        state = {field.name: field for field in self.state}
        groups = {
            "cameras": list(self.cameras),
            "state": [field.name for field in self.state],
            "action": [field.name for field in self.action],
        }
        for key, names in groups.items():
            if repeated := [name for name in names if names.count(name) > 1]:
                raise KeyProblem(key, problem=f"'{repeated[0]}' appears twice. Rename or remove one")
        for name in self.tone_curves.keys() - set(self.cameras):
            raise KeyProblem(
                "tone_curves", name, problem=f"the robot has no such camera. {suggest(name, self.cameras)}"
            )
        for owner in ("client", "gymnasium"):
            for key, known in (("images", self.cameras), ("state", state)):
                for name in given if isinstance(given := getattr(getattr(self, owner), key, None), dict) else ():
                    if name not in known:
                        problem = f"the robot has no such input. {suggest(name, known)}"
                        raise KeyProblem(owner, key, name, problem=problem)
        if self.gymnasium and (missing := [name for name in state if name not in self.gymnasium.state]):
            raise KeyProblem("gymnasium", "state", problem=f"'{missing[0]}' is missing. Add its key or slice")
        for each in self.state:
            if each.limits and (each.limits.step or each.limits.turn):
                raise KeyProblem("state", each.name, "limits", problem="a state has only 'low' and 'high'. Use those")
        for field in self.action:
            if field.relative_to:
                self._check_anchor(field, field.relative_to)
            alike = [
                name for name, other in state.items() if (other.size, other.rotation) == (field.size, field.rotation)
            ]
            choices = ["last", *alike] if field.kind == "pose" else ["zero", "last", *alike]
            if field.holds_by not in choices:
                problem = f"'{field.hold}' cannot hold it still. {suggest(field.holds_by, choices)}"
                raise KeyProblem("action", field.name, "hold", problem=problem)
        return self

    def _check_anchor(self, field: ActionField, anchor: str) -> None:
        keys = "action", field.name, "relative_to"
        if field.kind not in ("pose", "joints", "vector"):
            raise KeyProblem(*keys, problem="only a pose, joints or a vector can be relative. Remove the key")
        alike = [each.name for each in self.state if (each.kind, each.encoded_size) == (field.kind, field.encoded_size)]
        if other := next((each for each in self.state if each.name == anchor and anchor not in alike), None):
            sides = f"{other.kind} of {other.size} values, and this field {field.kind} of {field.size}"
            raise KeyProblem(*keys, problem=f"the state's '{anchor}' is {sides}. Make them agree")
        if anchor not in alike:
            what = "pose" if field.kind == "pose" else f"{field.kind} field of {field.size} values named"
            raise KeyProblem(*keys, problem=f"the state has no {what} '{anchor}'. {suggest(anchor, alike)}")

    @property
    def state_columns(self) -> dict[str, slice]:
        return _columns(self.state)

    @property
    def action_columns(self) -> dict[str, slice]:
        return _columns(self.action)

    @property
    def state_size(self) -> int:
        return sum(field.size for field in self.state)

    @property
    def action_size(self) -> int:
        return sum(field.size for field in self.action)

    def is_same(self, other: "Embodiment") -> bool:
        """Returns whether two embodiments agree in everything that training depends on."""
        return self.model_dump(exclude=NOT_TRAINED_ON) == other.model_dump(exclude=NOT_TRAINED_ON)

    def describe(self) -> dict[str, Any]:
        """Returns the name, rate and fields as plain values, for a robot's program."""
        return {
            "embodiment": self.name,
            "rate_hz": self.rate_hz,
            "state": [field.model_dump(mode="json", exclude_none=True) for field in self.state],
            "action": [
                each.model_dump(mode="json", exclude_none=True)
                | {"hold": each.holds_by, "motion": each.declared_motions}
                for each in self.action
            ],
        }

    def misfit(self, described: Mapping[str, Any]) -> str | None:
        """Returns the key that keeps a policy for the `described` robot from driving this one, or None."""

        def forms(robot: Mapping[str, Any], part: str) -> list[tuple[Any, ...]]:
            return [
                tuple(map(each.get, ("name", "size", "rotation", "units", "open", "closed"))) for each in robot[part]
            ]

        own = self.model_dump()
        fits = {
            "rate_hz": described["rate_hz"] == self.rate_hz,
            "action": forms(described, "action") == forms(own, "action"),
            "state": set(forms(described, "state")) <= set(forms(own, "state")),
        }
        return next((key for key in fits if not fits[key]), None)

    def chunk_steps(self, horizon: int) -> int:
        """Returns the action chunk's length: the steps in `CHUNK_SECONDS`, but at most `horizon`."""
        return max(1, min(horizon, round(CHUNK_SECONDS * self.rate_hz)))


def load_embodiment(name: str, *, named_in: Path | None = None) -> Embodiment:
    """Loads a built-in embodiment or a YAML file. A relative path starts at the folder of the file `named_in`."""
    return load_yaml(builtin.find("embodiment", name, named_in=named_in), Embodiment)


def plain_name(text: str) -> str:
    """Turns any text into a valid `Name`, by replacing other characters with underscores."""
    return re.sub(r"^\W|[^\w.-]", "_", text)[:90] or "unnamed"


def _columns(fields: tuple[Field, ...]) -> dict[str, slice]:
    columns = {}
    start = 0
    for field in fields:
        columns[field.name] = slice(start, start + field.size)
        start += field.size
    return columns
