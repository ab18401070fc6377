import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lbm_jax.model.layers.linear import Projection


def output_and_gradients(dtype, inputs):
    layer = Projection(inputs.shape[-1], 6, dtype=dtype, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    output, backward = jax.vjp(lambda layer, inputs: layer(inputs).astype(jnp.float32), layer, inputs)
    return jax.tree.leaves((output, backward(jnp.sin(jnp.arange(output.size)).reshape(output.shape))))


@pytest.mark.parametrize("width", [1, 7, 8])
def test_the_processors_bfloat16_product_has_the_gradients_of_the_plain_one(width):
    inputs = np.random.default_rng(0).normal(size=(2, 5, width)).astype("f")
    half, whole = output_and_gradients("bfloat16", inputs), output_and_gradients("float32", inputs)
    for found, expected in zip(half, whole, strict=True):
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
    assert not np.array_equal(half[0], whole[0])
