"""lbm_450m's design at a size for one consumer GPU. docs/configs.md explains each key."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("lbm_450m.py")))["get_config"]()
    config.update({"mixture": "oxe_magic_soup", "steps": 100_000, "batch_size": 64, "log_every": 100})
    config.model.update({"width": 384, "depth": 8, "heads": 6, "step_width": 64})
    config.model.image.size = 160
    return config
