"""One robot of a policy, as a function from a request's bytes, under the client's own keys, to its answer."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lbm_jax.client import safety, wire
from lbm_jax.client.robot import Robot
from lbm_jax.errors import LbmError
from lbm_jax.policy.base import BasePolicy
from lbm_jax.policy.loading import load_robot
from lbm_jax.robot import letterbox
from lbm_jax.robot.embodiment import ClientKeys, Embodiment

# Takes an observation, its chunk, and the request's seed, committed steps and milliseconds.
Record = Callable[[Mapping[str, Any], np.ndarray, Mapping[str, float]], None]


def adapt(message: Mapping[str, Any], robot: Embodiment, prompt: str | None = None) -> dict[str, Any]:
    """Converts a client's message to a policy's observation, through the robot's `client` keys.

    Where the message lacks such a key, the policy's own key is tried. `prompt` is for a message that has none.
    """
    keys = robot.client or ClientKeys()
    own = message.get("images", {})
    images = (
        {name: own[name] for name in own if not keys.images or name in robot.cameras} if isinstance(own, dict) else own
    )
    if isinstance(images, dict):
        images |= {name: found for name, key in keys.images.items() if (found := _find(message, key)) is not None}
        images = {name: _channels_last(image) for name, image in images.items()}
        for name, curve in robot.tone_curves.items():  # The request log needs them in 8 bits too.
            if isinstance(images.get(name), np.ndarray):
                images[name] = curve.apply(images[name])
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
    """Returns the value of `key` in a message, or None. `a/b` is that very key, or else `b` within `a`."""
    if not isinstance(message, dict):
        return None
    outer, slash, inner = key.partition("/")
    return message.get(key) if key in message or not slash else _find(message.get(outer), inner)


def _channels_last(image: Any) -> Any:
    is_first = isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] == 3 != image.shape[2]
    return image.transpose(1, 2, 0) if is_first else image


class Service:
    """Answers requests for one robot of a policy.

    `robot_file` may have other limits and client keys than the policy was trained with.
    """

    def __init__(
        self,
        policy: BasePolicy,
        embodiment: str | None,
        *,
        robot_file: str | None = None,
        prompt: str | None = None,
    ) -> None:
        if robot_file:
            robot = load_robot(robot_file, embodiment)
            policy = policy.with_robot(robot, robot_file)
            embodiment = robot.name
        self._policy = policy
        self._prompt = prompt
        self.description = policy.describe(embodiment)
        self._max_tokens = policy.manifest.model.text.max_tokens
        self._fields = Robot.of(self.description)
        self.robot = policy.manifest.layout.embodiment(self.description["embodiment"])
        self._bars = policy.manifest.bars.get(self.robot.name, {})
        # For requests that have no seed. With a fixed one, a robot that is stuck would get the same chunk for ever.
        self._seeds = itertools.count()

    def warm_up(self) -> None:
        """Compiles all that a request may need: the text encoder at each length, and a chunk with each history."""
        observation = self._policy.example_observation(self.robot.name)
        for words in range(1, self._max_tokens, 8):
            self._policy.infer(observation | {"prompt": "a " * words, "history": []}, self.robot.name)
        self._policy.infer(observation, self.robot.name)

    def answer(self, content: bytes, record: Record | None = None) -> bytes:
        """Returns the packed action chunk for a packed request, within the robot's limits unless it asks for `raw`."""
        message = wire.unpack(content)
        if not isinstance(message, dict):
            raise LbmError("The message is no map. Send one with the keys images, state and prompt.")
        observation = adapt(message, self.robot, self._prompt)
        safety.check_rotations(self._fields, observation["state"])
        seed = next(self._seeds) if message.get("seed") is None else message["seed"]
        prefix = message.get("prefix")
        start = time.perf_counter()
        actions = self._policy.infer(observation, self.robot.name, seed, prefix=prefix)["actions"]
        timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
        if not np.isfinite(actions).all():
            raise LbmError("The policy's chunk is not finite. Check the state's values and the policy's files.")
        committed = 0 if prefix is None else np.size(prefix) // actions.shape[1]
        if message.get("raw") is not True:  # The client may send the chunk straight to its robot, as openpi's does.
            actions = safety.limit_chunk(self._fields, actions, observation["state"], committed)
            actions = actions[: self.robot.client.steps if self.robot.client else None]
        if record:
            figures = timing | {"seed": seed, "committed": committed}
            record(observation | {"images": self._as_seen(observation["images"])}, actions, figures)
        return wire.pack({"actions": actions, "server_timing": timing})

    def _as_seen(self, images: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Gives the valid images the geometry that the model saw. Those of cameras that it ignored may be anything."""
        return {
            camera: letterbox.as_in_training(image, self._bars.get(camera))
            for camera, image in images.items()
            if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size
        }
