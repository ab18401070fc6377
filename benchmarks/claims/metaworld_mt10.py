"""One policy for Meta-World's MT10, from two cameras, the hand's state and an instruction.

It installs Meta-World into build/, and needs OSMesa (Debian's libosmesa6) unless MUJOCO_GL names another renderer.
"""

import os
import subprocess
import sys
from pathlib import Path

import report
from lab import Lab
from protocol import Side, learn, mixture, open_lab, play

from lbm_jax.io import atomic

HERE = Path(__file__).resolve().parent
DEMONSTRATIONS, EPISODES = 80, {"tuning": 10, "final": 20}  # Of each task.

# Its episodes last about a second, so a chunk of 1.6 s would leave them nearly without feedback.
RECIPE = {"steps": 5000, "model.horizon": 4, "model.steps_per_token": 4, "model.time_shift": 2}
CANDIDATES = ({"flow.state_noise": 0.05, "augment.shift": 0, "augment.repaint": 0},)

SOURCE = {
    "embodiment": "sawyer.yaml",
    "dataset": "./data/sawyer",
    "held_out": 0,
    "cameras": {"behind_gripper": "observation/behindGripper", "gripper": "observation/gripperPOV"},
    "state": "observation/hand",
    "action": "action",
    "language": "language_instruction",
}


def figure(rates: report.Rates):
    return report.mean(rates["policy"])


def main(lab: Lab) -> None:
    subprocess.run(["make", "--silent", "build/metaworld/.ready"], cwd=report.ROOT, check=True)
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (report.ROOT, report.ROOT / "build/metaworld", HERE)))
    atomic.write_bytes(lab.folder / "sawyer.yaml", (HERE / "sawyer.yaml").read_bytes())
    lab.run("data/sawyer", sys.executable, "-m", "sawyer", "data/sawyer", DEMONSTRATIONS)
    data = {"mixture": mixture(lab, "mt10", {lab.write("sawyer", SOURCE): 1})}

    def train(candidate, seed):
        return learn(lab, "mt10", ["train", "tiny"], RECIPE | data | candidate | {"seed": seed})

    def test(run, stage, scenes):
        return play(lab, run, scenes, EPISODES[stage], "--robot", "sawyer.yaml", "--batch-size", "2")

    sides = {"policy": Side(CANDIDATES, train, test).measure()}
    report.publish(lab, "metaworld_mt10", sides, figure)


if __name__ == "__main__":
    main(open_lab(__doc__))
