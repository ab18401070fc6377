"""`fetch_and_pack` from one instruction: on new scenes, disturbed, and told the other job. One training seed."""

import shutil
from pathlib import Path

import report
import yaml
from lab import LBM, Lab, at_once
from protocol import learn, mixture, open_lab, play

from lbm_jax.io import builtin

TASK = "fetch_and_pack"
SCENES = 4000
# The task, the disturbances, the episodes and the weight in the mixture.
RECORDINGS = {
    "whole": (TASK, "", 42, 3.5),
    "whole_disturbed": (TASK, "lid,knock", 9, 0.7),
    "opening": ("excerpts.py:Opening", "", 60, 0.6),
    "opening_disturbed": ("excerpts.py:Opening", "lid", 60, 0.8),
    "first_trip": ("excerpts.py:FirstTrip", "", 150, 3),
    "first_trip_disturbed": ("excerpts.py:FirstTrip", "knock", 60, 1),
    "second_trip": ("excerpts.py:SecondTrip", "", 90, 1.2),
}
# A fine-tune starts from `mini`'s recipe, and these make it `multitask`'s.
FINETUNE = {"flow.draws": 1, "flow.huber": 0.02, "flow.state_noise": 0.02, "augment.shift": 0, "batch_size": 64}
FINETUNE |= {"steps": 6000, "optimizer.learning_rate": 1e-3}


def source(lab: Lab, name: str, seed: int, task: str, disturb: str, episodes: int, **keys) -> str:
    """Records if need be, and returns a file that trains on the recording."""
    folder = f"data/long_{name}"
    flags = ["--task", task, "--episodes", episodes, "--seed", seed, "--jostle", 0.005, "--out", folder]
    keys = {"dataset": f"./{folder}", "held_out": 0} | keys
    if disturb:
        flags += ["--disturb", disturb, "--reaction", 1.6]
        keys["keep_frames"] = [{"key": "mistake", "equals": False}]
    lab.run(folder, *LBM, "record", "--embodiment", "atlas", *flags)
    mapping = yaml.safe_load(builtin.find("source", "sim_atlas").read_text())
    del mapping["description"], mapping["early_frames"]
    return lab.write(name, mapping | keys)


def train(lab: Lab) -> str:
    """The first run learns the job, and a fine-tune adds when to stop and how to make up for a missed grasp."""
    lab.folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("excerpts.py"), lab.folder)

    def weighted(item):
        seed, (name, (*how, weight)) = item
        return source(lab, name, seed, *how), weight

    weights = dict(at_once(weighted, enumerate(RECORDINGS.items())))
    keys = {"mixture": mixture(lab, "long_task", weights), "steps": 10_000}
    first = learn(lab, "long_task", ["train", "multitask"], keys)
    early = {"count": 8, "share": 0.5}
    ending = source(lab, "after_a_trip", 7, "excerpts.py:AfterATrip", "", 240, early_frames=early)
    miss = source(lab, "after_a_miss", 8, "excerpts.py:AfterAMiss", "", 200)
    knock = source(lab, "after_a_knock", 9, "excerpts.py:AfterAKnock", "", 240)
    keys = FINETUNE | {"mixture": mixture(lab, "with_misses", weights | {miss: 2, knock: 4})}
    return learn(lab, "long_task", ["finetune", ending, "--from", first, "--co-train", "0.85"], keys)


def figure(rates: report.Rates):
    return report.mean(rates["new scenes"])


def main(lab: Lab) -> None:
    run = train(lab)
    tests = {
        "new scenes": (100,),
        "disturbed": (100, "--disturb", "lid,knock"),
        "swapped instruction": (15, "--swap-instruction"),
    }
    outcomes = at_once(lambda test: play(lab, run, SCENES, *test, "--task", TASK), tests.values())
    sides = {name: {"outcomes": [each]} for name, each in zip(tests, outcomes, strict=True)}
    report.publish(lab, "long_task_success", sides, figure, plot=None)


if __name__ == "__main__":
    main(open_lab(__doc__))
