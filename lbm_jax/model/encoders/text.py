"""The frozen text encoders: T5 (Raffel et al., 2020) with v1.1 and Flan, and the text towers of SigLIP and CLIP."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lbm_jax.io.schema import read_json
from lbm_jax.model.encoders import hub, token_ids
from lbm_jax.model.encoders.hub import Pretrained
from lbm_jax.model.encoders.tokens import BaseTextEncoder, Loaded
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.layers.transformer import Transformer, TransformerSpec
from lbm_jax.model.params import Skeleton, Weights

_SIGLIP_1_VOCABULARY = 32_000
_LENGTH_STEP = 16  # Lengths are rounded up to this, so that few shapes are compiled.
_DEFAULT_FEATURES = {"t5": 512, "siglip": 768, "clip": 512}  # A saved config may leave out transformers' defaults.


class T5Encoder(nnx.Module):
    """Encodes token ids with T5's encoder, which has relative position biases."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        """Builds the encoder that `config`, a transformers `T5Config`, describes."""
        self.buckets = config.relative_attention_num_buckets
        self.max_distance = config.relative_attention_max_distance
        self.words = nnx.Embed(config.vocab_size, config.d_model, rngs=rngs)
        self.distances = nnx.Embed(self.buckets, config.num_heads, rngs=rngs)
        self.transformer = Transformer(_spec(config), Compute(), rngs=rngs)

    def __call__(
        self, ids: Int[Array, "batch length"], mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch length width"]:
        bias = self.distances(jnp.asarray(self._distance_buckets(ids.shape[1]))).transpose(2, 0, 1)
        return self.transformer(self.words(ids), mask, bias)

    def _distance_buckets(self, length: int) -> Int[np.ndarray, "query key"]:
        """Returns the relative position bucket of each query and key.

        Half the buckets look ahead. In each half, near keys get one each and far ones share on a log scale.
        """
        ahead = np.arange(length) - np.arange(length)[:, None]
        distance = np.abs(ahead)
        half = self.buckets // 2
        exact = self.buckets // 4
        far = np.log(np.maximum(distance, 1) / exact) / np.log(self.max_distance / exact) * (half - exact)
        coarse = np.minimum(exact + (far + 1e-9).astype(int), half - 1)
        return np.where(distance < exact, distance, coarse) + half * (ahead > 0)


def _t5_weights(config: Any, read: hub.Read) -> Weights:
    names = {
        "attention_norm": ["0.layer_norm"],
        "qkv": [f"0.SelfAttention.{part}" for part in "qkv"],
        "attention_out": ["0.SelfAttention.o"],
        "mlp_norm": ["1.layer_norm"],
        "mlp_in": ["1.DenseReluDense.wi"],
        "mlp_out": ["1.DenseReluDense.wo"],
    }
    if config.is_gated_act:
        names |= {"mlp_in": ["1.DenseReluDense.wi_0"], "gate": ["1.DenseReluDense.wi_1"]}
    layer = "encoder.block.{}.layer."
    return hub.transformer_weights(read, _spec(config), "encoder.final_layer_norm", layer, names) | {
        "words/embedding": read("shared.weight"),
        "distances/embedding": read(layer.format(0) + "0.SelfAttention.relative_attention_bias.weight"),
    }


def _spec(config: Any) -> TransformerSpec:
    return TransformerSpec(
        width=config.d_model,
        depth=config.num_layers,
        heads=config.num_heads,
        head_width=config.d_kv,
        hidden=config.d_ff,
        activation=config.dense_act_fn,
        epsilon=config.layer_norm_epsilon,
        t5=True,
        gated=config.is_gated_act,
    )


class TextTower(nnx.Module):
    """Encodes token ids with the text transformer of SigLIP or CLIP."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        """Builds the tower that `config`, a transformers `SiglipTextConfig` or `CLIPTextConfig`, describes."""
        self.causal = config.model_type.startswith("clip")
        self.words = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((config.max_position_embeddings, config.hidden_size)))
        self.transformer = Transformer(hub.tower_spec(config), Compute(), rngs=rngs)

    def __call__(
        self, ids: Int[Array, "batch length"], mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch length width"]:
        length = ids.shape[1]
        bias = jnp.triu(jnp.full((1, length, length), -1e9), 1) if self.causal else None
        return self.transformer(self.words(ids) + self.positions[:length], mask, bias)


def _tower_weights(config: Any, read: hub.Read) -> Weights:
    return hub.transformer_weights(read, hub.tower_spec(config), "final_layer_norm") | {
        "words/embedding": read("embeddings.token_embedding.weight"),
        "positions": read("embeddings.position_embedding.weight"),
    }


class Model(NamedTuple):
    """Holds a pretrained text model: transformers' tokenizer, and the encoder with its weights."""

    tokenizer: Any
    skeleton: Skeleton[Any]
    weights: Weights
    max_tokens: int  # The configured limit, or the encoder's own if that is lower.
    lengths: list[int]
    padding: int | None


class TextEncoder(BaseTextEncoder):
    """Tokenises and embeds instructions with a frozen, pretrained model.

    The weights are loaded on first use: a run whose instructions are all cached never needs them. For a VLM it only
    tokenises.
    """

    def __init__(self, pretrained: Pretrained, max_tokens: int, fold_case: bool = True) -> None:
        self.pretrained = pretrained
        self.max_tokens = max_tokens
        description = read_json(pretrained.folder / "config.json")
        self._kind = isinstance(description, dict) and str(description.get("model_type")).removesuffix("_text_model")
        if self._kind == hub.SMOLVLM:
            self.features = token_ids.FEATURES
            self.lowers = False
            return
        if not self._kind or self._kind not in _DEFAULT_FEATURES:
            raise hub.unusable(pretrained, "is not a T5, SigLIP or CLIP model")
        tower = description.get("text_config") or description
        width = isinstance(tower, dict) and tower.get(
            "d_model", tower.get("hidden_size", _DEFAULT_FEATURES[self._kind])
        )
        if not width or not isinstance(width, int):
            raise hub.unusable(pretrained, "has no width in its config.json")
        self.features = width
        # SigLIP 2 was trained on lower case, and unlike SigLIP's, its tokenizer does not make it so.
        self.lowers = fold_case and self._kind == "siglip" and tower.get("vocab_size", 0) > _SIGLIP_1_VOCABULARY

    @functools.cached_property
    def loaded(self) -> Loaded:
        tokenizer, skeleton, stored, max_tokens, lengths, padding = self.read_model()
        weights = jax.device_put(stored)

        def tokenize(texts: list[str]) -> list[list[int]]:
            return tokenizer(texts, truncation=True, max_length=max_tokens)["input_ids"]

        # GPUs would share the tuning of its kernels, and wait for processes that never compile it.
        @functools.partial(jax.jit, compiler_options={"xla_gpu_shard_autotuning": False})
        def forward(weights: dict[str, jax.Array], ids: jax.Array, mask: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest"):  # The same embeddings on every kind of device.
                return skeleton.bind(weights)(ids, mask)

        return Loaded(tokenize, functools.partial(forward, weights), lengths, padding)

    def read_model(self) -> Model:
        """Reads the tokenizer and the weights."""
        if self._kind == hub.SMOLVLM:
            return self._read_vlm_tokenizer()
        folder = self.pretrained.folder
        is_t5 = self._kind == "t5"
        with hub.reading(self.pretrained) as transformers:
            whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config = getattr(whole, "text_config", whole)
            kind = transformers.T5Tokenizer if is_t5 else transformers.AutoTokenizer
            tokenizer = kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            skeleton: Skeleton[Any] = Skeleton(functools.partial(T5Encoder if is_t5 else TextTower, config))
        convert = functools.partial(_t5_weights if is_t5 else _tower_weights, config)
        weights = hub.load_weights(self.pretrained, skeleton, "text_model.", convert)
        positions = self.max_tokens + _LENGTH_STEP if is_t5 else config.max_position_embeddings
        max_tokens = min(self.max_tokens, positions)
        if self._kind == "siglip":
            return Model(tokenizer, skeleton, weights, max_tokens, [positions], tokenizer.pad_token_id)
        lengths = [min(each, positions) for each in range(_LENGTH_STEP, max_tokens + _LENGTH_STEP, _LENGTH_STEP)]
        return Model(tokenizer, skeleton, weights, max_tokens, lengths, None)

    def _read_vlm_tokenizer(self) -> Model:
        """Reads a VLM's tokenizer, and makes it end each instruction with a newline, as SmolVLA's do."""
        with hub.reading(self.pretrained) as transformers:
            kind = transformers.TokenizersBackend  # It follows tokenizer.json, which the named class would rebuild.
            tokenizer = kind.from_pretrained(self.pretrained.folder, local_files_only=True, trust_remote_code=False)
            (newline,) = tokenizer.encode("\n", add_special_tokens=False)
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            ["$A", "newline"], special_tokens=[("newline", newline)]
        )
        return Model(tokenizer, Skeleton(token_ids.TokenIds), {}, self.max_tokens, [self.max_tokens], None)
