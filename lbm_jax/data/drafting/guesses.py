"""Guesses what a dataset's features are, from their names, shapes and values."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.index import Index
from lbm_jax.data.indexing import MAX_COLUMN_VALUES, is_indexed, is_numbers
from lbm_jax.data.provenance import ImportNote, recorded_rate
from lbm_jax.robot.embodiment import MAX_RATE_HZ

ASSUMED_RATE_HZ = 10

_SAMPLE_FRAMES = 20_000
_BOOKKEEPING = re.compile(r"(^|[/_])index$|timestamp|(^|/)time$|embedding|instruction|reward|success|terminat")
# What only a simulator or the future knows. robomimic's `states` is the whole simulator's.
_NOT_SENSED = re.compile(r"^states$|env(ironment)?_?state|object|goal|depth|(^|/)next[_/]")
_STATE = re.compile(r"^(obs|proprio)|^(?!action).*(state|joint|qpos|qvel|grip|eef|wrench)")
_OF_RLDS = {"is_first", "is_last", "is_terminal", "reward", "discount"}
_WORDS = re.compile(r"instruction|language|prompt|task|text|caption")
_LONGEST_STEP = 2  # Seconds.
_NEAR = 0.25  # Of an action's spread: the distance to a state that it counts as commanding.


@dataclasses.dataclass
class FieldGuess:
    field: dict[str, Any]  # As in an embodiment.
    key: str
    columns: slice | None  # None is the whole feature.
    why: str


class Guesses:
    def __init__(self, index: Index, note: ImportNote | None) -> None:
        self._index, self._note, self._features = index, note, index.split.step_features
        count = int(index.episode_starts[-1])
        self._frames: Int[np.ndarray, " frames"] = np.arange(0, count, -(-count // _SAMPLE_FRAMES))
        self.left_out: dict[str, str] = {}  # The reason for each feature that might have served.

    def rate(self) -> tuple[float, str]:
        if rate := recorded_rate(self._index.split.folder):
            return min(rate, MAX_RATE_HZ), "as the imported dataset states" if self._note else "as it was recorded"
        for key, feature in self._features.items():
            if re.search(r"(^|/)time(stamp)?$", key) and is_numbers(feature) and feature.size == 1:
                times = self._index.column(key)[:_SAMPLE_FRAMES, 0].astype(np.float64)
                step = float(np.median(np.diff(times))) if len(times) > 1 else 0
                for units, factor in (("seconds", 1), ("milliseconds", 1e3)):
                    if 1 / MAX_RATE_HZ <= step / factor <= _LONGEST_STEP:
                        return float(f"{factor / step:.3g}"), f"from '{key}', taken as {units}"
                return ASSUMED_RATE_HZ, f"'{key}' GIVES NO USABLE RATE. Put in the robot's steps per second"
        return ASSUMED_RATE_HZ, "THE DATA DOES NOT SAY. Put in the robot's steps per second"

    def cameras(self) -> dict[str, str]:
        """Each camera's feature, by its name."""
        keys = []
        for key, feature in self._features.items():
            if feature.kind != "image":
                continue
            if not is_indexed(feature) or feature.shape[-1] == 1:
                self.left_out[key] = "no colour picture of 8 bits"
            elif _NOT_SENSED.search(key.lower()):
                self.left_out[key] = "by its name, not something that a robot sees"
            else:
                keys.append(key)
        return {name: key for key, name in _names(keys).items()}

    def language(self) -> list[str]:
        texts = self._index.split.episode_features | self._features
        keys = [key for key, each in texts.items() if each.kind == "text" and is_indexed(each) and _WORDS.search(key)]
        filled = [
            key for key in keys if any(self._index.texts(key)[row].strip() for row in self._index.used_texts(key))
        ]
        return [key for key in filled if re.search("instruction|prompt", key)] or filled[:1]

    def state(self) -> list[FieldGuess]:
        return self._fields([key for key in self._features if _STATE.search(key.lower())])

    def unused(self, used: Collection[str]) -> dict[str, str]:
        """The reason for each feature of the steps."""
        others = (key for key in self._features if key not in {*used, *_OF_RLDS})
        return {key: self.left_out.get(key, "not recognised as an input or an action") for key in others}

    def action(self, state: Sequence[FieldGuess]) -> list[FieldGuess]:
        keys = [key for key in self._features if key.startswith("action")]
        whole = [key for key in keys if key in ("action", "actions") and is_numbers(self._features[key])]
        for key in keys if whole else ():
            if key not in whole:
                self.left_out[key] = f"'{whole[0]}' seems to be the whole action"
        guesses = self._fields(whole[:1] or keys)
        for guess in guesses:
            if anchor := next((each for each in state if self._commands(guess, each)), None):
                guess.field |= dict.fromkeys(("relative_to", "hold"), anchor.field["name"])
                guess.why += f"; it stays near state.{anchor.field['name']}, so it is predicted as a change from there"
            elif guess.field["kind"] != "gripper":
                guess.why += "; taken as targets. For steps or velocities, add hold: zero"
        return guesses

    def _fields(self, keys: Sequence[str]) -> list[FieldGuess]:
        usable = []
        for key in keys:
            if (feature := self._features[key]).kind != "tensor":
                continue
            if not is_numbers(feature):
                self.left_out[key] = f"no vector of 1 to {MAX_COLUMN_VALUES} numbers"
            elif _BOOKKEEPING.search(key.lower()) or (_NOT_SENSED.search(key.lower()) and not key.startswith("action")):
                self.left_out[key] = "by its name, not something that a robot senses or does"
            elif not np.isfinite(self._values(key)).all():
                self.left_out[key] = "most of it is NaN or infinity"
            else:
                usable.append(key)
        guesses = [guess for key, name in _names(usable).items() for guess in self._split(key, name)]
        taken: list[str] = []
        for guess in guesses:
            taken.append(_unique(guess.field["name"], taken))
            guess.field["name"] = taken[-1]
        return guesses

    def _split(self, key: str, name: str) -> Iterator[FieldGuess]:
        """Where the columns have names, a gripper's is a field of its own."""
        values, labels = self._values(key), self._note.column_names.get(key, ()) if self._note else ()
        grippers = ["grip" in label.lower() for label in labels] if len(labels) == values.shape[1] else []
        if len(set(grippers)) < 2:
            field, why = _identify(name, values)
            yield FieldGuess(field, key, None, why)
            return
        edges = [0, *(n for n in range(1, len(labels)) if grippers[n] or grippers[n - 1]), len(labels)]
        for start, end in itertools.pairwise(edges):
            field, why = _identify(plain_name(labels[start]) if grippers[start] else name, values[:, start:end])
            named = f"'{labels[start]}'" + f" to '{labels[end - 1]}'" * (end - start > 1)
            yield FieldGuess(field, key, slice(start, end), f"{named}: {why}")

    def _commands(self, action: FieldGuess, state: FieldGuess) -> bool:
        kinds, sizes = ({each.field[key] for each in (action, state)} for key in ("kind", "size"))
        if kinds not in ({"joints"}, {"vector"}) or len(sizes) > 1:
            return False
        told, sensed = (self._values(each.key)[:, each.columns or slice(None)] for each in (action, state))
        spread = np.ptp(told, axis=0)
        near = np.median(np.abs(told - sensed), axis=0) <= _NEAR * spread
        moving = spread > 0.01 * spread.max()
        follows = ((told - told.mean(axis=0)) * (sensed - sensed.mean(axis=0))).mean(axis=0)
        follows = follows > 0.8 * told.std(axis=0) * sensed.std(axis=0)
        return bool(moving.any() and (near & follows)[moving].mean() >= 0.75)

    def _values(self, key: str) -> Float[np.ndarray, "frames size"]:
        """A few frames that are not finite take another's values. `lbm data check` finds their episodes."""
        values = self._index.column(key)[self._frames].astype(np.float64)
        if (finite := np.isfinite(values).all(axis=1)).mean() > 0.5:
            values[~finite] = values[finite][0]
        return values


def _identify(name: str, values: Float[np.ndarray, "frames size"]) -> tuple[dict[str, Any], str]:
    """A rotation's convention cannot be told from its values, so a pose stays a vector."""
    size, words, low, high = values.shape[1], name.lower(), float(values.min()), float(values.max())
    field: dict[str, Any] = {"name": name, "kind": "vector", "size": size}
    if re.search("vel|effort|torque|current", words) and "wrench" not in words:
        return field, "plain numbers"
    if "grip" in words and size == 1 and (ends := (float(f"{high:.3g}"), float(f"{low:.3g}")))[0] != ends[1]:
        opened, closed = ends[::-1] if "clos" in words else ends
        return field | {"kind": "gripper", "open": opened, "closed": closed}, "by its name; are the ends swapped?"
    if "wrench" in words and size == 6:
        return field | {"kind": "wrench"}, "by its name"
    if re.search("joint|qpos", words) and not re.search("sin|cos", words):
        units = {"units": "rad"} if max(-low, high) < 2.1 * np.pi and "grip" not in words else {}
        return field | {"kind": "joints"} | units, "by its name and range"
    return field, "not identified, so plain numbers"


def _names(keys: Collection[str]) -> Mapping[str, str]:
    """Each key's last part, or more of it where two would be the same."""
    last = [key.rpartition("/")[2] for key in keys]
    names: dict[str, str] = {}
    for key, part in zip(keys, last, strict=True):
        name = plain_name(part if last.count(part) == 1 else key.removeprefix("observation/"))
        names[key] = _unique(name, names.values())
    return names


def plain_name(text: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", text)[:90] or "unnamed"


def _unique(name: str, taken: Collection[str]) -> str:
    return next(each for n in itertools.count(1) if (each := name + f"_{n}" * (n > 1)) not in taken)
