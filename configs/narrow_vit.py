"""`tiny` with the large model's kinds of encoder: a ViT, and SigLIP's text tokens."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("tiny.py")))["get_config"]()
    config.model.image.update({"patch": 8, "depth": 2, "heads": 1, "keypoints": 32, "tokens": 8})
    config.model.text.update({"encoder": "google/siglip-base-patch16-224", "token_level": True})
    config.augment.update({"shift": 0.0, "repaint": 0.0})  # They slow a ViT from scratch too much for so short a run.
    return config
