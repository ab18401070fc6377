"""Atlas under disturbances, with and without recoveries among the same number of demonstrations."""

import report
from lab import Lab, at_once
from protocol import Side, learn, mixture, open_lab, play
from stand_ins import source

TASKS = "pick_place", "lid"
DEMONSTRATIONS, EPISODES = 200, {"tuning": 34, "final": 40}  # Of each task.
CANDIDATES = ({},)


def without_recoveries(lab: Lab) -> str:
    return mixture(lab, "without", {source(lab, "atlas", task, range(DEMONSTRATIONS)): 1 for task in TASKS})


def with_recoveries(lab: Lab) -> str:
    """In half of the demonstrations. The frames in which the expert has yet to notice start no sample."""
    half, filtered = (
        range(DEMONSTRATIONS // 2),
        {"early_frames": None, "keep_frames": [{"key": "mistake", "equals": False}]},
    )
    kinds = {}, {"disturbed": True, **filtered}
    return mixture(lab, "filtered", {source(lab, "atlas", task, half, **kind): 1 for task in TASKS for kind in kinds})


def figure(rates: report.Rates):
    return report.mean(rates["with"]) - report.mean(rates["without"])


def main(lab: Lab) -> None:
    def measure(make_mixture):
        data = {"mixture": make_mixture(lab), "steps": 5000}
        return Side(
            CANDIDATES,
            lambda candidate, seed: learn(lab, "recovery", ["train", "tiny"], data | candidate | {"seed": seed}),
            lambda run, stage, scenes: play(lab, run, scenes, EPISODES[stage], "--disturb"),
        ).measure()

    sides = dict(zip(("without", "with"), at_once(measure, (without_recoveries, with_recoveries)), strict=True))
    report.publish(lab, "recovery_gain", sides, figure)


if __name__ == "__main__":
    main(open_lab(__doc__))
