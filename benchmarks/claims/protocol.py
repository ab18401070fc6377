"""What every experiment has in common: equal tuning, three training seeds, and scenes that no tuning saw."""

import argparse
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from lab import LBM, Lab, at_once

from lbm_jax.evaluation.log import read_log

SEEDS = 0, 1, 2
TUNING_SCENES = 1000  # `lbm eval --seed`.


def open_lab(description: str) -> Lab:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workdir", type=Path, default=Path("runs/claims"), help="default: runs/claims")
    return Lab(parser.parse_args().workdir)


def mixture(lab: Lab, name: str, weights: dict[str, float]) -> str:
    return lab.write(name, {"sources": [{"source": each, "weight": weight} for each, weight in weights.items()]})


def learn(lab: Lab, stem: str, command: Sequence[str], config: Mapping[str, object]) -> str:
    """`command` is that of `lbm train` or `lbm finetune`. Returns the run's folder."""
    config = {"held_out_batches": 0, "save_every": 2000, "keep_last": 1} | dict(config)
    words = [*command, *(f"--config.{key}={value}" for key, value in sorted(config.items()))]
    run = f"runs/{stem}_{_digest(words)}"
    return lab.run(run, *LBM, *words, "--workdir", run)


def play(lab: Lab, run: str, scenes: int, episodes: int, *flags: str) -> dict[str, str]:
    """From the rollouts' log: for each robot and task, a 1 where it did as it was told, and otherwise a 0."""
    command = "eval", run, "--seed", scenes, "--episodes", episodes, *flags, "--no-videos"
    out = f"evals/{Path(run).name}_{scenes}_{_digest(command)}"
    lab.run(out, *LBM, *command, "--out", out, resumes=False)
    return {
        f"{case.embodiment}/{case.task}": "".join(str(int(each.followed)) for each in case.rollouts)
        for case in read_log(lab.folder / out).cases
    }


def _digest(words: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:6]


def rate(outcomes: Mapping[str, str]) -> float:
    return sum(each.count("1") / len(each) for each in outcomes.values()) / len(outcomes)


@dataclasses.dataclass(frozen=True)
class Side:
    """One thing that is measured. `train` takes a candidate and a training seed, and `test` a run, the stage
    (`tuning` or `final`) and the scenes' seed.
    """

    candidates: Sequence[Mapping[str, object]]
    train: Callable[[Mapping[str, object], int], str]
    test: Callable[[str, str, int], dict[str, str]]
    scenes: int = 2000  # Of the final stage. The training seed is added, so that each policy meets other ones.

    def tune(self) -> dict:
        """Chooses the candidate that is best on the tuning scenes, with the first seed."""
        tried = at_once(lambda each: self.test(self.train(each, SEEDS[0]), "tuning", TUNING_SCENES), self.candidates)
        chosen, _ = max(zip(self.candidates, tried, strict=True), key=lambda pair: rate(pair[1]))
        return {
            "tuning": [{"candidate": a, "outcomes": b} for a, b in zip(self.candidates, tried, strict=True)],
            "chosen": chosen,
        }

    def measure(self, tuned: dict | None = None) -> dict:
        """Trains the chosen candidate with each seed. The points of a curve share what one of them has `tuned`."""
        tuned = tuned or self.tune()
        chosen = tuned["chosen"]
        return tuned | {
            "outcomes": at_once(lambda seed: self.test(self.train(chosen, seed), "final", self.scenes + seed), SEEDS)
        }
