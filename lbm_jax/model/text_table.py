"""Instruction embeddings, ragged and in half precision, looked up by row."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float16, Int

from lbm_jax.files import cache
from lbm_jax.model.text_encoder import TextEncoder
from lbm_jax.robot.batch import Text

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class TextTable:
    tokens: Float16[np.ndarray, "all_tokens features"]
    starts: Int[np.ndarray, " rows_plus_one"]
    length: int  # Every lookup is padded to it, so that the model compiles once.

    @classmethod
    def cached(cls, encoder: TextEncoder, texts: Sequence[str]) -> Self:
        def build(folder: Path) -> None:
            lengths = [0]
            with (folder / "tokens.bin").open("wb") as file:
                for tokens in encoder.encode(texts):
                    file.write(tokens.astype(np.float16).tobytes())
                    lengths.append(len(tokens))
                file.write(np.zeros(encoder.features, np.float16).tobytes())  # An empty file cannot be mapped.
            np.save(folder / "starts.npy", np.cumsum(lengths))

        folder = cache.entry("text", [_VERSION, encoder.pretrained.revision, encoder.max_tokens, list(texts)], build)
        tokens = np.asarray(np.memmap(folder / "tokens.bin", np.float16, "r")).reshape(-1, encoder.features)
        starts = np.load(folder / "starts.npy", allow_pickle=False)
        return cls(tokens, starts, max(1, int(np.diff(starts).max())))

    @classmethod
    def of_one(cls, encoder: TextEncoder, text: str) -> Self:
        tokens = next(encoder.encode([text])).astype(np.float16)
        return cls(np.pad(tokens, ((0, 1), (0, 0))), np.array([0, len(tokens)]), encoder.max_tokens)

    def lookup(self, rows: Int[np.ndarray, " batch"]) -> Text:
        places = self.starts[rows, None] + np.arange(self.length)
        mask = places < self.starts[rows + 1, None]
        return Text(self.tokens[np.where(mask, places, -1)], mask)
