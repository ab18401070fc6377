"""The mixture of `cross_embodiment_gain`, with a head for each embodiment or with only the shared one."""

import report
from cross_embodiment_gain import OTHERS, train
from lab import Lab, at_once
from protocol import Side, open_lab, play

EPISODES = {"tuning": 15, "final": 30}  # Of each robot.
CANDIDATES = ({"augment.repaint": 0},)  # It wins the tuning of `cross_embodiment_gain`.
SIDES = {"shared head": {"model.own_heads": False}, "own heads": {}}


def figure(rates: report.Rates):
    return report.mean(rates["own heads"]) - report.mean(rates["shared head"])


def main(lab: Lab) -> None:
    def measure(config):
        return Side(
            CANDIDATES,
            lambda candidate, seed: train(lab, OTHERS, config | candidate, seed),
            lambda run, stage, scenes: play(lab, run, scenes, EPISODES[stage]),
        ).measure()

    report.publish(lab, "heads", dict(zip(SIDES, at_once(measure, SIDES.values()), strict=True)), figure, counts=False)


if __name__ == "__main__":
    main(open_lab(__doc__))
