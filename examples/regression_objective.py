"""Plain regression in place of flow matching: one forward pass, and no noise.

lbm train mini --config.mixture=robot.yaml --workdir runs/regression \
    --config.model.objective=examples/regression_objective.py:Regression
lbm eval runs/regression --offline --code examples/regression_objective.py
"""

import jax.numpy as jnp

from lbm_jax import nn


class Regression(nn.Objective):
    def compute_loss(self, network, batch, text, key, *, training=True):
        """Returns each sample's mean absolute error, over the values that were recorded."""
        predicted = predict(network, batch.observation, text)
        scored = batch.observation.body.chunk_mask & batch.recorded[..., None]
        return jnp.abs(predicted - batch.actions).mean(axis=(1, 2), where=scored)

    def sample_actions(self, network, observation, text, start, committed):
        """Keeps the steps that the robot is committed to, and predicts the others."""
        return jnp.where(committed[..., None], start, predict(network, observation, text))


def predict(network, observation, text):
    """Runs the denoiser once, on an empty action chunk. Its second axis is for noise draws, and here has one."""
    context = network.encode(observation, text)
    empty = jnp.zeros(observation.body.chunk_mask.shape)[:, None]
    modulation = network.modulation(context, level=jnp.zeros(empty.shape[:2]))
    return network.predict(context, empty, modulation, committed=jnp.zeros(empty.shape[:3], bool))[:, 0]
