"""From rollouts' outcomes to an experiment's file in benchmarks/results, its key in claims.json, and its plot."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import filelock
import numpy as np
import plots
from lab import Lab
from matplotlib.figure import Figure

from lbm_jax.io import atomic

ROOT = Path(__file__).resolve().parents[2]
RESULTS, PLOTS = ROOT / "benchmarks/results", ROOT / "docs/claims"

_RESAMPLES = 4000

Rates = Mapping[str, Mapping[str, np.ndarray]]  # By side and task. Each array has a leading axis of resamples.


def mean(tasks: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.mean(list(tasks.values()), axis=0)


def resample(sides: Mapping[str, dict]) -> Rates:
    """The measured rates, and then a bootstrap over the training seeds and over each one's scenes.

    Sides met the same scenes, so they get the same draws.
    """
    rates = {}
    for name, side in sides.items():
        seeds = len(side["outcomes"])
        chosen = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds, 1))
        rates[name] = {}
        for task in side["outcomes"][0]:
            outcomes = np.array([list(map(int, each[task])) for each in side["outcomes"]])
            scenes = np.random.default_rng([*task.encode()]).integers(
                outcomes.shape[1], size=(_RESAMPLES, *outcomes.shape)
            )
            rates[name][task] = np.append(outcomes.mean(), outcomes[chosen, scenes].mean(axis=(1, 2)))
    return rates


def estimate(samples: np.ndarray) -> dict:
    """With a second axis, it has a list of values and a list of intervals."""
    interval = np.percentile(samples[1:], [2.5, 97.5], axis=0, method="nearest").T
    return {"value": samples[0].round(3).tolist(), "interval": interval.round(3).tolist()}


def summarise(sides: Mapping[str, dict], figure: Callable[[Rates], np.ndarray]) -> dict:
    rates = resample(sides)
    return {
        "figure": estimate(figure(rates)),
        "success": {name: estimate(mean(tasks)) for name, tasks in rates.items()},
        "tasks": {name: {task: estimate(each) for task, each in tasks.items()} for name, tasks in rates.items()},
    }


def publish(
    lab: Lab,
    key: str,
    sides: Mapping[str, dict],
    figure: Callable[[Rates], np.ndarray],
    counts: bool = True,
    plot: Callable[[Mapping[str, dict], dict], Figure] | None = plots.bars,
) -> None:
    """A figure that does not meet its claim's condition stays out of claims.json."""
    summary = summarise(sides, figure)
    cost = {
        "core_minutes": round(sum(job["seconds"] for job in lab.jobs.values()) / 60),
        "cpus": sorted({job["cpu"] for job in lab.jobs.values()}),
    }
    jobs = [lab.jobs[name] for name in sorted(lab.jobs)]
    with filelock.FileLock(lab.folder / "jobs/results.lock"):
        atomic.write_json(
            RESULTS / f"{key}.json", {"format_version": 1, **summary, **cost, "sides": sides, "jobs": jobs}
        )
        claims = RESULTS / "claims.json"
        kept = json.loads(claims.read_text()) if claims.exists() else {}
        kept.pop(key, None)
        atomic.write_json(claims, dict(sorted((kept | {key: summary["figure"]["value"]} if counts else kept).items())))
    if plot:
        plot(sides, summary).savefig(PLOTS / f"{key}.png", dpi=90)
    print(json.dumps({key: summary["figure"], "success": summary["success"]} | cost))
