"""`mini` at Atlas's size, with the encoder and schedule of TRI's paper (arXiv 2507.05331)."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

SIGLIP = "google/siglip-base-patch16-224"


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("mini.py")))["get_config"]()
    config.update({"mixture": "lbm_pretrain", "steps": 48_000, "batch_size": 2560, "microbatch": 32})
    config.update({"log_every": 20, "held_out_batches": 1})
    config.update({"save_every": 10_000, "save_minutes": 10.0})  # On a pod, a thousand steps take seconds.
    # Muon's matmuls grow with the cube of the width, and would be 7 TFLOP a step whatever the batch.
    config.optimizer.update({"muon": False, "learning_rate": 3e-4, "weight_decay": 0.01})
    config.optimizer.update({"warmup_steps": 1000, "final_factor": 1.0})
    config.optimizer.base_width = 1024  # A narrower copy, such as `small`, then takes the same learning rate.
    config.flow.draws = 4  # The images cost most of a step, so more draws are nearly free.
    # The shift is that of the paper's crop, from 256 pixels to 224.
    config.augment.update({"shift": 0.07, "brightness": 0.2, "contrast": 0.4, "saturation": 0.2, "hue": 0.05})
    config.model.update({"width": 1024, "depth": 19, "heads": 16, "step_width": 128, "dtype": "auto", "scan": True})
    config.model.history_images = True  # The paper's model sees two observations.
    config.model.remat = "products"  # It keeps a chip's share of the batch within a v5e's memory.
    config.model.image.update({"encoder": SIGLIP, "size": 224, "tokens": 8, "skip": 2})
    # The same ViT-B/16, for --config.model.image.encoder='', which starts it from random weights.
    config.model.image.update({"patch": 16, "channels": 768, "depth": 12, "heads": 12})
    config.model.text.update({"encoder": SIGLIP, "width": 512, "token_level": True})
    return config
