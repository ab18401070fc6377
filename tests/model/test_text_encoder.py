import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.model import hub
from lbm_jax.model.text_encoder import TextEncoder
from lbm_jax.model.text_table import TextTable

REFERENCE = json.loads(Path(__file__).with_name("t5_reference.json").read_text())


@pytest.mark.parametrize("checkpoint", ["random", "t5-small"])
def test_it_matches_transformers(checkpoint, t5_folder):
    where = (str(t5_folder),) if checkpoint == "random" else ("google-t5/t5-small", REFERENCE["revision"])
    encoder = TextEncoder(hub.locate(*where), REFERENCE["max_tokens"])
    for tokens, expected in zip(encoder.encode(REFERENCE["texts"]), REFERENCE[checkpoint], strict=True):
        assert len(tokens) == expected["tokens"]
        sample = tokens[:: -(-len(tokens) // 5), :: tokens.shape[1] // 8]
        np.testing.assert_allclose(sample, expected["sample"], atol=1e-4)


def test_training_and_inference_see_the_same_embeddings(t5_folder):
    encoder, texts = TextEncoder(hub.locate(str(t5_folder)), 32), ["", "go", "a longer instruction"]
    table = TextTable.cached(encoder, texts).lookup(np.arange(3))
    assert not table.mask[0].any()
    for row, text in enumerate(texts):
        alone = TextTable.of_one(encoder, text).lookup(np.zeros(1, int))
        np.testing.assert_allclose(table.tokens[row][table.mask[row]], alone.tokens[alone.mask], atol=2e-3)


def test_a_changed_folder_is_not_taken_for_the_one_trained_with(t5_folder, tmp_path):
    folder = shutil.copytree(t5_folder, tmp_path / "copy")
    revision = hub.locate(str(t5_folder)).revision
    assert hub.locate(str(folder), revision).revision == revision
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(LbmError, match="not the one that was trained with"):
        hub.locate(str(folder), revision)


@pytest.mark.parametrize("name", ["my_t5/", "models/my/t5", "./t5", "/absent/t5", "~nobody-here/t5"])
def test_a_mistyped_folder_is_not_taken_for_a_hub_name(name):
    with pytest.raises(LbmError, match="there is no folder"):
        hub.locate(name)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "cut", "cannot be read"),
        ("tokenizer.json", "{", "cannot be read"),
        ("config.json", '{"model_type": "bert"}', "is not a T5 model"),
    ],
)
def test_a_broken_folder_is_refused(t5_folder, tmp_path, file, content, message):
    folder = shutil.copytree(t5_folder, tmp_path / "copy")
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(LbmError, match=message):
        next(TextEncoder(hub.locate(str(folder)), 32).encode(["go"]))
