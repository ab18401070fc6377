"""Released policies, with their actions. Commit d229e47 wrote version 1; add one for a new format."""

import json
from pathlib import Path

import numpy as np
import pytest

from lbm_jax import Policy


@pytest.mark.parametrize("version", ["1"])
def test_a_released_policy_gives_the_same_actions(version):
    folder = Path(__file__).with_name("released") / version
    policy, expected = Policy.load(folder), json.loads((folder / "actions.json").read_text())
    assert list(expected) == policy.embodiments
    for name, actions in expected.items():
        observation = policy.example_observation(name) | {"prompt": "stack the cups"}
        image = (np.arange(20 * 30 * 3).reshape(20, 30, 3) ** 2 % 251).astype(np.uint8)
        observation["images"] = dict.fromkeys(observation["images"], image)
        np.testing.assert_allclose(policy.infer(observation, name, seed=1)["actions"], actions, atol=2e-3)
