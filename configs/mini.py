"""The default recipe, at a size that learns from real data on a laptop. docs/configs.md explains each key."""

from ml_collections import ConfigDict

from lbm_jax.training.config import TrainConfig


def get_config() -> ConfigDict:
    # Every key is there, so that a config which starts from this one can read it. Some take a number or a word.
    config = ConfigDict(TrainConfig(mixture="sim", steps=10_000, batch_size=64).model_dump(), type_safe=False)
    config.model.image.update({"size": 96, "patch": 6, "convolutions": 2, "keypoints": 32})
    return config
