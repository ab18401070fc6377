"""From rollouts' outcomes to an experiment's file in benchmarks/results, its key in claims.json, and its plot."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import filelock
import numpy as np
from lab import Lab
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lbm_jax.files import atomic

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
    interval = np.percentile(samples[1:], [2.5, 97.5], method="nearest")
    return {"value": round(float(samples[0]), 3), "interval": interval.round(3).tolist()}


def summarise(sides: Mapping[str, dict], figure: Callable[[Rates], np.ndarray]) -> dict:
    rates = resample(sides)
    return {
        "figure": estimate(figure(rates)),
        "success": {name: estimate(mean(tasks)) for name, tasks in rates.items()},
        "tasks": {name: {task: estimate(each) for task, each in tasks.items()} for name, tasks in rates.items()},
    }


def publish(
    lab: Lab, key: str, sides: Mapping[str, dict], figure: Callable[[Rates], np.ndarray], counts: bool = True
) -> None:
    """A figure that does not meet its claim's condition stays out of claims.json."""
    summary = summarise(sides, figure)
    cost = {
        "core_minutes": round(sum(job["seconds"] for job in lab.jobs.values()) / 60),
        "processors": sorted({job["processor"] for job in lab.jobs.values()}),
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
    plot_tasks(sides, summary, PLOTS / f"{key}.png")
    print(json.dumps({key: summary["figure"], "success": summary["success"]} | cost))


def plot_tasks(sides: Mapping[str, dict], summary: dict, out: Path) -> None:
    tasks = list(next(iter(summary["tasks"].values())))
    rows = [*tasks, "mean"] if len(tasks) > 1 else tasks
    figure = Figure(figsize=(8, 1.1 + len(rows) * (0.12 + 0.2 * len(sides))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(sides)
    for number, (name, side) in enumerate(sides.items()):
        found = summary["tasks"][name] | {"mean": summary["success"][name]}
        places = np.arange(len(rows)) + (number - (len(sides) - 1) / 2) * height
        axes.barh(places, [found[row]["value"] for row in rows], height, label=name, alpha=0.6)
        axes.hlines(places, *zip(*(found[row]["interval"] for row in rows), strict=True), color="black", lw=1)
        for outcomes in side["outcomes"]:
            own = {task: each.count("1") / len(each) for task, each in outcomes.items()}
            axes.plot([(own | {"mean": mean(own)})[row] for row in rows], places, "k.", ms=5, clip_on=False)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="Success, its 95% interval, and each training seed's")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    if len(sides) > 1:
        figure.legend(loc="outside upper center", ncols=len(sides), frameon=False)
    out.parent.mkdir(exist_ok=True)
    figure.savefig(out, dpi=90)
