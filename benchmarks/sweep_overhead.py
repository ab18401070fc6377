"""The seconds of each run of a finished sweep that went into neither its training steps nor its evaluation.

The first step of a run counts as overhead, since any compiling is in it. So the figure errs upwards.
"""

import argparse
import json
import statistics
from pathlib import Path

from lbm_jax.sweep.study import Journal, Study

TARGET_SECONDS = 5


def seconds_in_steps(run: Path) -> float:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    batch_size = json.loads((run / "config.json").read_text())["batch_size"]
    pairs = zip(lines, lines[1:], strict=False)  # noqa: RUF007
    return sum((now["step"] - before["step"]) * batch_size / now["samples_per_second"] for before, now in pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workdir", type=Path, help="of a sweep that one process ran unbroken, with no pruning or fine-tune"
    )
    journal = Journal(parser.parse_args().workdir)
    study = Study(journal, "search", 1)
    first, *later = (
        run.seconds["all"]
        - run.seconds["evaluation"]
        - seconds_in_steps(journal.folder / study.folder_name(trial.number) / f"seed-{run.seed}")
        for trial in study.trials()
        for run in trial.runs
    )
    print(
        json.dumps(
            {
                "first": first,
                "median": statistics.median(later),
                "most": max(later),
                "of_target": max(later) / TARGET_SECONDS,
            }
        )
    )
