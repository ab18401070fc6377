"""Atlas's size, with the pretraining recipe of TRI's paper (arXiv 2507.05331). docs/configs.md explains each key."""

from ml_collections import ConfigDict

SIGLIP = "google/siglip-base-patch16-224"


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "mixture": "lbm_pretrain",
            "steps": 48_000,
            "batch_size": 2560,
            "microbatch": 32,
            "seed": 0,
            "log_every": 20,
            "save_every": 10_000,
            "save_minutes": 10.0,  # On a pod, a thousand steps take seconds.
            "held_out_batches": 1,
            "optimizer": {
                "learning_rate": 3e-4,
                "final_factor": 1.0,
                "encoder_factor": 0.1,
                "warmup_steps": 1000,
                "ema_decay": 0.999,
            },
            # The images cost most of a step, so more draws are nearly free.
            "flow": {"draws": 4},
            # The shift is that of the paper's crop, from 256 pixels to 224.
            "augment": {"shift": 0.07, "brightness": 0.2, "contrast": 0.4, "saturation": 0.2, "hue": 0.05},
            "model": {
                "width": 1024,
                "depth": 19,
                "heads": 16,
                "mlp_ratio": 2,  # Every Euler step reads these weights again, and that bounds inference.
                "steps_per_token": 8,
                "step_width": 128,
                "history": 1,
                "dtype": "auto",
                "scan": True,
                "remat": "products",  # Without it, ten samples a chip are too many for a v5e.
                "image": {
                    "encoder": SIGLIP,
                    "size": 224,
                    "keypoints": 32,
                    "tokens": 8,
                    # The same ViT-B/16, for --config.model.image.encoder='', which starts it from random weights.
                    "patch": 16,
                    "channels": 768,
                    "depth": 12,
                    "heads": 12,
                },
                "text": {"encoder": SIGLIP, "width": 512, "token_level": True},
            },
        }
    )
