"""Turns what an existing robot program sends into the observation that a policy takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lbm_jax.errors import LbmError
from lbm_jax.robot.embodiment import ClientKeys, Embodiment


def adapt(message: Mapping[str, Any], robot: Embodiment, prompt: str | None = None) -> dict[str, Any]:
    """A key that the message lacks is looked for in the policy's own place. `prompt` is for one that has none."""
    keys = robot.client or ClientKeys()
    own = message.get("images", {})
    images = (
        {name: own[name] for name in own if not keys.images or name in robot.cameras} if isinstance(own, dict) else own
    )
    if isinstance(images, dict):
        images |= {name: found for name, key in keys.images.items() if (found := _find(message, key)) is not None}
        images = {name: _channels_last(picture) for name, picture in images.items()}
    text = next((each for each in (_find(message, keys.prompt), message.get("prompt")) if each is not None), prompt)
    if isinstance(text, np.ndarray) and text.size == 1:
        text = text.item()
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return {"images": images, "state": _state(message, robot, keys), "prompt": text, "history": message.get("history")}


def _state(message: Mapping[str, Any], robot: Embodiment, keys: ClientKeys) -> Any:
    own = message.get("state", {})
    if isinstance(keys.state, dict):
        found = {name: each for name, key in keys.state.items() if (each := _find(message, key)) is not None}
        return (own if isinstance(own, dict) else {}) | found
    vector = own if (named := _find(message, keys.state)) is None else named
    if not isinstance(vector, np.ndarray | list):
        return vector
    if len(vector if isinstance(vector, list) or vector.ndim == 1 else ()) != robot.state_size:
        fields = ", ".join(f"{field.name} ({field.size})" for field in robot.state)
        raise LbmError(f"'{keys.state}' must be one vector of {robot.state_size} values: {fields}.")
    return {name: vector[columns] for name, columns in robot.state_columns.items()}


def _find(message: Any, key: str) -> Any:
    """`a/b` is that key, or `b` within `a`."""
    if not isinstance(message, dict):
        return None
    outer, slash, inner = key.partition("/")
    return message.get(key) if key in message or not slash else _find(message.get(outer), inner)


def _channels_last(picture: Any) -> Any:
    is_first = isinstance(picture, np.ndarray) and picture.ndim == 3 and picture.shape[0] == 3 != picture.shape[2]
    return picture.transpose(1, 2, 0) if is_first else picture
