"""`tiny` without augmentation, trained for long enough to learn many tasks. docs/claims.md has its result."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("tiny.py")))["get_config"]()
    config.update({"steps": 6000, "batch_size": 64})
    config.augment.update({"shift": 0.0, "repaint": 0.0})
    return config
