"""lbm_450m's design, narrow enough to learn the demo's task on a laptop. docs/configs.md explains each key."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("lbm_450m.py")))["get_config"]()
    config.update({"mixture": "sim", "steps": 8000, "batch_size": 32, "log_every": 50, "save_every": 500})
    config.optimizer = ConfigDict({"learning_rate": 2e-3})
    config.flow = ConfigDict()
    config.augment = ConfigDict()
    config.model.update({"width": 128, "depth": 3, "heads": 4, "step_width": 32, "scan": False})
    config.model.update({"dtype": "float32", "history": 0})  # A history delays learning the words.
    config.model.image.update({"encoder": "", "size": 64, "patch": 8, "channels": 32, "depth": 2, "heads": 1})
    config.model.text.width = 64
    return config
