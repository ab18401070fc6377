"""The DiT with its encoders and heads, and the choice of a config's network."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from lbm_jax.errors import LbmError
from lbm_jax.io import plugins
from lbm_jax.model import heads
from lbm_jax.model.base import BaseNetwork, MultiplyAdds, by_sample
from lbm_jax.model.config import SMOLVLA, ModelConfig
from lbm_jax.model.dit import DiT
from lbm_jax.model.encoders import token_ids
from lbm_jax.model.encoders.base import ImageEncoder
from lbm_jax.model.encoders.choice import configured_encoder
from lbm_jax.model.encoders.pooling import KeypointPooling, WordPooling, WordTokens
from lbm_jax.model.encoders.smolvlm import SmolVlmSpec
from lbm_jax.model.heads import InputHead, OutputHead
from lbm_jax.model.layers.linear import rms_norm
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.params import Skeleton, Weights, count_kernels
from lbm_jax.model.vla.network import SmolVla
from lbm_jax.robot.batch import Images, Observation, Proprioception, Text
from lbm_jax.robot.layout import Layout
from lbm_jax.runtime.devices import compute_dtype

_AGE_SCALE = 0.3  # The initial standard deviation of the embedding of an earlier observation's age.

_REFERENCE_RATE_HZ = 30.0
_TIME_FREQUENCIES = 8
_VELOCITY_SECONDS = 2.0  # A velocity of 1 covers half of a state's usual range in this time.


class Context(NamedTuple):
    """Holds an encoded observation and instruction."""

    body: Proprioception
    pooled: Float[Array, "batch width"]
    keys_values: Float[Array, "depth batch context both"]
    mask: Bool[Array, "batch context"]


class Modulation(NamedTuple):
    """Holds adaLN's shifts, scales and gates for each block, and the output's shift and scale."""

    blocks: Float[Array, "depth batch draws six_widths"]
    output: Float[Array, "batch draws two_widths"]


class Network(BaseNetwork):
    """Combines the DiT, encoders and heads."""

    DENOISER = "dit"
    WIDE_INPUTS = (
        "dit",
        "modulate",
        "pool_in",
        "pool_out",
        "pooling/modulate",
        "pooling/project",
        "pooling/steer",
        "token_out",
        "velocity_in",
    )

    def __init__(
        self, config: ModelConfig, layout: Layout, text_features: int, encoder: ImageEncoder, *, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        dtype = compute_dtype(config.dtype)
        compute = Compute(dtype, config.scan, config.remat, config.cudnn)
        self.image_encoder = encoder
        width = config.width
        token_width = config.steps_per_token * config.step_width

        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, dtype=dtype, rngs=rngs)

        self.words = WordPooling(text_features, config.text.width, width, dtype, rngs=rngs)
        setattr(self, self.image_encoder.scope, self.image_encoder.build(config.image.size, compute, rngs))
        _, channels = self.image_encoder.feature_shape(config.image.size)
        self.pooling = KeypointPooling(config.image, channels, width, dtype, rngs=rngs)
        self.cameras = nnx.Param(0.3 * rngs.params.normal((max(1, len(layout.cameras)), width)))
        self.state_in = InputHead(layout.index_map("state"), width, config.own_heads, rngs=rngs)
        self.rate_in = linear(1, width)
        self.pool_in = linear(2 * width, 2 * width)
        self.pool_out = linear(2 * width, width)
        self.time_in = linear(2 * _TIME_FREQUENCIES, width)

        self.action_in = InputHead(layout.index_map("action"), config.step_width, config.own_heads, rngs=rngs)
        self.step_flags = linear(2, config.step_width)
        self.token_in = linear(token_width, width)
        self.token_out = linear(width, token_width)
        longest = max(each.chunk_steps(config.horizon) for each in layout.embodiments)
        self.tokens = math.ceil(longest / config.steps_per_token)  # The later ones are padding for every robot.
        self.positions = nnx.Param(0.5 * rngs.params.normal((config.horizon // config.steps_per_token, width)))
        self.dit = DiT(config, compute, rngs=rngs)
        self.modulate = nnx.Linear(width, 2 * width, kernel_init=nnx.initializers.zeros, dtype=dtype, rngs=rngs)
        self.action_out = OutputHead(layout.index_map("action"), config.step_width, config.own_heads, rngs=rngs)
        self.word_tokens = WordTokens(text_features, width, dtype, rngs=rngs) if config.text.token_level else None
        self.ages = nnx.Param(_AGE_SCALE * rngs.params.normal((config.history, width))) if config.history else None
        has_velocity = config.history and config.history_velocity
        self.velocity_in = (
            nnx.Linear(width, 2 * width, use_bias=False, dtype=dtype, rngs=rngs) if has_velocity else None
        )

    def encode(self, observation: Observation, text: Text) -> Context:
        """Encodes the images, states and instruction. Every noise draw and Euler step shares the result."""
        body = observation.body
        instruction = self.words(text)
        images, seen = self._encode_images(observation.images, instruction)
        known = body.frame_mask[..., None] & body.state_mask[:, None]
        values = jnp.where(known, body.state, 0)
        if self.velocity_in is not None:
            values = jnp.where(known, self._with_velocities(values, body.rate_hz), 0)
        states = self.state_in(values, body.embodiment)
        states += self.rate_in(jnp.log(body.rate_hz / _REFERENCE_RATE_HZ)[:, None, None])

        view = images[:, 0].sum(axis=1) / jnp.maximum(seen[:, 0].sum(axis=1, keepdims=True), 1)
        # The instruction stays out. Here it would be noise at first, and training would flatten it to a constant.
        hidden = self.pool_in(jnp.concatenate([view, states[:, 0]], axis=-1))
        if self.velocity_in is not None:
            hidden += self.velocity_in(jnp.where(body.frame_mask[:, 1, None], states[:, 1], 0))
        pooled = self.pool_out(nnx.silu(hidden))
        frames = jnp.concatenate([images, states[:, :, None]], axis=2)
        if self.ages is not None:
            frames += jnp.pad(self.ages[...], ((1, 0), (0, 0)))[:, None]
        present = jnp.concatenate([seen, body.frame_mask[..., None]], axis=2)
        tokens = [frames.reshape(len(frames), -1, frames.shape[-1]), instruction[:, None]]
        mask = [present.reshape(len(frames), -1), text.mask.any(axis=1, keepdims=True)]
        if self.word_tokens is not None:
            tokens = [*tokens, self.word_tokens(text)]
            mask = [*mask, text.mask]
        return Context(
            body, pooled, self.dit.context_kv(jnp.concatenate(tokens, axis=1)), jnp.concatenate(mask, axis=1)
        )

    def summarise(self, observation: Observation, text: Text) -> Float[Array, "batch features"]:
        """Returns the pooled context, and the mean of the tokens' first keys and values, which has the instruction."""
        context = self.encode(observation, text)
        tokens = jnp.mean(context.keys_values[0], axis=1, where=context.mask[..., None])
        return jnp.concatenate([context.pooled, tokens], axis=-1)

    def modulation(self, context: Context, level: Float[Array, "batch draws"]) -> Modulation:
        """Returns adaLN's shifts, scales and gates for each noise `level`, which runs from 0, pure noise, to 1."""
        angles = level[..., None] * jnp.geomspace(1.0, 30.0, _TIME_FREQUENCIES)
        time = self.time_in(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1))
        condition = nnx.silu(context.pooled[:, None] + time)
        blocks = self.dit.modulate(condition.reshape(level.size, -1))
        return Modulation(blocks.reshape(len(blocks), *level.shape, -1), self.modulate(condition))

    def predict(
        self,
        context: Context,
        noisy: Float[Array, "batch draws time action"],
        modulation: Modulation,
        committed: Bool[Array, "batch draws time"],
    ) -> Float[Array, "batch draws time action"]:
        """Predicts the clean action chunk. The `committed` steps of `noisy` are given clean, for real-time chunking."""
        tokens = self.tokens
        horizon = tokens * self.config.steps_per_token
        padding = noisy.shape[2] - horizon
        noisy = noisy[:, :, :horizon]
        committed = committed[:, :, :horizon]
        body = context.body._replace(step_mask=context.body.step_mask[:, :horizon])
        batch, draws = noisy.shape[:2]
        chunks = batch * draws
        valid = body.chunk_mask[:, None]
        exists = jnp.broadcast_to(body.step_mask[:, None], committed.shape)
        steps = self.action_in(jnp.where(valid, noisy, 0).reshape(batch, draws * horizon, -1), body.embodiment)
        flags = self.step_flags(jnp.stack([~exists, committed & exists], axis=-1).astype(steps.dtype))

        pooled = jnp.repeat(context.pooled, draws, axis=0)
        x = self.token_in(steps.reshape(chunks, tokens, -1) + flags.reshape(chunks, tokens, -1))
        x += self.positions[:tokens].astype(x.dtype) + pooled[:, None]
        mask = jnp.concatenate([context.mask, body.step_mask.reshape(batch, tokens, -1).any(axis=-1)], axis=1)
        blocks = modulation.blocks.reshape(self.config.depth, chunks, -1)
        x = self.dit(x, blocks, context.keys_values, jnp.repeat(mask, draws, axis=0))

        shift, scale = jnp.split(modulation.output.reshape(chunks, 1, -1), 2, axis=-1)
        steps = self.token_out(rms_norm(x) * (1 + scale) + shift).reshape(batch, draws * horizon, -1)
        clean = jnp.where(valid, self.action_out(steps, body.embodiment).reshape(noisy.shape), 0)
        return jnp.pad(clean, ((0, 0), (0, 0), (0, padding), (0, 0)))

    def multiply_adds(self, draws: int, encoder_share: float = 1.0) -> MultiplyAdds:
        config = self.config
        blocks = self.dit.blocks
        # Each token of the context is one more key and value for every action token to attend to.
        attended = draws * self.tokens * config.depth * 2 * config.width
        context = count_kernels(blocks.context_kv) + attended
        side, _ = self.image_encoder.feature_shape(config.image.size)
        image = round(encoder_share * self.image_encoder.multiply_adds(config.image.size))
        image += self.pooling.multiply_adds(side**2)
        token = count_kernels(blocks.qkv, blocks.attention_out, blocks.mlp_in, blocks.mlp_out)
        token += count_kernels(self.token_in, self.token_out)
        token += 2 * config.steps_per_token * self.action_in.columns * config.step_width
        chunk = self.tokens * token + count_kernels(blocks.modulate, self.modulate, self.time_in)
        pooled = count_kernels(self.pool_in, self.pool_out, self.velocity_in, self.words.project)
        return MultiplyAdds(
            image=image + config.image.tokens * context,
            state=self.state_in.columns * config.width + context,
            word=count_kernels(self.words.detect, self.word_tokens) + config.text.token_level * context,
            sample=draws * chunk + self.tokens * attended + pooled + context,
        )

    def resize_weights(self, trained: Weights, before: ModelConfig) -> Weights:
        """Adapts weights that were trained with another image size, history or step width to this network's."""
        now = self.config
        weights = super().resize_weights(trained, before)
        rng = np.random.default_rng(0)
        ages = weights.pop(self.AGES, np.zeros((0, now.width), np.float32))[: now.history]
        if now.history:
            added = _AGE_SCALE * rng.standard_normal((now.history - len(ages), now.width), np.float32)
            weights[self.AGES] = np.concatenate([ages, added])
        velocity = weights.pop("velocity_in/kernel", np.zeros((now.width, 2 * now.width), np.float32))
        if self.velocity_in is not None:
            weights["velocity_in/kernel"] = velocity
        if now.step_width > before.step_width:
            weights |= _with_step_features(trained, now.steps_per_token, now.step_width - before.step_width, rng)
        return weights

    def _with_velocities(
        self, states: Float[Array, "batch frames state"], rate_hz: Float[Array, " batch"]
    ) -> Float[Array, "batch frames state"]:
        """Replaces each earlier state by the mean velocity since then. The raw difference is too small to learn."""
        spacing = jnp.maximum(1, jnp.round(self.config.history_seconds * rate_hz)) / rate_hz
        seconds = spacing[:, None, None] * jnp.arange(1, states.shape[1])[:, None]
        # The arcsinh keeps a gripper's jump from drowning an arm's slow move.
        velocities = jnp.arcsinh(_VELOCITY_SECONDS * (states[:, :1] - states[:, 1:]) / seconds)
        return jnp.concatenate([states[:, :1], velocities], axis=1)

    def _encode_images(
        self, images: Images, instruction: Float[Array, "batch width"]
    ) -> tuple[Float[Array, "batch frames tokens width"], Bool[Array, "batch frames tokens"]]:
        """Returns each sample's image tokens, and the mask of those that exist.

        Every gather stays within its shard, so that no image crosses between devices.
        """
        shards = len(images.camera)
        width = instruction.shape[1]
        within_shard = jax.vmap(lambda rows, chosen: rows[chosen])
        text = within_shard(instruction.reshape(shards, -1, width), images.owner).reshape(-1, width)
        packed = self.pooling(self.image_features(images), text, self.cameras[...][images.camera.ravel()])
        tokens = by_sample(images, packed)
        seen = jnp.repeat(images.place >= 0, self.config.image.tokens, axis=2)
        return jnp.where(seen[..., None], tokens.reshape(*seen.shape, width), 0), seen


def make_skeleton(
    config: ModelConfig, layout: Layout, text_features: int, encoder: ImageEncoder | None = None
) -> Skeleton[BaseNetwork]:
    """Returns the config's network without weights. `encoder` is that of the checkpoint that the config names."""
    encoder = (encoder or configured_encoder(config.image)).for_depth(config.depth)
    is_vla = config.network == SMOLVLA
    for role, is_vlm in (("image", isinstance(encoder, SmolVlmSpec)), ("text", text_features == token_ids.FEATURES)):
        if is_vlm and not is_vla:
            raise LbmError(f"model.{role}.encoder: only the VLA takes a SmolVLM2. Use the config {SMOLVLA}.")
        if is_vla and not is_vlm:
            raise LbmError(f"model.{role}.encoder: the network {SMOLVLA} needs a SmolVLM2 checkpoint. Name one.")
    if isinstance(encoder, SmolVlmSpec):
        return Skeleton(lambda rngs: SmolVla(config, layout, encoder, rngs=rngs))
    kind = plugins.load_class("model.network", config.network, Network) if config.network else Network
    return Skeleton(lambda rngs: kind(config, layout, text_features, encoder, rngs=rngs))


def _with_step_features(trained: Weights, steps: int, added: int, rng: np.random.Generator) -> Weights:
    """Returns the weights that change when `step_width` grows by `added` features.

    The heads ignore the added features at first. The tokens mix them at random, so that the heads get gradients.
    """
    widened = ("action_in/", "action_out/", "step_flags/")
    weights = {
        path: np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, added)])
        for path, each in trained.items()
        if path.startswith(widened) and path != f"action_out/{heads.BIAS}"
    }
    for path, axis in (("token_in/kernel", 0), ("token_out/kernel", 1), ("token_out/bias", 0)):
        by_feature = np.moveaxis(trained[path], axis, 0)
        by_step = by_feature.reshape(steps, -1, *by_feature.shape[1:])
        new = by_step.std() * rng.standard_normal((steps, added, *by_feature.shape[1:]), np.float32)
        joined = np.concatenate([by_step, new], axis=1).reshape(-1, *by_feature.shape[1:])
        weights[path] = np.ascontiguousarray(np.moveaxis(joined, 0, axis))
    return weights
