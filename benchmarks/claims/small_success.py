"""`small` on the three stand-ins: on new scenes, with a swapped instruction, and with shifts. One training seed."""

import large
import report
from lab import Lab, at_once
from protocol import learn, mixture, open_lab

ROBOTS = "atlas", "atlas_mts", "ramen"


def figure(rates: report.Rates):
    return report.mean(rates["new scenes"])


def augmented(lab: Lab, run: str) -> str:
    """Goes on with `tiny`'s augmentation. Its images are new to the cache, so it takes half as many frames."""
    first, *others = (large.source(lab, robot, stride=16) for robot in ROBOTS)
    keys = large.ON_A_CPU | large.SCRIPTED | {"augment.shift": 0.05, "augment.repaint": 0.3, "steps": 1000}
    keys |= {"mixture": mixture(lab, "two", dict.fromkeys(others, 1)), "optimizer.learning_rate": 5e-4}
    return learn(lab, "augmented", ["finetune", first, "--from", run, "--co-train", "0.67"], keys)


def main(lab: Lab) -> None:
    sources = dict.fromkeys(at_once(lambda robot: large.source(lab, robot), ROBOTS), 1)
    keys = {"mixture": mixture(lab, "three", sources), "steps": 3000, "optimizer.learning_rate": 1e-3}
    run = learn(lab, "small", ["train", "small"], large.PRETRAINING | keys)
    later = augmented(lab, run)
    tests = {
        "new scenes": (run,),
        "swapped instruction": (run, "--swap-instruction"),
        "shifted": (run, "--shift"),
        "shifted, after augmentation": (later, "--shift"),
        "new scenes, after augmentation": (later,),
    }
    report.publish(lab, "small_success", large.tested(lab, tests), figure, plot=None)


if __name__ == "__main__":
    main(open_lab(__doc__))
