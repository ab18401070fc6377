"""Converts the tensors of LeRobot's SmolVLA into the network's weights."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from lbm_jax.errors import LbmError
from lbm_jax.model import heads
from lbm_jax.model.encoders import hub
from lbm_jax.model.layers.decoder import LLAMA_LAYER
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.model.vla.network import SmolVla

_VLM = "model.vlm_with_expert.vlm."
_EXPERT = "model.vlm_with_expert.lm_expert."
# Only a VLM that writes text needs these two. A VLM whose head is tied to its embeddings stores no head.
_UNUSED = f"{_VLM}lm_head.weight", f"{_VLM}model.text_model.norm.weight"
_CROSS_LAYER = {ours: theirs for ours, theirs in LLAMA_LAYER.items() if ours != "qkv"} | {"query": ["self_attn.q_proj"]}
_CONTEXT = {"key": ["self_attn.k_proj"], "value": ["self_attn.v_proj"]}
_REMEDY = "Copy the whole checkpoint again, or save it anew with a current LeRobot."


def convert_weights(skeleton: Skeleton[SmolVla], names: Collection[str], read: hub.Read, file: Path) -> Weights:
    """Returns all the network's weights from the tensors `names` of `file`, which `read` gives.

    The projections become the shared heads, and the residuals are zero. Raises `LbmError` for a tensor that is
    missing, left over or of the wrong shape.
    """
    left = set(names).difference(_UNUSED)

    def take(name: str) -> np.ndarray:
        if name not in names:
            raise LbmError(f"{file} has no '{name}', which its config.json implies. {_REMEDY}")
        left.discard(name)
        return read(name)

    try:
        weights = _convert(skeleton.module, take)
    except LbmError:
        raise
    except (ValueError, IndexError):  # NumPy cannot join them.
        raise LbmError(f"{file} has tensors whose shapes do not fit each other. {_REMEDY}") from None
    if left:
        raise LbmError(f"{file} has '{min(left)}', for which its config.json has no place. {_REMEDY}")
    residuals = (path for path in skeleton.shapes if path.endswith((heads.RESIDUAL, heads.BIAS)))
    weights |= {path: np.zeros(skeleton.shapes[path], np.float32) for path in residuals}
    if misfit := skeleton.first_misfit(weights):
        raise LbmError(f"{file} has weights for '{misfit}' that do not fit its config.json. {_REMEDY}")
    return weights


def _convert(network: SmolVla, read: hub.Read) -> Weights:
    config = network.config
    vlm = network.vlm.spec.read_weights(lambda name: read(f"{_VLM}model.{name}"), config.image.size)
    layers = [f"{_EXPERT}layers.{number}." for number in range(config.depth)]
    weights = {f"{network.image_encoder.scope}/{path}": each for path, each in vlm.items()}
    weights |= hub.stacked_weights(read, "expert/pairs/causal", layers[::2], LLAMA_LAYER, bias=False)
    weights |= hub.stacked_weights(read, "expert/pairs/cross", layers[1::2], _CROSS_LAYER, bias=False)
    weights |= hub.stacked_weights(read, "expert/context", layers[1::2], _CONTEXT, bias=False)
    weights |= hub.module_weights(read, "expert/norm", [f"{_EXPERT}norm"], bias=False)
    weights |= hub.module_weights(read, "step_out", ["model.action_time_mlp_out"])
    # LeRobot's first layer takes a step's embedding and the time's side by side.
    for_step, for_time = np.split(read("model.action_time_mlp_in.weight").T, 2)
    output = [read("model.action_out_proj.weight"), read("model.action_out_proj.bias")[:, None]]
    return weights | {
        "step_in/kernel": for_step,
        "step_in/bias": read("model.action_time_mlp_in.bias"),
        "time_in/kernel": for_time,
        f"state_in/{heads.SHARED}": read("model.state_proj.weight").T,
        "state_bias": read("model.state_proj.bias"),
        f"action_in/{heads.SHARED}": read("model.action_in_proj.weight").T,
        "action_bias": read("model.action_in_proj.bias"),
        f"action_out/{heads.SHARED}": np.concatenate(output, axis=1),
    }
