"""`tiny` for many tasks, or a robot with many joints. docs/claims.md has the experiment that chose these keys."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("tiny.py")))["get_config"]()
    config.update({"steps": 6000, "batch_size": 64})
    config.optimizer.muon = True
    config.flow.state_noise = 0.01
    config.model.step_width = 64  # A step's features must span its action, and `atlas` has 60 columns.
    return config
