"""The frozen text encoder. It runs outside the train step, once for each distinct instruction."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import safetensors
from jaxtyping import Float

from lbm_jax.errors import LbmError
from lbm_jax.files.documents import read_json
from lbm_jax.model import t5
from lbm_jax.model.hub import WEIGHTS_FILE, Pretrained
from lbm_jax.model.weights import Skeleton

_BATCH = 32
_LENGTH_STEP = 16  # Lengths are rounded up to this, so that few shapes are compiled.


class TextEncoder:
    """The weights are loaded on first use: a run whose instructions are all cached never needs them."""

    def __init__(self, pretrained: Pretrained, max_tokens: int) -> None:
        self.pretrained, self.max_tokens = pretrained, max_tokens
        description = read_json(pretrained.folder / "config.json")
        if not isinstance(description, dict) or description.get("model_type") != "t5":
            raise self._unusable("is not a T5 model")
        self.features = int(description.get("d_model", 512))

    def encode(self, texts: Sequence[str]) -> Iterator[Float[np.ndarray, "tokens features"]]:
        """In float32. Empty text has no tokens, and text past `max_tokens` is cut."""
        tokenizer, forward = self._loaded
        rows = 1 if len(texts) == 1 else _BATCH
        for start in range(0, len(texts), rows):
            group = list(texts[start : start + rows])
            tokens = tokenizer(group, truncation=True, max_length=self.max_tokens)["input_ids"]
            ids = np.full((rows, -(-max(map(len, tokens)) // _LENGTH_STEP) * _LENGTH_STEP), -1, np.int32)
            for row, sequence in enumerate(tokens):
                ids[row, : len(sequence)] = sequence
            encoded = np.asarray(forward(np.maximum(ids, 0), ids >= 0))
            for row, text in enumerate(group):
                yield encoded[row, : len(tokens[row]) if text else 0]

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Callable[[np.ndarray, np.ndarray], jax.Array]]:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Its notice that PyTorch is absent.
        import transformers

        folder = self.pretrained.folder
        try:
            config = transformers.T5Config.from_pretrained(folder, local_files_only=True)
            tokenizer = transformers.T5Tokenizer.from_pretrained(folder, local_files_only=True)
            with safetensors.safe_open(folder / WEIGHTS_FILE, "numpy") as file:
                weights = t5.convert_weights(config, file.get_tensor)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise self._unusable(f"cannot be read ({error})") from None
        skeleton = Skeleton(functools.partial(t5.T5Encoder, config))
        if not t5.is_supported(config) or skeleton.first_misfit(weights):
            raise self._unusable("has an activation or weights that T5 and Flan-T5 do not")

        @jax.jit
        def forward(weights: dict[str, jax.Array], ids: jax.Array, mask: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest"):  # The same embeddings on every kind of device.
                return skeleton.bind(weights)(ids, mask)

        return tokenizer, functools.partial(forward, weights)

    def _unusable(self, why: str) -> LbmError:
        return LbmError(f"model.text.encoder: {self.pretrained.folder} {why}. Use a whole copy of a T5 checkpoint.")
