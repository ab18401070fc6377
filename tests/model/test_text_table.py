import types

import numpy as np
import pytest

from lbm_jax.model.encoders import hub, text_cache
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.encoders.text_cache import TextTable


class CountingEncoder:
    """A text's tokens are its digits."""

    lowers = False

    max_tokens, features = 8, 2

    def __init__(self, revision, fail_after=None):
        self.pretrained, self.encoded, self.fail_after = types.SimpleNamespace(revision=revision), 0, fail_after

    def encode(self, texts):
        for text in texts:
            if self.encoded == self.fail_after:
                raise KeyboardInterrupt
            self.encoded += 1
            yield np.array([[int(digit)] * 2 for digit in text]).reshape(-1, 2)


def read_back(table, rows):
    found = table.lookup(np.array(rows))
    return ["".join(str(int(each)) for each in tokens[mask, 0]) for tokens, mask in zip(*found, strict=True)]


def test_training_and_inference_see_the_same_embeddings(t5_folder):
    encoder, texts = TextEncoder(hub.locate(str(t5_folder)), 32), ["", "go", "a longer instruction"]
    table = TextTable.cached(encoder, texts).lookup(np.arange(3))
    assert not table.mask[0].any()
    for row, text in enumerate(texts):
        alone = encoder.embed(text)
        np.testing.assert_allclose(table.tokens[row][table.mask[row]], alone.tokens[alone.mask], atol=2e-3)


def test_a_text_is_embedded_once_whatever_the_mixture_and_again_for_another_encoder():
    encoder, other = CountingEncoder("once"), CountingEncoder("other")
    TextTable.cached(encoder, ["", "12", "345"])
    assert read_back(TextTable.cached(encoder, ["", "6", "345", "12"]), range(4)) == ["", "6", "345", "12"]
    TextTable.cached(other, ["12"])
    assert (encoder.encoded, other.encoded) == (4, 1)


def test_three_hundred_thousand_instructions_are_mapped_and_survive_an_interruption():
    texts = list(map(str, np.random.default_rng(0).permutation(300_000)))
    with pytest.raises(KeyboardInterrupt):
        TextTable.cached(CountingEncoder("many", fail_after=2 * text_cache.SEGMENT_TEXTS + 5), texts)
    table = TextTable.cached(encoder := CountingEncoder("many"), texts)
    assert encoder.encoded == len(texts) - 2 * text_cache.SEGMENT_TEXTS
    assert all(isinstance(segment.base.base, np.memmap) for segment in table.segments)
    assert read_back(table, range(0, len(texts), 97)) == texts[::97]
