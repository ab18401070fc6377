"""Writes t5_reference.json from transformers' own PyTorch T5. In an environment with torch and transformers:

python -m tests.model.make_t5_reference
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support import random_t5

REVISION = "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"
# The last reaches the coarsest bucket of distances.
TEXTS = ["put the red cube on the mat", "Déplace le bol, s'il te plaît!", "stop", "stack one cup on the next, " * 20]
MAX_TOKENS = 140


def embed(name, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    model = transformers.T5EncoderModel.from_pretrained(name, **options).eval()
    results = []
    for text in TEXTS:
        with torch.no_grad():
            tokens = model(**tokenizer(text, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"))[0][0]
        # A few features of a few tokens. Each depends on every token and layer.
        sample = tokens[:: -(-len(tokens) // 5), :: tokens.shape[1] // 8]
        results.append({"tokens": len(tokens), "sample": sample.double().round(decimals=6).tolist()})
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        reference = {
            "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
            "revision": REVISION,
            "max_tokens": MAX_TOKENS,
            "texts": TEXTS,
            "t5-small": embed("google-t5/t5-small", revision=REVISION),
            "random": embed(random_t5.write(Path(folder))),
        }
    Path(__file__).with_name("t5_reference.json").write_text(json.dumps(reference) + "\n")
