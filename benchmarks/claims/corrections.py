"""A weak `solo` policy is fine-tuned on an operator's corrections, or on as many frames of its demonstrations."""

import os
import sys
from pathlib import Path

import cross_embodiment_gain
import report
import yaml
from lab import Lab, at_once
from protocol import Side, learn, open_lab, play

from lbm_jax.io import builtin

FRAMES, STEPS = 1500, 1000  # The operator's frames, and the fine-tune's steps.
EPISODES = {"tuning": 30, "final": 100}
CANDIDATES = ({},)
KINDS = "demonstrations", "corrections"


def weak_policy(lab: Lab, seed: int) -> str:
    return cross_embodiment_gain.train(lab, (), {"augment.repaint": 0}, seed)


def teleoperate(lab: Lab, kind: str, seed: int) -> str:
    """Records with the same operator on the same scenes, and returns a source of the frames that it drove."""
    corrects = kind == "corrections"
    out = f"data/{kind}_{seed}"
    policy = ["--policy", weak_policy(lab, seed)] if corrects else []
    lab.run(out, sys.executable, "-m", "scripted_operator", out, FRAMES, seed, *policy, resumes=False)
    mapping = yaml.safe_load(builtin.find("source", "sim_solo").read_text())
    keys = {"keep_frames": "intervention", "early_frames": None} if corrects else {}
    return lab.write(kind, mapping | {"dataset": f"./{out}", "held_out": 0} | keys)


def figure(rates: report.Rates):
    return report.mean(rates["corrections"]) - report.mean(rates["demonstrations"])


def main(lab: Lab) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (report.ROOT, Path(__file__).resolve().parent)))

    def measure(kind):
        def train(candidate, seed):
            if kind not in KINDS:
                return weak_policy(lab, seed)
            command = ["finetune", teleoperate(lab, kind, seed), "--from", weak_policy(lab, seed), "--co-train", "0.5"]
            return learn(lab, kind, command, {"steps": STEPS, "held_out_errors": False, "seed": seed} | candidate)

        return Side(CANDIDATES, train, lambda run, stage, scenes: play(lab, run, scenes, EPISODES[stage])).measure()

    names = "before", *KINDS
    report.publish(lab, "corrections", dict(zip(names, at_once(measure, names), strict=True)), figure)


if __name__ == "__main__":
    main(open_lab(__doc__))
