"""Turns instructions into features through a tokenizer and an encoder, whichever runtime computes the encoder."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from lbm_jax.robot.batch import Text

_BATCH = 32


class Loaded(NamedTuple):
    """Holds a tokenizer and its encoder, ready to run."""

    tokenize: Callable[[list[str]], list[list[int]]]  # It cuts a text that is too long.
    forward: Callable[[np.ndarray, np.ndarray], Any]  # From ids and their mask to features.
    lengths: Sequence[int]  # The lengths of a row that `forward` takes, from the shortest.
    # SigLIP was trained on full-length, unmasked padding with this id, and summarises a text at the last position.
    padding: int | None


class BaseTextEncoder(abc.ABC):
    """Embeds instructions. A subclass loads the tokenizer and the encoder."""

    max_tokens: int
    lowers: bool

    @property
    @abc.abstractmethod
    def loaded(self) -> Loaded:
        """Returns the tokenizer and the encoder."""

    def encode(self, texts: Sequence[str]) -> Iterator[Float[np.ndarray, "tokens features"]]:
        """Yields the features of each text's tokens, in float32.

        Empty text has no tokens, and text past `max_tokens` or the encoder's own limit is cut.
        """
        tokenize, forward, lengths, padding = self.loaded
        rows = 1 if len(texts) == 1 else _BATCH
        for start in range(0, len(texts), rows):
            group = [text.lower() if self.lowers else text for text in texts[start : start + rows]]
            tokens = tokenize(group)
            length = next(each for each in lengths if each >= max(map(len, tokens)))
            ids = np.full((rows, length), -1 if padding is None else padding, np.int32)
            for row, sequence in enumerate(tokens):
                ids[row, : len(sequence)] = sequence
            encoded = np.asarray(forward(np.maximum(ids, 0), ids >= 0))
            for row, (text, sequence) in enumerate(zip(group, tokens, strict=True)):
                last = len(sequence) - 1
                yield encoded[row, [*range(last), last if padding is None else -1] if text else []]

    def embed(self, text: str) -> Text:
        """Returns one text as a batch of one, padded to `max_tokens`, in the half precision that training saw."""
        tokens = next(self.encode([text])).astype(np.float16)
        padded = np.pad(tokens, [(0, self.max_tokens - len(tokens)), (0, 0)])
        return Text(padded[None], np.arange(self.max_tokens)[None] < len(tokens))
