"""Writes a policy's network, text encoder and tokenizer as the files that `OnnxPolicy` runs."""

import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers, processors

from lbm_jax.errors import LbmError
from lbm_jax.io import atomic
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.text import Model, TextEncoder
from lbm_jax.model.layers.stack import Apart, stacked_kernels
from lbm_jax.model.objectives import make_objective
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.policy.base import BasePolicy, Inputs
from lbm_jax.policy.bundle import Bundle
from lbm_jax.policy.onnx import runtime
from lbm_jax.policy.onnx.graph import Form, Graph, Quantisable, Tensor, WeightFile, to_model
from lbm_jax.policy.onnx.translation import translate
from lbm_jax.robot.batch import Images, Observation, Proprioception, Text
from lbm_jax.runtime import devices

# The export's tokenizer must agree with training's on these.
_PROBES = (
    "put the red cube on the mat",
    "Pick up the 2nd Cup,  then (slowly)\tpour it: don't spill!",
    "Déplace le bol/plat, s'il te plaît",
    "把杯子放在桌上",
    "stack one cup on the next, " * 200,
)


def write_onnx(folder: Path, bundle: Bundle, *, quantise: bool, euler_steps: int | None) -> None:
    """Fills the new `folder`. With `quantise`, the large matrices have 8 bits."""
    folder.mkdir()
    encoder = bundle.text_encoder()
    text = encoder.read_model()
    _tokenizer(encoder, text).save(str(folder / runtime.TOKENIZER_FILE), pretty=False)
    _write_text_encoder(folder, text, quantise)
    config = for_export(bundle.manifest.model, euler_steps or bundle.manifest.model.euler_steps)
    skeleton = bundle.manifest.model_copy(update={"model": config}).skeleton()
    write_chunks(folder, skeleton, bundle.weights, _example_inputs(bundle), quantise)
    settings = runtime.Settings(
        text_length=text.lengths[-1],
        text_padding=text.padding,
        lowers=encoder.lowers,
        euler_steps=config.euler_steps,
        quantised=quantise,
        sizes={path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    )
    atomic.write_json(folder / runtime.SETTINGS_FILE, settings.model_dump(mode="json"))


def for_export(config: ModelConfig, euler_steps: int) -> ModelConfig:
    """Returns the config with the keys that an export computes by. The runtime chooses its own kernels."""
    return config.model_copy(update={"dtype": "float32", "cudnn": False, "remat": "none", "euler_steps": euler_steps})


def _example_inputs(bundle: Bundle) -> list[Inputs]:
    """Returns inputs of every shape that the policy's robots send."""
    shape = 1, bundle.manifest.model.text.max_tokens, bundle.manifest.text_encoder.features
    no_text = Text(np.zeros(shape), np.zeros(shape[:2], bool))
    policy = BasePolicy(bundle.manifest, bundle.codec, lambda prompt: no_text, lambda *inputs: None)
    return list(map(policy.example_inputs, policy.embodiments))


def _write_text_encoder(folder: Path, text: Model, quantise: bool) -> None:
    def encode(weights: Weights, arrays: dict[str, Any]) -> Any:
        return text.skeleton.bind(weights)(arrays["ids"], arrays["mask"])

    form: Form = "int8_weights" if quantise else "float"
    ids = np.zeros((1, text.lengths[-1]), np.int32)
    with (folder / "text.bin").open("wb") as file:
        weights = WeightFile(file, "text.bin")
        model = translate(encode, _by_layer(text.skeleton, text.weights), {"ids": ids, "mask": ids > 0}, weights, form)
    (folder / runtime.TEXT_GRAPH).write_bytes(model.SerializeToString())


def write_chunks(
    folder: Path, skeleton: Skeleton[BaseNetwork], weights: Weights, examples: Sequence[Inputs], quantise: bool
) -> None:
    """Writes a graph that samples an action chunk for each shape among the `examples`."""
    objective = make_objective(skeleton.module.config)

    def sample(weights: Weights, arrays: dict[str, Any]) -> Any:
        body = Proprioception(*(arrays[name] for name in Proprioception._fields))
        images = Images(*(arrays[f"image_{name}"] for name in Images._fields))
        text = Text(arrays["text"], arrays["text_mask"])
        network = skeleton.bind(weights)
        return objective.sample_actions(network, Observation(body, images), text, arrays["start"], arrays["committed"])

    forms: list[Form] = ["int8_weights", "int8"] if quantise else ["float"]
    with (folder / "chunk.bin").open("wb") as file, devices.assuming("gpu"):  # XLA's forms for a CPU are not exported.
        shared = WeightFile(file, "chunk.bin")
        for form in forms:
            for name, inputs in {runtime.graph_name(each, form == "int8"): each for each in examples}.items():
                model = translate(sample, _by_layer(skeleton, weights), runtime.graph_inputs(inputs), shared, form)
                (folder / name).write_bytes(model.SerializeToString())
        if quantise:
            (folder / runtime.OVERFLOW_GRAPH).write_bytes(_overflow_graph(Graph(shared, "int8")))


def _overflow_graph(graph: Graph) -> bytes:
    rows = runtime.OVERFLOW_ROWS
    matrix = np.full(rows.shape[::-1], 127, np.int8)
    exact = rows.astype(np.int32) @ matrix
    given = Tensor("rows", rows.shape, rows.dtype)
    product = graph.add("MatMulInteger", [given, matrix], exact.shape, np.int32)
    return to_model(graph.finish([given], [graph.add("Sub", [product, exact], exact.shape)])).SerializeToString()


def _by_layer(skeleton: Skeleton[Any], weights: Weights) -> Weights:
    """Takes the stacks' kernels apart, so that each matmul has constant weights, which a runtime packs once.

    Only those get 8 bits. They are nearly all of a large model, and its first and last layers are the most sensitive.
    """
    are_stacked = stacked_kernels(skeleton)
    return {
        path: Apart(weights[path].view(Quantisable)) if path in are_stacked else weights[path]
        for path in skeleton.shapes
    }


def _tokenizer(encoder: TextEncoder, text: Model) -> tokenizers.Tokenizer:
    """Returns the tokenizer in a form that needs no transformers."""
    with hub.reading(encoder.pretrained):
        tokenizer = getattr(text.tokenizer, "backend_tokenizer", None) or _from_siglip(text.tokenizer)
        expected = text.tokenizer(list(_PROBES), truncation=True, max_length=text.max_tokens)["input_ids"]
    tokenizer.no_padding()
    tokenizer.enable_truncation(text.max_tokens, direction=text.tokenizer.truncation_side)
    if [tokenizer.encode(each).ids for each in _PROBES] != expected:
        raise LbmError(
            f"--format: the tokenizer of {encoder.pretrained.name} has no exact copy. Export it without the flag."
        )
    return tokenizer


def _from_siglip(original: Any) -> tokenizers.Tokenizer:
    """Converts SigLIP's SentencePiece model. Before it, a text loses its capitals and its punctuation."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from transformers.convert_slow_tokenizer import SpmConverter

    proto = ModelProto.FromString(original.sp_model.serialized_model_proto())
    tokenizer = SpmConverter.build_tokenizer_from_spm_proto(proto, [(each.piece, each.score) for each in proto.pieces])
    steps = [
        *[normalizers.Lowercase()] * original.do_lower_case,
        normalizers.Replace(tokenizers.Regex(f"[{re.escape(string.punctuation)}]"), ""),
        normalizers.Replace(tokenizers.Regex(r"\s+"), " "),
    ]
    tokenizer.normalizer = normalizers.Sequence([*steps, tokenizer.normalizer])
    end = [(original.eos_token, original.eos_token_id)]
    tokenizer.post_processor = processors.TemplateProcessing(["$A", original.eos_token], special_tokens=end)
    return tokenizer
