"""T5's encoder (Raffel et al., 2020), for weights saved by transformers. It covers T5, T5 v1.1 and Flan-T5."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lbm_jax.model.weights import Weights

_ACTIVATIONS = {"relu": nnx.relu, "gelu_new": nnx.gelu}


def is_supported(config: Any) -> bool:
    return bool(config.model_type == "t5" and config.dense_act_fn in _ACTIVATIONS)


class _Layer(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        width, inner = config.d_model, config.num_heads * config.d_kv
        self.heads, self.activation = config.num_heads, config.dense_act_fn
        self.attention_norm = nnx.RMSNorm(width, epsilon=config.layer_norm_epsilon, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config.layer_norm_epsilon, rngs=rngs)
        self.query, self.key, self.value = (linear(width, inner) for _ in range(3))
        self.merge = linear(inner, width)
        self.expand, self.contract = linear(width, config.d_ff), linear(config.d_ff, width)
        self.gate = linear(width, config.d_ff) if config.is_gated_act else None

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        bias: Float[Array, "heads length length"],
        mask: Bool[Array, "batch length"],
    ) -> Float[Array, "batch length width"]:
        normed = self.attention_norm(x)
        query, key, value = (
            part(normed).reshape(*mask.shape, self.heads, -1) for part in (self.query, self.key, self.value)
        )
        # T5 does not scale its attention logits.
        attended = jax.nn.dot_product_attention(query, key, value, bias[None], mask[:, None, None], scale=1.0)
        x += self.merge(attended.reshape(*mask.shape, -1))
        normed = self.mlp_norm(x)
        hidden = _ACTIVATIONS[self.activation](self.expand(normed))
        return x + self.contract(hidden * self.gate(normed) if self.gate else hidden)


class T5Encoder(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        """`config` is a transformers `T5Config`."""
        self.buckets, self.max_distance = config.relative_attention_num_buckets, config.relative_attention_max_distance
        self.words = nnx.Embed(config.vocab_size, config.d_model, rngs=rngs)
        self.distances = nnx.Embed(self.buckets, config.num_heads, rngs=rngs)
        self.layers = nnx.List(_Layer(config, rngs) for _ in range(config.num_layers))
        self.norm = nnx.RMSNorm(config.d_model, epsilon=config.layer_norm_epsilon, rngs=rngs)

    def __call__(
        self, ids: Int[Array, "batch length"], mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch length width"]:
        bias = self.distances(jnp.asarray(self._distance_buckets(ids.shape[1]))).transpose(2, 0, 1)
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x, bias, mask)
        return self.norm(x)

    def _distance_buckets(self, length: int) -> Int[np.ndarray, "query key"]:
        """Half the buckets look ahead. In each half, near keys get one each and far ones share on a log scale."""
        ahead = np.arange(length) - np.arange(length)[:, None]
        distance, half, exact = np.abs(ahead), self.buckets // 2, self.buckets // 4
        far = np.log(np.maximum(distance, 1) / exact) / np.log(self.max_distance / exact) * (half - exact)
        coarse = np.minimum(exact + (far + 1e-9).astype(int), half - 1)
        return np.where(distance < exact, distance, coarse) + half * (ahead > 0)


def convert_weights(config: Any, read: Callable[[str], np.ndarray]) -> Weights:
    """`read` gives a tensor by its name in transformers, where matrices are stored output first."""
    weights = {
        "words/embedding": read("shared.weight"),
        "distances/embedding": read("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
        "norm/scale": read("encoder.final_layer_norm.weight"),
    }
    names = {
        "attention_norm/scale": "0.layer_norm",
        "query/kernel": "0.SelfAttention.q",
        "key/kernel": "0.SelfAttention.k",
        "value/kernel": "0.SelfAttention.v",
        "merge/kernel": "0.SelfAttention.o",
        "mlp_norm/scale": "1.layer_norm",
        "expand/kernel": "1.DenseReluDense.wi",
        "contract/kernel": "1.DenseReluDense.wo",
    }
    if config.is_gated_act:
        names |= {"expand/kernel": "1.DenseReluDense.wi_0", "gate/kernel": "1.DenseReluDense.wi_1"}
    for layer in range(config.num_layers):
        for ours, theirs in names.items():
            weights[f"layers/{layer}/{ours}"] = read(f"encoder.block.{layer}.layer.{theirs}.weight").T
    return {path: jnp.asarray(array, jnp.float32) for path, array in weights.items()}
