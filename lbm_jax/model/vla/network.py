"""SmolVLA as a network: the VLM reads the images, the instruction and the state, and the expert denoises the chunk."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lbm_jax.model.base import BaseNetwork, MultiplyAdds, by_sample, flow_time
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders import token_ids
from lbm_jax.model.encoders.smolvlm import SmolVlmSpec
from lbm_jax.model.heads import InputHead, OutputHead
from lbm_jax.model.layers.linear import Projection
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.params import count_kernels
from lbm_jax.model.vla.expert import Expert
from lbm_jax.robot.batch import Images, Observation, Proprioception, Text
from lbm_jax.robot.layout import Layout
from lbm_jax.runtime.devices import compute_dtype

TIME_PERIODS = 0.004, 4.0  # The shortest and the longest of the flow time's sinusoids.


class Prefix(NamedTuple):
    """Holds the VLM's reading of an observation: images, words and the state, in that order."""

    body: Proprioception
    keys_values: Float[Array, "2 pairs batch context both"]
    mask: Bool[Array, "batch context"]


class Time(NamedTuple):
    """Holds SmolVLA's flow time, which is 1 at pure noise and 0 at the clean chunk, and its embedding."""

    time: Float[Array, "batch draws 1"]
    embedding: Float[Array, "batch draws width"]


class SmolVla(BaseNetwork):
    """Combines the VLM, the action expert and the heads. Each action step is one token."""

    DENOISER = "expert/pairs"

    def __init__(self, config: ModelConfig, layout: Layout, vlm: SmolVlmSpec, *, rngs: nnx.Rngs) -> None:
        dtype = compute_dtype(config.dtype)
        compute = Compute(dtype, config.scan, config.remat, config.cudnn)
        width = config.width
        self.config = config
        self.image_encoder = vlm
        self.steps = max(each.chunk_steps(config.horizon) for each in layout.embodiments)  # Later ones are padding.
        self.vlm = vlm.build(config.image.size, compute, rngs)
        self.state_in = InputHead(layout.index_map("state"), vlm.decoder.width, config.own_heads, rngs=rngs)
        self.state_bias = nnx.Param(jnp.zeros(vlm.decoder.width))
        self.action_in = InputHead(layout.index_map("action"), width, config.own_heads, rngs=rngs)
        self.action_bias = nnx.Param(jnp.zeros(width))
        self.step_in = Projection(width, width, dtype=dtype, rngs=rngs)
        self.time_in = Projection(width, width, use_bias=False, dtype=dtype, rngs=rngs)
        self.step_out = Projection(width, width, dtype=dtype, rngs=rngs)
        self.expert = Expert(vlm.decoder, width, compute, rngs=rngs)
        # The last feature is always 1, so that each column's bias lies in that column's row.
        self.action_out = OutputHead(layout.index_map("action"), width + 1, config.own_heads, rngs=rngs)

    def encode(self, observation: Observation, text: Text) -> Prefix:
        body = observation.body
        images, positions, seen = self._image_tokens(observation.images)
        words = self.vlm.embed(token_ids.from_features(jnp.where(text.mask[..., None], text.tokens, 0)))
        tokens = jnp.concatenate([images, words], axis=1) * words.shape[-1] ** 0.5
        positions = jnp.concatenate([positions, seen.sum(axis=1, keepdims=True) + jnp.arange(words.shape[1])], axis=1)
        mask = jnp.concatenate([seen, text.mask], axis=1)
        _, keys_values = self.vlm.decode(tokens, positions, mask)

        # No other token attends to the state. With a pass of its own, a frozen VLM needs gradients for it alone.
        state = self.state_in(jnp.where(body.state_mask[:, None], body.state, 0), body.embodiment)
        with_state = jnp.concatenate([mask, jnp.ones((len(mask), 1), bool)], axis=1)
        position = mask.sum(axis=1, keepdims=True)
        _, keys_values = self.vlm.decode(state + self.state_bias[...], position, with_state, keys_values)
        return Prefix(body, self.expert.context_kv(keys_values), with_state)

    def summarise(self, observation: Observation, text: Text) -> Float[Array, "batch features"]:
        """Returns the last layer's keys and values: their mean, and the state's, which has attended to the rest."""
        prefix = self.encode(observation, text)
        tokens = prefix.keys_values[-1, -1]
        return jnp.concatenate([jnp.mean(tokens, axis=1, where=prefix.mask[..., None]), tokens[:, -1]], axis=-1)

    def modulation(self, context: Prefix, level: Float[Array, "batch draws"]) -> Time:
        time = 1 - flow_time(level, self.config.time_shift)[..., None]
        return Time(time, self._embed_time(time))

    def predict(
        self,
        context: Prefix,
        noisy: Float[Array, "batch draws time action"],
        modulation: Time,
        committed: Bool[Array, "batch draws time"],
    ) -> Float[Array, "batch draws time action"]:
        """Predicts the velocity towards noise, and returns the clean action chunk that it implies."""
        body = context.body
        batch, draws, horizon, columns = noisy.shape
        valid = body.chunk_mask[:, None, : self.steps]
        noisy = jnp.where(valid, noisy[:, :, : self.steps], 0)
        is_clean = committed[:, :, : self.steps, None]
        steps = self.action_in(noisy.reshape(batch, -1, columns), body.embodiment) + self.action_bias[...]
        time = jnp.where(is_clean, self._embed_time(jnp.zeros((1, 1)))[0], modulation.embedding[:, :, None])
        x = self.step_out(nnx.silu(self.step_in(steps).reshape(time.shape) + time))
        x = self.expert(x.reshape(batch * draws, self.steps, -1), context.keys_values, context.mask)

        features = jnp.pad(x.reshape(steps.shape), ((0, 0), (0, 0), (0, 1)), constant_values=1)
        velocity = self.action_out(features, body.embodiment).reshape(noisy.shape)
        clean = jnp.where(valid & ~is_clean, noisy - modulation.time[:, :, None] * velocity, noisy)
        return jnp.pad(clean, ((0, 0), (0, 0), (0, horizon - self.steps), (0, 0)))

    def multiply_adds(self, draws: int, encoder_share: float = 1.0) -> MultiplyAdds:
        """Counts as the base class says. The whole VLM is the encoder, and attention within it is left out."""
        config = self.config
        spec = self.expert.spec
        side, _ = self.image_encoder.feature_shape(config.image.size)
        steps = draws * self.steps
        attended = steps * spec.depth * 2 * spec.query_width  # For one more key and value in every layer.
        context = round(encoder_share * count_kernels(self.vlm.layers)) + count_kernels(self.expert.context) + attended
        step = count_kernels(self.expert.pairs, self.step_in, self.step_out) + 2 * self.action_in.columns * config.width
        return MultiplyAdds(
            image=round(encoder_share * self.image_encoder.multiply_adds(config.image.size)) + side**2 * context,
            state=self.state_in.columns * self.vlm.spec.decoder.width + context,
            word=context,
            sample=steps * step + self.steps * attended // 2,
        )

    def _embed_time(self, time: Float[Array, "*batch 1"]) -> Float[Array, "*batch width"]:
        angles = time * (2 * np.pi / np.geomspace(*TIME_PERIODS, self.config.width // 2)).astype(np.float32)
        return self.time_in(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1))

    def _image_tokens(
        self, images: Images
    ) -> tuple[Float[Array, "batch tokens width"], Int[Array, "batch tokens"], Bool[Array, "batch tokens"]]:
        """Returns each sample's image tokens, their positions, and the mask of those that exist.

        Only its positions tell the VLM which camera an image is from. They follow the layout's order of the cameras.
        """
        features = self.image_features(images)
        per_image = features.shape[1] * features.shape[2]
        batch = len(images.place)
        exists = images.place[:, 0] >= 0
        camera = by_sample(images, images.camera.ravel())[:, 0]
        earlier = (exists[:, None] & (camera[:, None] < camera[:, :, None])).sum(axis=2)
        positions = (per_image * earlier[..., None] + jnp.arange(per_image)).reshape(batch, -1)
        seen = jnp.repeat(exists, per_image, axis=1)
        tokens = by_sample(images, features).reshape(*seen.shape, -1)
        return jnp.where(seen[..., None], tokens, 0), positions, seen
