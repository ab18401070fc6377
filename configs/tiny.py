"""`mini` for scripted demonstrations in the simulator, as the demo has them. docs/configs.md explains each key."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("mini.py")))["get_config"]()
    config.update({"steps": 4000, "batch_size": 32, "save_every": 500})
    # A script has one right answer, in which millimetres count. docs/architecture.md has the reasons.
    config.flow.update({"draws": 1, "huber": 0.02, "state_noise": 0.02})
    config.model.time_shift = 8.0
    config.augment.repaint = 0.3
    # Patches alone find coloured cubes, and a CPU takes more steps in the time that a convolution costs.
    config.model.image.update({"size": 64, "patch": 4, "convolutions": 0, "keypoints": 16})
    return config
