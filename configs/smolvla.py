"""SmolVLA, from the weights of its vision-language model alone. docs/vla.md describes it."""

from ml_collections import ConfigDict

SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "mixture": "oxe_magic_soup",
            "steps": 200_000,
            "batch_size": 256,
            "microbatch": 16,
            "log_every": 100,
            "save_every": 10_000,
            "save_minutes": 10.0,
            "held_out_batches": 1,
            "optimizer": {
                "muon": False,
                "learning_rate": 1e-4,
                "final_factor": 0.025,
                "warmup_steps": 1000,
                "weight_decay": 0.0,
                "clip_norm": 10.0,
                "freeze_encoder": True,
            },
            # The loss is the velocity's squared error, as SmolVLA's.
            "flow": {"draws": 1, "divisor_floor": 0.001, "huber": 0.0, "state_noise": 0.0},
            "augment": {"shift": 0.0},
            "model": {
                "network": "smolvla",
                "horizon": 50,
                "history": 0,
                "width": 720,
                "depth": 16,
                "dtype": "auto",
                "scan": True,
                "euler_steps": 10,
                "time_shift": 1.0,
                "image": {"encoder": SMOLVLM, "size": 512},
                "text": {"encoder": SMOLVLM, "max_tokens": 48},
            },
        }
    )
