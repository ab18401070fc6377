"""Sweeps the learning rate of two blocks of lbm_450m's design at three widths, under `optimizer.base_width`.

It prints the mean training loss of each run's last quarter.
"""

import json

import large
from protocol import open_lab

import lbm_jax

WIDTHS = 64, 256, 1024
RATES = 3e-4, 1e-3, 3e-3, 1e-2
STEPS = 200
HEAD_WIDTH = 64


def main() -> None:
    lab = open_lab(__doc__)
    keys = large.PRETRAINING | {"mixture": lab.folder / large.source(lab, "atlas"), "model.depth": 2}
    keys |= {"steps": STEPS, "log_every": STEPS // 4, "held_out_batches": 0, "model.step_width": 64}
    for width in WIDTHS:
        keys |= {"model.width": width, "model.heads": width // HEAD_WIDTH}
        losses = {}
        for rate in RATES:
            run = lab.folder / f"runs/width_{width}_rate_{rate}"
            lbm_jax.train(lbm_jax.load_config("lbm_450m", keys | {"optimizer.learning_rate": rate}), run)
            lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            losses[rate] = [line["loss"] for line in lines if "loss" in line][-1]
        print(json.dumps({"width": width, "losses": losses}), flush=True)


if __name__ == "__main__":
    main()
