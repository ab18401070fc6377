"""An image encoder of two strided convolutions.

lbm train mini --config.mixture=robot.yaml --workdir runs/strided \
    --config.model.image.encoder=examples/strided_encoder.py:StridedEncoder
lbm eval runs/strided --offline --code examples/strided_encoder.py
"""

from flax import nnx

from lbm_jax import nn


class StridedEncoder(nn.ImageEncoder):
    """It holds only sizes. `build` makes the module that has the weights."""

    channels: int = 32

    def build(self, size, compute, rngs):
        return nnx.Sequential(
            self.standardise,  # From uint8 to floats around zero.
            nnx.Conv(3, self.channels, (4, 4), strides=2, dtype=compute.dtype, rngs=rngs),
            nnx.relu,
            nnx.Conv(self.channels, self.channels, (4, 4), strides=2, dtype=compute.dtype, rngs=rngs),
            nnx.relu,
        )

    def feature_shape(self, size):
        return size // 4, self.channels

    def multiply_adds(self, size):
        return 16 * self.channels * ((size // 2) ** 2 * 3 + (size // 4) ** 2 * self.channels)

    @property
    def size_multiple(self):
        return 4
