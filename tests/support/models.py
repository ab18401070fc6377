"""A small network over the toy robots, with random weights in place of the zeros that it starts from."""

import dataclasses

import numpy as np

from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.model.network import make_skeleton
from lbm_jax.robot.batch import Text
from lbm_jax.training.config import load_config
from tests.support import toys

TEXT_FEATURES = 6


@dataclasses.dataclass
class ToyModel:
    mixture_path: object
    overrides: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.config = load_config("tiny", toys.SMALL_MODEL | {"flow.prefix_probability": 0.5} | self.overrides)
        model, rng = self.config.model, np.random.default_rng(0)
        self.mixture = open_mixture(str(self.mixture_path))
        self.codec = fit_codec(self.mixture, model.codec_settings)
        self.skeleton = make_skeleton(model, self.codec.layout, TEXT_FEATURES)
        self.weights = {
            path: rng.normal(0, shape[-2] ** -0.5 if path.endswith("kernel") else 0.3, shape).astype("f")
            for path, shape in self.skeleton.shapes.items()
        }
        self._words = rng.normal(size=(100, 5, TEXT_FEATURES)).astype("f")

    def batches(self, shards=1):
        return Batches(self.mixture, self.codec, size=self.config.batch_size, seed=0, shards=shards)

    def text(self, batch):
        """Instructions of none to four tokens."""
        return Text(self._words[batch.instruction], np.arange(5) < batch.instruction[:, None] % 5)
