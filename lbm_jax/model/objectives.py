"""Training objectives: the loss, and how action chunks are sampled. Flow matching is the built-in one.

The network predicts the clean chunk, and the velocity follows as (prediction - x) / (1 - t). Predicting the velocity
itself would force all the noise through the network's width, which a token of several steps far exceeds.

Training and sampling both spread evenly over a `level` from 0 to 1, which `flow_time` crowds towards noise. The steps
of a chunk repeat each other, so a little signal in each already gives the goal away. Only near pure noise does the
network have to look at the images.
"""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from lbm_jax.io import plugins
from lbm_jax.model.base import BaseNetwork, flow_time
from lbm_jax.model.config import FlowConfig, ModelConfig
from lbm_jax.robot.batch import Batch, Observation, Text


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """Defines a loss, and how to sample action chunks from a network trained on it. Both run under `jax.jit`."""

    config: FlowConfig = dataclasses.field(default_factory=FlowConfig)  # The run's `flow` keys, in training only.
    euler_steps: int | None = None  # In place of the network's own number.

    @abc.abstractmethod
    def compute_loss(
        self, network: BaseNetwork, batch: Batch, text: Text, key: PRNGKeyArray, *, training: bool = True
    ) -> Float[Array, " batch"]:
        """Returns each sample's loss. Without `training`, nothing that only regularises is applied.

        A sample's randomness must depend on `key` and its `batch.draw` alone, so that the devices do not change it.
        """

    @abc.abstractmethod
    def sample_actions(
        self,
        network: BaseNetwork,
        observation: Observation,
        text: Text,
        start: Float[Array, "batch time action"],
        committed: Bool[Array, "batch time"],
    ) -> Float[Array, "batch time action"]:
        """Returns an encoded chunk. `start` holds the prefix in its committed steps, and standard noise elsewhere."""


class FlowMatching(Objective):
    """Implements flow matching on straight paths from noise, at time 0, to the action chunk, at time 1."""

    def compute_loss(
        self, network: BaseNetwork, batch: Batch, text: Text, key: PRNGKeyArray, *, training: bool = True
    ) -> Float[Array, " batch"]:
        """Returns each sample's weighted mean error over its noise draws."""
        config = self.config
        body = batch.observation.body
        (_, horizon, width) = batch.actions.shape

        def randomness(place: Array) -> tuple[Array, Array, Array]:
            keys = jax.random.split(jax.random.fold_in(key, place), 3)
            return (
                jax.random.normal(keys[0], (config.draws, horizon, width)),
                jax.random.normal(keys[1], body.state.shape[1:]),
                jax.random.uniform(keys[2], (3, config.draws)),
            )

        noise, state_noise, uniform = jax.vmap(randomness)(batch.draw)
        level = uniform[:, 0]
        time = flow_time(level, network.config.time_shift)
        # The length is drawn without looking at `recorded`: the input must not reveal where the episode ends.
        length = jnp.ceil(uniform[:, 1] * (body.step_mask.sum(axis=1, keepdims=True) - 1))
        committed = jnp.arange(horizon) < jnp.where(uniform[:, 2] < config.prefix_probability, length, 0)[..., None]

        valid = body.chunk_mask[:, None]
        clean = jnp.where(valid, batch.actions[:, None], 0)
        step_time = jnp.where(committed, 1, time[..., None])[..., None]
        if network.config.history_velocity:  # Noise that differed between the frames would drown the velocity.
            state_noise = state_noise[:, :1]
        # An exact state gives the hand's target away once it moves, and the image encoder would then learn little.
        noisy_body = body._replace(state=body.state + training * config.state_noise * state_noise)
        context = network.encode(Observation(noisy_body, batch.observation.images), text)
        noisy = step_time * clean + (1 - step_time) * noise
        predicted = network.predict(context, noisy, network.modulation(context, level), committed)

        scored = batch.recorded[:, None] & body.step_mask[:, None] & ~committed
        squares = jnp.square(predicted - clean)
        if config.huber:
            squares /= (1 + jnp.sqrt(1 + squares / config.huber**2)) / 2  # The pseudo-Huber loss, without cancellation.
        errors = jnp.where(scored, squares.sum(axis=-1), 0).sum(axis=-1)
        errors /= jnp.square(jnp.maximum(1 - time, config.divisor_floor))
        return errors.sum(axis=1) / jnp.maximum(scored.sum(axis=(1, 2)) * body.column_mask.sum(axis=1), 1)

    def sample_actions(
        self,
        network: BaseNetwork,
        observation: Observation,
        text: Text,
        start: Float[Array, "batch time action"],
        committed: Bool[Array, "batch time"],
    ) -> Float[Array, "batch time action"]:
        """Integrates the flow from `start` with Euler steps."""
        context = network.encode(observation, text)
        steps = self.euler_steps or network.config.euler_steps
        every_step = network.modulation(context, jnp.broadcast_to(jnp.arange(steps) / steps, (len(start), steps)))

        def advance(step: Array, x: Array) -> Array:
            modulation = jax.tree.map(
                lambda each: jax.lax.dynamic_slice_in_dim(each, step, 1, each.ndim - 2), every_step
            )
            predicted = network.predict(context, x[:, None], modulation, committed[:, None])[:, 0]
            now, then = flow_time(jnp.stack([step, step + 1]) / steps, network.config.time_shift)
            return jnp.where(committed[..., None], x, x + (predicted - x) * (then - now) / (1 - now))

        return jax.lax.fori_loop(0, steps, advance, jnp.where(observation.body.chunk_mask, start, 0))


def make_objective(model: ModelConfig, flow: FlowConfig | None = None, euler_steps: int | None = None) -> Objective:
    """Returns the objective that `model.objective` names, or else flow matching."""
    kind = plugins.load_class("model.objective", model.objective, Objective) if model.objective else FlowMatching
    objective: Objective = kind(flow or FlowConfig(), euler_steps)
    return objective
