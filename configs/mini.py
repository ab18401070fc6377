"""The recipe at a size that learns from real data on a laptop. docs/configs.md explains each key."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "mixture": "sim",
            "steps": 10_000,
            "batch_size": 64,
            "optimizer": {"learning_rate": 2e-3, "muon": True, "ema_decay": 0.999, "weight_decay": 0.1},
            "flow": {"draws": 2, "state_noise": 0.1, "huber": 0.1},
            "augment": {"shift": 0.05},
            "model": {
                "history": 1,
                "history_images": False,
                "time_shift": 2.0,
                "image": {"size": 96, "patch": 6, "convolutions": 2, "keypoints": 32},
            },
        }
    )
