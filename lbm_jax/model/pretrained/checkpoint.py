"""Reads a checkpoint that transformers or timm saved, and renames its layers' weights to ours."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pydantic
import safetensors

from lbm_jax.errors import LbmError
from lbm_jax.model.pretrained.hub import WEIGHTS_FILE, Pretrained
from lbm_jax.model.transformer import TransformerSpec
from lbm_jax.model.weights import Skeleton, Weights

Read = Callable[[str], np.ndarray]  # A tensor in float32, by its name.

_TOWER_LAYER = {
    "attention_norm": ["layer_norm1"],
    "attend": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "merge": ["self_attn.out_proj"],
    "mlp_norm": ["layer_norm2"],
    "expand": ["mlp.fc1"],
    "contract": ["mlp.fc2"],
}


def unusable(pretrained: Pretrained, why: str) -> LbmError:
    kinds = "SigLIP, CLIP, DINOv2 or ResNet" if pretrained.role == "image" else "T5, SigLIP or CLIP"
    return LbmError(f"model.{pretrained.role}.encoder: {pretrained.folder} {why}. Use a whole {kinds} checkpoint.")


@contextlib.contextmanager
def reading(pretrained: Pretrained) -> Iterator[Any]:
    """Yields transformers, which takes seconds to import, and turns whatever fails into a short message."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Its notice that PyTorch is absent.
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It warns of token numbers in SigLIP's config that nothing uses.
    try:
        yield transformers
    except LbmError:
        raise
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise unusable(pretrained, f"has the unsupported {first['loc'][0]} {first['input']!r}") from None
    except Exception as error:  # Its configs, its tokenizers and safetensors share no base class.
        raise unusable(pretrained, f"cannot be read ({' '.join(str(error).split())[:160]})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_weights(
    pretrained: Pretrained, skeleton: Skeleton, prefix: str, convert: Callable[[Read], Weights]
) -> Weights:
    """`prefix` is the part's name in a checkpoint of both towers. One that was saved alone may lack it."""
    with reading(pretrained), safetensors.safe_open(pretrained.folder / WEIGHTS_FILE, "numpy") as file:
        start = prefix if any(name.startswith(prefix) for name in file.keys()) else ""  # noqa: SIM118
        weights = convert(lambda name: np.asarray(file.get_tensor(start + name), np.float32))
    if misfit := skeleton.first_misfit(weights):
        raise unusable(pretrained, f"has weights for '{misfit}' that do not fit its config.json")
    return weights


def module_weights(read: Read, ours: str, theirs: list[str], *, bias: bool = True) -> Weights:
    """A norm or a linear layer, or several of those side by side. Their matrices are stored output first."""
    weight = np.concatenate([read(f"{name}.weight") for name in theirs]).T
    weights = {f"{ours}/{'scale' if weight.ndim == 1 else 'kernel'}": weight}
    return weights | ({f"{ours}/bias": np.concatenate([read(f"{name}.bias") for name in theirs])} if bias else {})


def transformer_weights(
    read: Read,
    spec: TransformerSpec,
    last_norm: str,
    layer: str = "encoder.layers.{}.",
    names: Mapping[str, list[str]] = _TOWER_LAYER,
) -> Weights:
    weights = module_weights(read, "transformer/norm", [last_norm], bias=not spec.t5)
    for ours, theirs in names.items():
        layers = [
            module_weights(read, ours, [layer.format(number) + name for name in theirs], bias=not spec.t5)
            for number in range(spec.depth)
        ]
        weights |= {f"transformer/layers/{path}": np.stack([each[path] for each in layers]) for path in layers[0]}
    return weights


def tower_spec(config: Any) -> TransformerSpec:
    """`config` is the text or vision config of SigLIP or CLIP, or has the same keys."""
    return TransformerSpec(
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        head_width=config.hidden_size // config.num_attention_heads,
        hidden=config.intermediate_size,
        activation=config.hidden_act,
        epsilon=config.layer_norm_eps,
    )
