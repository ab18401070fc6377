"""Checks what a robot sends, so that a mistake is refused by name and never reaches the model."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from lbm_jax.errors import LbmError, suggest
from lbm_jax.robot.codec import RgbImage
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.robot.letterbox import is_placeholder

MAX_PROMPT_CHARACTERS = 10_000


def read_frames(observation: Mapping[str, Any], history: int) -> dict[str, Mapping[str, Any]]:
    """Returns the observation and as many earlier ones as the policy takes, keyed by their names in error messages."""
    earlier = observation.get("history") if history and isinstance(observation, Mapping) else None
    if not isinstance(earlier, Sequence | None):
        raise LbmError("observation['history'] must be a list of earlier observations, the latest first.")
    frames = {f"observation['history'][{number}]": each for number, each in enumerate(list(earlier or ())[:history])}
    return {"observation": observation} | frames


def read_state(name: str, observation: Mapping[str, Any], embodiment: Embodiment) -> Float[np.ndarray, " state"]:
    """Checks an observation's state, and returns it as one vector. `name` is what errors call the observation."""
    given = _part(name, observation, "state")
    parts = [np.zeros(0, np.float32)]
    for field in embodiment.state:
        where = f"{name}['state']['{field.name}']"
        if field.name not in given:
            raise LbmError(f"{where} is missing. {embodiment.name} needs: {', '.join(embodiment.state_columns)}.")
        values = np.atleast_1d(_numbers(where, given[field.name]))
        if values.shape != (field.size,):
            raise LbmError(f"{where} has shape {values.shape}. Give {field.size} values.")
        parts.append(values)
    return np.concatenate(parts)


def read_images(
    name: str, observation: Mapping[str, Any], embodiment: Embodiment, camera_sets: Sequence[Sequence[str]]
) -> dict[str, RgbImage]:
    """Checks and returns the images of the largest of `camera_sets` that is all there. Other cameras are ignored."""
    given = _part(name, observation, "images")
    for camera in given:
        if camera not in embodiment.cameras:
            remedy = suggest(str(camera), embodiment.cameras)
            raise LbmError(f"{name}['images']: {embodiment.name} has no camera '{camera}'. {remedy}")
    complete = [cameras for cameras in camera_sets if set(cameras) <= given.keys()]
    if not complete:
        needed = " or ".join(dict.fromkeys(str(list(cameras)) for cameras in camera_sets))
        raise LbmError(f"{name}['images'] has {list(given)}. {embodiment.name} needs {needed}.")
    try:
        images = {camera: np.asarray(given[camera]) for camera in max(complete, key=len)}
    except ValueError:
        raise LbmError(f"{name}['images'] has uneven rows. Give uint8 RGB, [height, width, 3].") from None
    images |= {
        camera: curve.apply(images[camera]) for camera, curve in embodiment.tone_curves.items() if camera in images
    }
    for camera, image in images.items():
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[-1] != 3 or not image.size:
            raise LbmError(
                f"{name}['images']['{camera}'] is {image.dtype} {image.shape}. Give uint8 RGB, [height, width, 3]."
            )
    return images


def without_placeholders(images: Mapping[str, RgbImage], optional: Collection[str]) -> dict[str, RgbImage]:
    """Drops the all-black images of the `optional` cameras, as training did."""
    return {camera: image for camera, image in images.items() if not (camera in optional and is_placeholder(image))}


def read_prompt(observation: Mapping[str, Any]) -> str:
    """Checks an observation's instruction, and returns it without surrounding whitespace."""
    prompt = observation.get("prompt")
    if not isinstance(prompt, str) or len(prompt) > MAX_PROMPT_CHARACTERS:
        raise LbmError(f"observation['prompt'] must be text of at most {MAX_PROMPT_CHARACTERS} characters; '' is none.")
    return prompt.encode(errors="replace").decode().strip()


def read_prefix(prefix: Any, embodiment: Embodiment, steps: int) -> Float[np.ndarray, "committed action"]:
    """Checks and returns the committed actions of real-time chunking, of which there may be at most `steps`."""
    values = _numbers("prefix", [] if prefix is None else prefix)
    if not values.size:
        return np.zeros((0, embodiment.action_size), np.float32)
    if values.ndim != 2 or values.shape[1] != embodiment.action_size or len(values) > steps:
        raise LbmError(
            f"prefix has shape {values.shape}. Give at most {steps} actions of {embodiment.action_size} values."
        )
    return values


def _part(name: str, observation: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    part = observation.get(key, {}) if isinstance(observation, Mapping) else None
    if not isinstance(part, Mapping):
        raise LbmError(f"{name}['{key}'] must be a dictionary by name. See policy.example_observation().")
    return part


def _numbers(where: str, values: Any) -> Float[np.ndarray, "*shape"]:
    try:
        with np.errstate(over="ignore"):
            numbers = np.asarray(values, np.float32)
    except (TypeError, ValueError):
        raise LbmError(f"{where} is not an array of numbers. Give floats.") from None
    if not np.isfinite(numbers).all():
        raise LbmError(f"{where} has NaN or infinity. Give finite values.")
    return numbers
