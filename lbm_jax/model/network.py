"""The whole trainable model: it encodes an observation once, then predicts clean chunks from noisy ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from lbm_jax.model.config import ModelConfig
from lbm_jax.model.dit import DiT, normalise
from lbm_jax.model.heads import InputHead, OutputHead
from lbm_jax.model.vision import ConvStem, KeypointPooling
from lbm_jax.model.words import WordPooling
from lbm_jax.robot.batch import Images, Observation, Proprioception, Text
from lbm_jax.robot.layout import Layout

_REFERENCE_RATE_HZ = 30.0
_TIME_FREQUENCIES = 8


class Context(NamedTuple):
    body: Proprioception
    pooled: Float[Array, "batch width"]
    memory: Float[Array, "depth batch context both"]
    mask: Bool[Array, "batch context"]


class Network(nnx.Module):
    """Padding is replaced by zeros on the way in, never multiplied by a mask, so even NaN there changes nothing."""

    def __init__(self, config: ModelConfig, layout: Layout, text_features: int, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width, token_width = config.width, config.steps_per_token * config.step_width

        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, dtype=config.dtype, rngs=rngs)

        self.words = WordPooling(text_features, config.text.width, width, config.dtype, rngs=rngs)
        self.stem = ConvStem(config.image, config.dtype, rngs=rngs)
        self.pooling = KeypointPooling(config.image, width, config.dtype, rngs=rngs)
        self.cameras = nnx.Param(0.3 * rngs.params.normal((max(1, len(layout.cameras)), width)))
        self.state_in = InputHead(layout.index_map("state"), width, rngs=rngs)
        self.rate_in = linear(1, width)
        self.pool_in, self.pool_out = linear(2 * width, 2 * width), linear(2 * width, width)
        self.time_in = linear(2 * _TIME_FREQUENCIES, width)

        self.action_in = InputHead(layout.index_map("action"), config.step_width, rngs=rngs)
        self.step_flags = linear(2, config.step_width)
        self.token_in, self.token_out = linear(token_width, width), linear(width, token_width)
        self.positions = nnx.Param(0.5 * rngs.params.normal((config.horizon // config.steps_per_token, width)))
        self.dit = DiT(config, rngs=rngs)
        self.modulate = nnx.Linear(width, 2 * width, kernel_init=nnx.initializers.zeros, dtype=config.dtype, rngs=rngs)
        self.action_out = OutputHead(layout.index_map("action"), config.step_width, rngs=rngs)

    def encode(self, observation: Observation, text: Text) -> Context:
        body = observation.body
        instruction = self.words(text)
        images, seen = self._encode_images(observation.images, instruction)
        state = self.state_in(jnp.where(body.state_mask, body.state, 0)[:, None], body.embodiment)[:, 0]
        state += self.rate_in(jnp.log(body.rate_hz / _REFERENCE_RATE_HZ)[:, None])

        view = images.sum(axis=1) / jnp.maximum(seen.sum(axis=1, keepdims=True), 1)
        # The instruction stays out. Here it would be noise at first, and training would flatten it to a constant.
        pooled = self.pool_out(nnx.silu(self.pool_in(jnp.concatenate([view, state], axis=-1))))
        tokens = jnp.concatenate([images, state[:, None], instruction[:, None]], axis=1)
        mask = jnp.concatenate([seen, jnp.ones_like(seen[:, :1]), text.mask.any(axis=1, keepdims=True)], axis=1)
        return Context(body, pooled, self.dit.remember(tokens), mask)

    def predict(
        self,
        context: Context,
        noisy: Float[Array, "batch draws time action"],
        level: Float[Array, "batch draws"],
        committed: Bool[Array, "batch draws time"],
    ) -> Float[Array, "batch draws time action"]:
        """The clean chunk. `level` runs from 0, pure noise, to 1; committed steps are given clean."""
        body, (batch, draws, horizon, _) = context.body, noisy.shape
        chunks, tokens = batch * draws, horizon // self.config.steps_per_token
        valid = body.step_mask[:, None, :, None] & body.column_mask[:, None, None, :]
        exists = jnp.broadcast_to(body.step_mask[:, None], committed.shape)
        steps = self.action_in(jnp.where(valid, noisy, 0).reshape(batch, draws * horizon, -1), body.embodiment)
        flags = self.step_flags(jnp.stack([~exists, committed & exists], axis=-1).astype(steps.dtype))

        angles = level.reshape(chunks, 1) * jnp.geomspace(1.0, 30.0, _TIME_FREQUENCIES)
        pooled = jnp.repeat(context.pooled, draws, axis=0)
        condition = nnx.silu(pooled + self.time_in(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)))
        x = self.token_in(steps.reshape(chunks, tokens, -1) + flags.reshape(chunks, tokens, -1))
        x += self.positions[...].astype(x.dtype) + pooled[:, None]
        mask = jnp.concatenate([context.mask, body.step_mask.reshape(batch, tokens, -1).any(axis=-1)], axis=1)
        x = self.dit(x, condition, context.memory, jnp.repeat(mask, draws, axis=0))

        shift, scale = jnp.split(self.modulate(condition)[:, None], 2, axis=-1)
        steps = self.token_out(normalise(x) * (1 + scale) + shift).reshape(batch, draws * horizon, -1)
        return jnp.where(valid, self.action_out(steps, body.embodiment).reshape(noisy.shape), 0)

    def _encode_images(
        self, images: Images, instruction: Float[Array, "batch width"]
    ) -> tuple[Float[Array, "batch tokens width"], Bool[Array, "batch tokens"]]:
        """Every gather stays within its shard, so that no picture crosses between devices."""
        (shards, capacity), (batch, width) = images.camera.shape, instruction.shape
        within_shard = jax.vmap(lambda rows, chosen: rows[chosen])
        text = within_shard(instruction.reshape(shards, -1, width), images.owner).reshape(-1, width)
        features = self.stem(images.pixels.reshape(-1, *images.pixels.shape[2:]))
        packed = self.pooling(features, text, self.cameras[...][images.camera.ravel()])
        places = jnp.maximum(images.place, 0).reshape(shards, -1)
        tokens = within_shard(packed.reshape(shards, capacity, -1), places).reshape(batch, -1, width)
        seen = jnp.repeat(images.place >= 0, self.config.image.tokens, axis=1)
        return jnp.where(seen[..., None], tokens, 0), seen
