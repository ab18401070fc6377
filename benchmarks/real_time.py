"""Success, time and smoothness of a policy on matched scenes: with latency, with naive switching, and at speed."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lbm_jax.evaluation.closed_loop import Effort, evaluate
from lbm_jax.evaluation.log import Protocol

CASES = {
    "no latency": Protocol(latency=0),
    "200 ms": Protocol(latency=0.2),
    "200 ms, naive": Protocol(latency=0.2, naive=True),
    "1.5x, 0 ms": Protocol(speed=1.5),
    "2x, 0 ms": Protocol(speed=2),
    "2x, 100 ms": Protocol(speed=2, latency=0.1),
}


def measure(run: str, protocol: Protocol, episodes: int) -> dict[str, Any]:
    results = evaluate(run, protocol, Effort(episodes))
    successes = sum(each.successes for each in results)
    return {
        "episodes": episodes * len(results),
        "successes": successes,
        "seconds": sum(each.successes * (each.seconds or 0) for each in results) / max(1, successes),
        "held_steps": sum(each.held_steps for each in results),
        "seams": {
            f"{each.embodiment} {name}": size for each in results for name, size in each.seam_acceleration.items()
        },
    }


def plot(report: dict[str, Any], out: Path) -> None:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 1.3))
    bars = left.barh(list(CASES), [100 * report[name]["successes"] / report[name]["episodes"] for name in CASES])
    left.bar_label(
        bars, [f"{report[name]['successes']}, in {report[name]['seconds']:.2f} s" for name in CASES], padding=3
    )
    left.set(title=f"Successes of {report['200 ms']['episodes']}, and their mean time", xlabel="%", xlim=(0, 150))
    left.set_xticks(range(0, 101, 25))
    fields = list(report["200 ms"]["seams"])
    for name, label in (("200 ms, naive", "naive switching"), ("200 ms", "ChunkExecutor")):
        right.semilogx([report[name]["seams"][field] for field in fields], fields, "o", label=label)
    right.set(title="Mean acceleration at a change of chunk, with 200 ms", xlabel="m/s² or rad/s²")
    right.tick_params(axis="y", labelsize=8)
    right.grid(axis="y", alpha=0.3)
    right.legend()
    left.invert_yaxis()
    right.invert_yaxis()
    figure.savefig(out, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--episodes", type=int, default=50, help="for each robot")
    parser.add_argument("--plot", type=Path, default="real-time.png")
    arguments = parser.parse_args()
    report: dict[str, Any] = {name: measure(arguments.run, each, arguments.episodes) for name, each in CASES.items()}
    ratios = [size / report["200 ms, naive"]["seams"][name] for name, size in report["200 ms"]["seams"].items()]
    print(json.dumps(report | {"seam_vs_naive": {"median": statistics.median(ratios), "worst": max(ratios)}}))
    plot(report, arguments.plot)


if __name__ == "__main__":
    main()
