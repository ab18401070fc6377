"""Guesses what a dataset's features are, from their names, shapes and values."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from lbm_jax.data.datasets.base import MAX_COLUMN_VALUES
from lbm_jax.data.datasets.image_reader import read_images
from lbm_jax.data.datasets.index import Index
from lbm_jax.robot.embodiment import MAX_RATE_HZ, plain_name
from lbm_jax.robot.motion import SAMPLE_FRAMES, sample_runs
from lbm_jax.tools.init.fields import FieldGuess, Numbers, draft_fields
from lbm_jax.tools.init.labels import unique_name

NO_TEXT = "it is empty"

_BOOKKEEPING = re.compile(r"(^|[/_])index$|timestamp|(^|/)time$|embedding|instruction|reward|success|terminat")
# What only a simulator or the future knows. robomimic's `states` is the whole simulator's.
_SIMULATED = re.compile(r"^states(/|$)|env(ironment)?_?state|keypoint|n_contacts")
_NOT_SENSED = re.compile(rf"{_SIMULATED.pattern}|object|goal|depth|(^|/)next[_/]")
_STATE = re.compile(r"^(obs|proprio)|^(?!action).*(state|joint|qpos|qvel|grip|eef|wrench)")
_OF_RLDS = {"is_first", "is_last", "is_terminal", "reward", "discount"}
_WORDS = re.compile(r"instruction|language|prompt|task|text|caption|remark")
_INSTRUCTION = re.compile(r"instruction|prompt|^language_|remark|task_description_text")
_LONGEST_STEP = 2  # Seconds.


class Guesses:
    """Guesses a dataset's rate, cameras, instructions and fields, and notes why other features are left out."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._features = index.split.step_features
        starts = index.episode_starts
        self._frames, self._runs = sample_runs(starts[:-1], starts[1:], SAMPLE_FRAMES)
        self.split = index.split
        self.left_out = dict(index.split.left_out)  # The reason for each feature that might have served.

    def rate(self) -> tuple[float | None, str]:
        """Returns the rate in Hz if the data gives it, and how it was found or why it was not."""
        if rate := self._index.split.rate_hz:
            return min(rate, MAX_RATE_HZ), "as the dataset states"
        for key, feature in self._features.items():
            if re.search(r"(^|/)time(stamp)?$", key) and feature.is_numbers and feature.size == 1:
                times = self._index.column(key)[:SAMPLE_FRAMES, 0].astype(np.float64)
                step = float(np.median(np.diff(times))) if len(times) > 1 else 0
                for units, factor in (("seconds", 1), ("milliseconds", 1e3)):
                    if 1 / MAX_RATE_HZ <= step / factor <= _LONGEST_STEP:
                        return float(f"{factor / step:.3g}"), f"from '{key}', taken as {units}"
                return None, f"'{key}' gives no usable rate"
        return None, "the data does not give it"

    def cameras(self) -> dict[str, str]:
        """Returns each camera's feature key, by the camera's name."""
        keys = []
        for key, feature in self._features.items():
            if feature.kind != "image" and not feature.is_plainly_an_image:
                continue
            if feature.kind == "image" and (not feature.is_indexed or feature.shape[-1] == 1):
                self.left_out[key] = "no colour image of 8 or 16 bits"
            elif _NOT_SENSED.search(key.lower()):
                self.left_out[key] = "by its name, not something that a robot sees"
            else:
                keys.append(key)
        return {name: key for key, name in _names(keys).items()}

    def language(self) -> list[str]:
        """Returns the keys of the text features that seem to hold instructions."""
        texts = self._index.split.episode_features | self._features
        keys = [key for key, each in texts.items() if each.kind == "text" and each.is_indexed and _WORDS.search(key)]
        filled = [
            key for key in keys if any(self._index.texts(key)[row].strip() for row in self._index.used_texts(key))
        ]
        named = [key for key in filled if _INSTRUCTION.search(key)] or filled[:1]
        by_preference = sorted(named, key=lambda key: not key.startswith("language"))
        # A task's name, such as `PickCube`, means little to a text encoder. Two keys with the same texts are one.
        sentences = {
            self._texts(key): key for key in by_preference[::-1] if any(" " in each for each in self._texts(key))
        }
        chosen = [key for key in named if key in sentences.values()] or named
        self.left_out |= {key: NO_TEXT for key in keys if key not in filled}
        self.left_out |= {key: "other text says the same, or says it better" for key in filled if key not in chosen}
        return chosen

    def tone_curve(self, key: str) -> dict[str, int] | None:
        """Returns a curve for a 16-bit camera, whose white is the top of the bits that a few images use."""
        feature = self._features[key]
        if feature.dtype != "uint16":
            return None
        if feature.kind != "image":
            return {"white": 2**16 - 1}
        images = read_images(self._index.images(key, self._frames[:: -(-len(self._frames) // 16)]))
        return {"white": 2 ** max(8, max(int(pixels.max()) for _, pixels in images).bit_length()) - 1}

    def _texts(self, key: str) -> frozenset[str]:
        texts = self._index.texts(key)
        return frozenset(texts[row].strip() for row in self._index.used_texts(key))

    def fields(self, rate_hz: float | None) -> tuple[list[FieldGuess], list[FieldGuess]]:
        """Returns the guessed fields of the state and of the action. Both are empty if there is no usable action."""
        sensed = self._usable([key for key in self._features if _STATE.search(key.lower())])
        commanded = self._usable(self._action_keys())
        if not commanded:
            return [], []
        state, action = draft_fields(sensed, commanded, self._runs, rate_hz)
        if any(_SIMULATED.search(key.lower()) for key in self._features):
            state = self._without_the_scene(state, action)
        return state, action

    def unused(self, used: Collection[str]) -> dict[str, str]:
        """Returns why each step feature outside `used`, or part of a feature, was left out."""
        others = (key for key in self._features if key not in {*used, *_OF_RLDS})
        reasons = {key: self.left_out.get(key, "not recognised as an input or an action") for key in others}
        return reasons | {key: why for key, why in self.left_out.items() if key not in self._features}

    def _action_keys(self) -> list[str]:
        keys = [key for key in self._features if key.startswith("action")]
        whole = [key for key in keys if key in ("action", "actions") and self._features[key].is_numbers]
        for key in keys if whole else ():
            if key not in whole:
                self.left_out[key] = f"'{whole[0]}' seems to be the whole action"
        return whole[:1] or keys

    def _without_the_scene(self, state: list[FieldGuess], action: Sequence[FieldGuess]) -> list[FieldGuess]:
        """Drops the columns of a simulator's `state` that no action commands, since they are often objects' poses."""
        anchors = {each.field.get("relative_to") for each in action}
        unnamed = {key for key in self._features if key.endswith("state") and not self._column_names(key)}
        mixed = {each.key for each in state if each.field["name"] in anchors} & unnamed
        kept = []
        for each in state:
            if each.columns and each.key in mixed and each.field["name"] not in anchors:
                place = f"{each.key}[{each.columns.start}:{each.columns.stop}]"
                self.left_out[place] = "no action commands it, and the data is a simulator's, so it may be the scene"
            else:
                kept.append(each)
        return kept

    def _usable(self, keys: Sequence[str]) -> list[Numbers]:
        usable = []
        for key in keys:
            if (feature := self._features[key]).kind != "tensor" or feature.is_plainly_an_image:
                continue
            if not feature.is_numbers:
                self.left_out[key] = f"no vector of 1 to {MAX_COLUMN_VALUES} numbers"
            elif _BOOKKEEPING.search(key.lower()) or (_NOT_SENSED.search(key.lower()) and not key.startswith("action")):
                self.left_out[key] = "by its name, not something that a robot senses or does"
            elif not np.isfinite(self._values(key)).all():
                self.left_out[key] = "most of it is NaN or infinity"
            else:
                usable.append(key)
        return [Numbers(key, name, self._column_names(key), self._values(key)) for key, name in _names(usable).items()]

    def _column_names(self, key: str) -> tuple[str, ...]:
        names = self._index.split.column_names.get(key, ())
        return names if len(names) == self._features[key].size else ()

    def _values(self, key: str) -> Float[np.ndarray, "frames size"]:
        """Returns a feature's sampled values. If a minority of frames are not finite, they take another's values.

        `lbm data check` finds those frames' episodes.
        """
        values = self._index.column(key)[self._frames].astype(np.float64)
        if (finite := np.isfinite(values).all(axis=1)).mean() > 0.5:
            values[~finite] = values[finite][0]
        return values


def _names(keys: Collection[str]) -> Mapping[str, str]:
    """Names each key by its last part, or by more of it where two would be the same."""
    last = [key.rpartition("/")[2] for key in keys]
    names: dict[str, str] = {}
    for key, part in zip(keys, last, strict=True):
        name = plain_name(part if last.count(part) == 1 else key.removeprefix("observation/"))
        names[key] = unique_name(name, names.values())
    return names
