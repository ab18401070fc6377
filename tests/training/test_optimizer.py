import numpy as np
import optax
import pytest

from lbm_jax.training.config import OptimizerConfig
from lbm_jax.training.optimizer import make_optimizer


@pytest.mark.parametrize("size", [1e-1, 2e-3])
def test_muon_evens_out_each_layers_matrix_and_leaves_the_rest_to_adam(size):
    rng = np.random.default_rng(0)
    turns = np.linalg.qr(rng.normal(size=(2, 3, 16, 16)))[0]
    layers = turns[0] * np.geomspace(1, 0.05, 16) @ turns[1] * np.array([1, 0.5, 0.2])[:, None, None]
    gradients = {
        "dit/attention_out/kernel": size * layers.astype("f"),
        "action_out/shared": size * layers[0].astype("f"),
    }
    weights = optax.tree.zeros_like(gradients)
    optimizer = make_optimizer(
        OptimizerConfig(muon=True), optax.constant_schedule(1.0), lambda path: path.endswith("/kernel")
    )
    updates, _ = optimizer.update(gradients, optimizer.init(weights), weights)

    along = -np.einsum("lik,lij,lkj->lk", turns[0], updates["dit/attention_out/kernel"], turns[1])
    assert 0.5 < along.min() < along.max() < 1.1  # An orthogonal update whose entries are 0.2 has 0.8.
    ratios = -updates["action_out/shared"] * np.sign(layers[0])
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-3)
    assert ratios.mean() >= 0.99
