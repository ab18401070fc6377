import jax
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


def test_muon_has_the_state_and_the_updates_of_optaxs_with_which_stored_runs_began():
    rng = np.random.default_rng(0)
    shapes = {"tall/kernel": (2, 24, 8), "wide/kernel": (8, 24), "wide/bias": (24,)}
    weights, gradients = (
        {path: 0.01 * rng.standard_normal(shape, "f") for path, shape in shapes.items()} for _ in range(2)
    )
    axes = {path: optax.contrib.MuonDimensionNumbers(-2, -1) if "kernel" in path else None for path in shapes}
    schedule = optax.constant_schedule(1.0)
    theirs = optax.contrib.muon(
        schedule,
        ns_steps=4,
        preconditioning="aol",
        eps=1e-14,
        consistent_rms=0.2,
        weight_decay=0.1,
        adam_b2=0.95,
        muon_weight_dimension_numbers=axes,
    )
    ours = make_optimizer(OptimizerConfig(), schedule, lambda path: "kernel" in path)
    expected, found = (
        jax.jit(rule.update)(gradients, rule.init(weights), weights)
        for rule in (optax.chain(optax.clip_by_global_norm(1), theirs), ours)
    )
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(one - other) <= 0.03 * np.linalg.norm(other)  # In bfloat16, where the CPU has it.
