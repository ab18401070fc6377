"""Sweeps the learning rate at three widths, with and without `optimizer.base_width`, and prints the held-out losses.

The model is `mini` with lbm_450m's optimizer and head size, and with two blocks. A second run resumes the first.
"""

import argparse
import json
from pathlib import Path

import lbm_jax

WIDTHS = 64, 256, 1024
RATES = 2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2
HEAD_WIDTH = 64
STEPS = 400
KEYS = {
    "steps": STEPS,
    "save_every": STEPS,
    "batch_size": 32,
    "held_out_batches": 16,
    "optimizer.muon": False,
    "optimizer.weight_decay": 0.01,
    "model.depth": 2,
    "model.dtype": "auto",
    "model.image.size": 48,
}


def held_out_loss(mixture: str, workdir: Path, width: int, rate: float, base_width: int) -> float:
    keys = {"model.width": width, "model.heads": width // HEAD_WIDTH}
    keys |= {"optimizer.learning_rate": rate, "optimizer.base_width": base_width}
    run = workdir / f"width_{width}_base_{base_width}_rate_{rate}"
    lbm_jax.train(lbm_jax.load_config("mini", KEYS | keys | {"mixture": mixture}), run)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [value for line in lines for key, value in line.items() if key.startswith("held_out_loss/")][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", help="a robot's file")
    parser.add_argument("--workdir", type=Path, default=Path("runs/width_rule"))
    arguments = parser.parse_args()
    rows = []
    for width in WIDTHS:
        for base_width in sorted({width, max(WIDTHS)}):
            losses = {
                rate: held_out_loss(arguments.robot, arguments.workdir, width, rate, base_width) for rate in RATES
            }
            rows.append({"width": width, "base_width": base_width, "losses": losses})
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
