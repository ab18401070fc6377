"""Measures how well each held-out measure ranks a run's checkpoints, against their closed-loop scores in Gymnasium.

    lbm train mini --config.mixture=pusht.yaml --config.save_every=1000 --config.keep_every=1000 --workdir runs/pusht
    python -m benchmarks.checkpoint_ranking runs/pusht --robot pusht.yaml --execute-steps 8

All checkpoints get the same starts. Each evaluation's log stays in the run's `evals/`, so a second call costs nothing.
"""

import argparse
import json
import statistics
from collections.abc import Mapping
from pathlib import Path

from scipy import stats

from lbm_jax.evaluation.closed_loop import Effort, evaluate
from lbm_jax.evaluation.log import Protocol, read_log
from lbm_jax.evaluation.results import Result
from lbm_jax.policy.loading import at_step, kept_steps
from lbm_jax.training.logs import METRICS_FILE
from lbm_jax.training.validation import MEASURES, Validations, read_validations


def closed_loop_score(run: Path, step: int, robot: str, protocol: Protocol, episodes: int) -> float:
    """Returns the mean score over the robot's tasks."""
    log = run / "evals" / f"ranking-{step}-seed{protocol.seed}-execute{protocol.execute_steps}-episodes{episodes}"
    if not log.exists():
        effort = Effort(episodes, batch_size=min(episodes, 50))
        evaluate(at_step(str(run), step), protocol, effort, robot_file=robot, out=log, videos=False)
    return statistics.fmean(Result.of(case).score or 0 for case in read_log(log).cases)


def rank(scores: Mapping[int, float], validations: Validations) -> dict[str, dict[str, float]]:
    """Judges each measure, and the rule of taking the last step. A `spearman` of 1 is a perfect ranking."""
    steps = sorted(scores)
    logged = [name for name in MEASURES if all(name in validations[step] for step in steps)]
    candidates = {name: [validations[step][name] for step in steps] for name in logged}
    candidates["last step"] = [-step for step in steps]
    found = {}
    for name, values in candidates.items():
        chosen = steps[values.index(min(values))]
        found[name] = {
            "spearman": -float(stats.spearmanr(values, [scores[step] for step in steps]).statistic),
            "chosen_step": chosen,
            "regret": max(scores.values()) - scores[chosen],
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--robot", required=True, help="a robot's file with a `gymnasium` key")
    parser.add_argument("--episodes", type=int, default=100, help="for each checkpoint")
    parser.add_argument("--execute-steps", type=int)
    parser.add_argument("--seed", type=int, default=1, help="not the one whose starts are reported")
    parser.add_argument("--steps", type=int, nargs="+", help="default: all that are kept")
    arguments = parser.parse_args()

    validations = read_validations(arguments.run / METRICS_FILE)
    steps = [step for step in arguments.steps or kept_steps(arguments.run) if step in validations]
    if len(steps) < 3:
        parser.error(f"{arguments.run} keeps {len(steps)} validated checkpoints. Train with --config.keep_every.")
    protocol = Protocol(seed=arguments.seed, execute_steps=arguments.execute_steps)
    scores = {
        step: closed_loop_score(arguments.run, step, arguments.robot, protocol, arguments.episodes) for step in steps
    }
    checkpoints = [
        {"step": step, "score": score} | {name: validations[step].get(name) for name in MEASURES}
        for step, score in scores.items()
    ]
    print(json.dumps({"checkpoints": checkpoints, "measures": rank(scores, validations)}, indent=2))


if __name__ == "__main__":
    main()
