"""The checkpoints and inputs on which the encoders are compared with PyTorch, and the part that is stored."""

from pathlib import Path

import numpy as np

from tests.support import random_t5, random_towers

FILE = Path(__file__).parents[1] / "model/references.safetensors"
HUB = {
    "t5-small": ("google-t5/t5-small", "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"),
    "siglip-base": ("google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"),
    "dinov2-small": ("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "resnet18": ("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "resnet-50": ("microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"),
}
TEXT_ENCODERS = ["t5", "clip", "siglip", "t5-small", "siglip-base"]
GROUP_NORM = "/group-norm"  # The same weights, with a group norm in place of each batch norm.
# With the side of the image. DINOv2 was trained at 518 pixels, so its position embeddings are interpolated.
IMAGE_ENCODERS = {
    "clip": random_towers.SIZE,
    "siglip": random_towers.SIZE,
    "siglip-base": 224,
    "dinov2-small": 98,
    "resnet18": 100,
    f"resnet18{GROUP_NORM}": 100,
    "resnet-50": 64,
}
# The last reaches T5's coarsest bucket of distances, and is too long for the others.
TEXTS = [
    "put the red cube on the mat",
    "Déplace le bol/plat, s'il te plaît!",
    "stop",
    "stack one cup on the next, " * 20,
]
MAX_TOKENS = 140


def checkpoint(name, folder):
    """A name and a revision. Random checkpoints are written into `folder`."""
    if name in HUB:
        return HUB[name]
    return str(random_t5.write(folder) if name == "t5" else random_towers.write(folder, name)), None


def locate(name, folder, role):
    """Imports late, since the environment that makes the references has no JAX."""
    import pytest

    from lbm_jax import LbmError
    from lbm_jax.model.encoders import hub

    try:
        return hub.locate(*checkpoint(name, folder), role)
    except LbmError as error:
        if name != "siglip-base":  # Some mirrors of the hub lack it. Its random namesake always runs.
            raise
        pytest.skip(str(error))


def image(side):
    """Waves of every size and direction, and some noise."""
    rng, (y, x) = np.random.RandomState(0), np.mgrid[:side, :side] / side
    waves = sum(np.sin(x[..., None] * a + y[..., None] * b + c) for a, b, c in rng.normal(0, 12, (8, 3, 3)))
    return np.clip(128 + 25 * waves + rng.normal(0, 6, waves.shape), 0, 255).astype(np.uint8)


def sample(tokens):
    """A few features of a few tokens, the last among them. Each depends on every layer."""
    return np.ascontiguousarray(tokens[:: -(len(tokens) // 6 + 1), :: max(1, tokens.shape[1] // 32)])
