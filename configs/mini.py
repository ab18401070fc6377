"""The recipe at a size that learns from real data on a laptop. docs/configs.md explains each key."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "mixture": "sim",
            "steps": 2000,
            "batch_size": 64,
            "save_every": 2000,
            "optimizer": {"learning_rate": 2e-3, "muon": True, "ema_decay": 0.999},
            "flow": {"draws": 4, "state_noise": 0.0},
            "augment": {"shift": 0.05},
            "model": {
                "steps_per_token": 4,
                "history": 1,
                "history_images": False,
                "time_shift": 2.0,
                "image": {"size": 96, "patch": 6, "convolutions": 2, "keypoints": 32},
            },
        }
    )
