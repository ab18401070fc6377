"""The demo's model. It learns the simulated task on a laptop's CPU. docs/configs.md explains each key."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "mixture": "sim",
            "steps": 5000,
            "batch_size": 32,
            "seed": 0,
            "log_every": 50,
            "save_every": 500,
            "optimizer": {"learning_rate": 2e-3},
            # docs/claims.md has the experiments that chose these.
            "flow": {"huber": 0.02, "state_noise": 0.02},
            # Patches alone find coloured cubes, and a CPU takes more steps in the time that a convolution costs.
            "model": {"image": {"convolutions": 0}},
        }
    )
