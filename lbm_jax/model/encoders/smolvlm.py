"""SmolVLM2 (Marafioti et al., 2025): a SigLIP ViT, a pixel shuffle into few tokens, and a Llama language model."""

import functools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, UInt8
from pydantic import PositiveInt

from lbm_jax.errors import LbmError
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.base import HubEncoder, to_patches
from lbm_jax.model.encoders.hub import Pretrained
from lbm_jax.model.encoders.vit import VitSpec
from lbm_jax.model.layers.decoder import LLAMA_LAYER, DecoderSpec, SelfAttentionLayer
from lbm_jax.model.layers.linear import Projection
from lbm_jax.model.layers.stack import Compute, scan_stack, stack
from lbm_jax.model.params import Skeleton, Weights


class SmolVlmSpec(HubEncoder):
    """Describes the sizes of the vision-language model (VLM)."""

    scope = "vlm"

    vit: VitSpec
    shuffle: PositiveInt  # A square of so many patches a side becomes one token.
    vocabulary: PositiveInt
    decoder: DecoderSpec

    @classmethod
    def from_checkpoint(cls, pretrained: Pretrained, config: dict[str, Any]) -> Self | None:
        if config.get("model_type") != hub.SMOLVLM:
            return None
        with hub.reading(pretrained) as transformers:
            whole = transformers.AutoConfig.from_pretrained(pretrained.folder, trust_remote_code=False)
            text = whole.text_config
            rope = text.rope_parameters
            variant = text.model_type, text.hidden_act, text.attention_bias, text.mlp_bias, rope["rope_type"]
            if variant != ("llama", "silu", False, False, "default"):
                raise hub.unusable(pretrained, "has a text_config that is not a plain Llama's")
            decoder = DecoderSpec(
                width=text.hidden_size,
                depth=text.num_hidden_layers,
                heads=text.num_attention_heads,
                kv_heads=text.num_key_value_heads,
                head_width=text.head_dim,
                hidden=text.intermediate_size,
                epsilon=text.rms_norm_eps,
                rope_base=rope["rope_theta"],
            )
            vit = VitSpec(transformer=hub.tower_spec(whole.vision_config), patch=whole.vision_config.patch_size)
        return cls(vit=vit, shuffle=whole.scale_factor, vocabulary=text.vocab_size, decoder=decoder, filter="padded")

    @property
    def size_multiple(self) -> int:
        return self.vit.patch * self.shuffle

    def for_depth(self, depth: int) -> Self:
        if depth > self.decoder.depth:
            raise LbmError(f"model.depth ({depth}) exceeds the VLM's {self.decoder.depth} language layers. Lower it.")
        return self.model_copy(update={"decoder": self.decoder.model_copy(update={"depth": depth})})

    def build(self, size: int, compute: Compute, rngs: nnx.Rngs) -> "SmolVlm":
        return SmolVlm(self, size, compute, rngs=rngs)

    def feature_shape(self, size: int) -> tuple[int, int]:
        return size // self.size_multiple, self.decoder.width

    def multiply_adds(self, size: int) -> int:
        side, channels = self.vit.feature_shape(size)
        return self.vit.multiply_adds(size) + side**2 * channels * self.decoder.width

    def resize_weights(self, weights: Weights, size: int) -> Weights:
        """Gives each patch the position embedding of the cell that its corner lies in, as SmolVLM does."""
        positions = np.asarray(weights["vit/positions"])
        before = math.isqrt(len(positions))
        after = size // self.vit.patch
        cells = np.arange(after) * before // after
        return weights | {"vit/positions": positions[(cells[:, None] * before + cells).ravel()]}

    def load_weights(self, pretrained: Pretrained, size: int) -> Weights:
        skeleton = Skeleton(functools.partial(self.build, size, Compute()))
        return hub.load_weights(pretrained, skeleton, "model.", functools.partial(self.read_weights, size=size))

    def read_weights(self, read: hub.Read, size: int) -> Weights:
        """Converts the tensors of transformers' `SmolVLMModel`, for images of `size` pixels a side."""
        vit = self.vit.read_weights(lambda name: read(f"vision_model.{name}"))
        layers = [f"text_model.layers.{number}." for number in range(self.decoder.depth)]
        weights = {f"vit/{path}": each for path, each in vit.items()}
        weights |= hub.module_weights(read, "connector", ["connector.modality_projection.proj"], bias=False)
        weights |= hub.stacked_weights(read, "layers", layers, LLAMA_LAYER, bias=False)
        weights["words"] = read("text_model.embed_tokens.weight")
        return self.resize_weights(weights, size)


class SmolVlm(nnx.Module):
    """Maps images to a grid of the language model's tokens. `embed` and `decode` are that model, without its head."""

    def __init__(self, spec: SmolVlmSpec, size: int, compute: Compute, *, rngs: nnx.Rngs) -> None:
        width = spec.decoder.width
        joined = spec.vit.transformer.width * spec.shuffle**2
        self.spec = spec
        self.compute = compute
        self.vit = spec.vit.build(size, compute, rngs)
        self.connector = Projection(joined, width, use_bias=False, dtype=compute.dtype, rngs=rngs)
        self.words = nnx.Param(width**-0.5 * rngs.params.normal((spec.vocabulary, width)))
        self.layers = stack(spec.decoder.depth, functools.partial(SelfAttentionLayer, spec.decoder, compute), rngs)

    def __call__(self, pixels: UInt8[Array, "images size size 3"]) -> Float[Array, "images side side width"]:
        return self.connector(to_patches(self.vit(pixels), self.spec.shuffle))

    def embed(self, ids: Int[Array, "batch length"]) -> Float[Array, "batch length width"]:
        """Returns the embeddings of token ids."""
        return jnp.take(self.words[...], ids, axis=0, mode="clip")

    def decode(
        self,
        x: Float[Array, "batch length width"],
        positions: Int[Array, "#batch length"],
        mask: Bool[Array, "batch keys"],
        earlier: Float[Array, "depth batch earlier both"] | None = None,
    ) -> tuple[Float[Array, "batch length width"], Float[Array, "depth batch keys both"]]:
        """Runs the layers on tokens that attend to each other in both directions, and to the `earlier` ones.

        It returns the last layer's output, and every layer's keys and values: the earlier ones, and then the new.
        """
        rotation = self.spec.decoder.rotation(positions)
        x = x.astype(self.compute.dtype)
        return scan_stack(self.layers, self.compute, lambda layer, x, own: layer(x, rotation, mask, own), x, earlier)
