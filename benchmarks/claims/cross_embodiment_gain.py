"""`solo` with few demonstrations: trained alone, or in one mixture with three other robots, for the same steps."""

import report
from lab import Lab, at_once
from protocol import Side, learn, mixture, open_lab, play
from stand_ins import source

OTHERS = "atlas", "atlas_mts", "ramen"
FEW, MANY, EPISODES = 30, 200, {"tuning": 60, "final": 100}
LEAST_BASELINE = 0.2  # Against less, any gain is large.
CANDIDATES = {}, {"augment.repaint": 0}
SCENES = 3000  # Those from 2000 on showed that the baseline needs more than 21 demonstrations.


def train(lab: Lab, others: tuple[str, ...], config: dict, seed: int) -> str:
    """Each training seed has other demonstrations of `solo`. Every robot gets the same share of the samples."""
    episodes = {"solo": range(seed * FEW, (seed + 1) * FEW)} | dict.fromkeys(others, range(MANY))
    sources = [source(lab, robot, "pick_place", each) for robot, each in episodes.items()]
    name = "mixed" if others else "alone"
    data = {"mixture": mixture(lab, name, dict.fromkeys(sources, 1)), "seed": seed}
    return learn(lab, name, ["train", "tiny"], config | data)


def figure(rates: report.Rates):
    return report.mean(rates["mixed"]) / report.mean(rates["alone"]) - 1


def main(lab: Lab) -> None:
    def measure(others):
        return Side(
            CANDIDATES,
            lambda candidate, seed: train(lab, others, candidate, seed),
            lambda run, stage, scenes: play(lab, run, scenes, EPISODES[stage], "--embodiment", "solo"),
            SCENES,
        ).measure()

    sides = dict(zip(("alone", "mixed"), at_once(measure, ((), OTHERS)), strict=True))
    counts = report.mean(report.resample(sides)["alone"])[0] >= LEAST_BASELINE
    report.publish(lab, "cross_embodiment_gain", sides, figure, counts)


if __name__ == "__main__":
    main(open_lab(__doc__))
