"""A model of `tiny`'s size for many tasks. docs/claims.md has the experiment that chose these keys."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "mixture": "sim",
            "steps": 6000,
            "batch_size": 64,
            "save_every": 500,
            "optimizer": {"learning_rate": 2e-3, "muon": True},
            "flow": {"huber": 0.02, "state_noise": 0.01},
            "model": {"step_width": 64, "image": {"convolutions": 0}},
        }
    )
