"""Writes Push-T's claims from the logs of `lbm eval`. docs/figures.md has the commands that make the logs."""

import argparse
import json
from pathlib import Path

from report import RESULTS

from lbm_jax.evaluation.log import read_log
from lbm_jax.io import atomic

SIDES = "imitation", "practice", "cloning"
KEYS = {"pusht_success": "imitation", "pusht_practice_success": "practice"}


def figures(sides: dict[str, dict]) -> dict[str, float]:
    return {key: sides[side]["outcomes"].count("1") / len(sides[side]["outcomes"]) for key, side in KEYS.items()}


def read_side(folder: Path) -> dict:
    log = read_log(folder)
    (case,) = log.cases
    return {
        "seed": log.protocol.seed,
        "score": round(sum(each.score for each in case.rollouts) / len(case.rollouts), 3),
        "outcomes": "".join(str(int(each.succeeded)) for each in case.rollouts),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SIDES:
        parser.add_argument(name, type=Path)
    sides = {name: read_side(folder) for name, folder in vars(parser.parse_args()).items()}
    atomic.write_json(RESULTS / "pusht.json", {"format_version": 1, "sides": sides})
    claims = json.loads((RESULTS / "claims.json").read_text()) | figures(sides)
    atomic.write_json(RESULTS / "claims.json", dict(sorted(claims.items())))
