"""lbm_450m in closed loop on `atlas`, and its fine-tune for `solo` with LoRA. Each has one training seed."""

import large
from lab import Lab
from protocol import learn, open_lab

PRETRAINING = {"steps": 1100, "batch_size": 64, "microbatch": 64, "optimizer.learning_rate": 8e-4, "save_minutes": 25}


def pretrain(lab: Lab) -> str:
    keys = large.PRETRAINING | PRETRAINING | {"mixture": large.source(lab, "atlas")}
    return learn(lab, "lbm_450m", ["train", "lbm_450m"], keys)


if __name__ == "__main__":
    pretrain(open_lab(__doc__))
