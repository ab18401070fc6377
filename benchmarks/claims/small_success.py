"""`small` on the three stand-ins: on new scenes, with a swapped instruction, and with shifts. One training seed."""

import large
import report
from lab import Lab, at_once
from protocol import learn, mixture, open_lab

ROBOTS = "atlas", "atlas_mts", "ramen"
TESTS = {"new scenes": (), "swapped instruction": ("--swap-instruction",), "shifted": ("--shift",)}


def figure(rates: report.Rates):
    return report.mean(rates["new scenes"])


def main(lab: Lab) -> None:
    sources = dict.fromkeys(at_once(lambda robot: large.source(lab, robot), ROBOTS), 1)
    keys = {"mixture": mixture(lab, "three", sources), "steps": 3000, "optimizer.learning_rate": 1e-3}
    run = learn(lab, "small", ["train", "small"], large.PRETRAINING | keys)
    outcomes = at_once(lambda flags: large.tested(lab, run, *flags), TESTS.values())
    sides = {name: {"outcomes": [each]} for name, each in zip(TESTS, outcomes, strict=True)}
    report.publish(lab, "small_success", sides, figure)


if __name__ == "__main__":
    main(open_lab(__doc__))
