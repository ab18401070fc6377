"""Trains `mini` and LeRobot's ACT and Diffusion for the same CPU time on one robot's data, and scores them alike.

python benchmarks/lerobot_policies.py ROBOT.yaml --python PYTHON_WITH_LEROBOT --workdir runs/peers

`mini` trains first. All the CPU time of its command, with compiling and loading, then goes into each peer's train
steps. A robot with a `gymnasium` key is scored in closed loop, and any other by its error on held-out episodes.
The robot has one camera. Each finished result stays in the workdir, so a second call goes on.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.sources.source import open_source
from lbm_jax.evaluation.cases import select_gymnasium
from lbm_jax.evaluation.closed_loop import Effort, play
from lbm_jax.evaluation.log import Protocol
from lbm_jax.evaluation.offline.observations import Replay
from lbm_jax.evaluation.offline.scores import Score
from lbm_jax.evaluation.results import Result
from lbm_jax.io import atomic
from lbm_jax.policy.policy import Policy
from lbm_jax.robot.codec import resize

# Each was the best of three by the held-out error after 45 s on Push-T. A narrow ACT starts slowly, so it runs too.
ACT = {
    "vision_backbone": "resnet18_frozen",
    "dim_model": 64,
    "n_heads": 4,
    "dim_feedforward": 256,
    "n_encoder_layers": 1,
    "use_vae": False,
    "dropout": 0.0,
}
DIFFUSION = {
    "vision_backbone": "resnet_patch6",
    "crop_shape": (84, 84),
    "down_dims": (64, 128),
    "diffusion_step_embed_dim": 32,
    "prediction_type": "sample",
    "noise_scheduler_type": "DDIM",
    "num_inference_steps": 10,
}
PEERS = {
    "act": {"policy": "act", "batch_size": 16, "learning_rate": 1e-3, "config": ACT},
    "act_narrow": {
        "policy": "act",
        "batch_size": 32,
        "learning_rate": 1e-3,
        "config": ACT | {"vision_backbone": "resnet_patch12"},
    },
    "diffusion": {"policy": "diffusion", "batch_size": 32, "learning_rate": 5e-3, "config": DIFFUSION},
}


class Peer:
    """A trained policy in LeRobot's process, with the methods that evaluation calls on a `Policy`."""

    def __init__(self, process, mini, file):
        self._process = process
        self._mini = mini
        self._file = file
        self.training = json.loads(process.stdout.readline() or sys.exit("LeRobot failed."))

    def history_steps(self, embodiment):
        return [1]

    def describe(self, embodiment):
        return self._mini.describe(embodiment) | {"history_steps": [1]}

    def infer_batch(self, observations, embodiment, seeds, prefixes=None):
        settings = self._mini.manifest.model.codec_settings
        pairs = [((each["history"] or [each])[0], each) for each in observations]
        images = [[resize(*frame["images"].values(), settings) for frame in pair] for pair in pairs]
        fields = [field["name"] for field in self.describe(embodiment)["state"]]
        states = [[np.concatenate([frame["state"][name] for name in fields]) for frame in pair] for pair in pairs]
        np.savez(self._file, images=images, states=np.float32(states))
        print(self._file, file=self._process.stdin, flush=True)
        if not self._process.stdout.readline():
            sys.exit("LeRobot failed.")
        with np.load(self._file) as answer:
            return {"actions": answer["chunks"]}


def train_mini(robot, run, steps):
    """Returns the CPU seconds of the command and its workers."""
    command = [sys.executable, "-m", "lbm_jax", "train", "mini", f"--config.mixture={robot}", f"--config.steps={steps}"]
    if run.exists():
        sys.exit(f"{run} was interrupted, so its time is unknown. Delete it.")
    subprocess.run([*command, "--workdir", run], check=True, stdout=sys.stderr)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def write_frames(source, mini, path):
    """Writes `mini`'s training episodes at its image size, and for each frame its episode's first and last row."""
    episodes = [source.index.frames_of(each) for each in source.selection.episodes("training")]
    settings = mini.manifest.model.codec_settings
    images = [resize(*each.values(), settings) for frames in episodes for each in read_samples(source.images(frames))]
    chunks = source.chunks(np.concatenate(episodes), 1)
    lengths = np.array([len(each) for each in episodes])
    ends = np.cumsum(lengths)
    np.savez(
        path,
        image=images,
        state=np.float32(chunks.state),
        action=np.float32(chunks.actions[:, 0]),
        first=np.repeat(ends - lengths, lengths),
        last=np.repeat(ends - 1, lengths),
        chunk_steps=mini.describe()["chunk_steps"],
    )


@contextlib.contextmanager
def train_peer(python, recipe, seconds, frames, mini):
    script = Path(__file__).with_name("lerobot_policies_baseline.py")
    command = [python, script, frames, json.dumps(recipe), str(seconds)]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as process,
    ):
        yield Peer(process, mini, Path(folder) / "request.npz")


def score(policy, source, arguments):
    robot = source.embodiment
    if not robot.gymnasium:
        found = Score.of(Replay(policy, source, arguments.seed, draws=8), arguments.count, lambda: None).overall
        return {key: getattr(found, key) for key in ("error", "interval", "neighbours", "other_images")}
    protocol = Protocol(seed=arguments.seed, execute_steps=8)
    (setting,) = select_gymnasium(str(arguments.robot), robot, None, protocol)
    found = Result.of(play(policy, setting, protocol, Effort(arguments.count, batch_size=50, workers=1)))
    return {key: getattr(found, key) for key in ("score", "score_interval", "successes", "episodes")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("robot", type=Path)
    parser.add_argument("--python", required=True, help="one that has LeRobot")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1500, help="of `mini`, which set the time")
    parser.add_argument("--count", type=int, default=100, help="starts, or held-out frames")
    parser.add_argument("--seed", type=int, default=3, help="of the starts; tune on another")
    parser.add_argument("--peers", type=json.loads, default=PEERS, help="other recipes, as JSON like PEERS")
    arguments = parser.parse_args()

    file = arguments.workdir / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    run = arguments.workdir / "mini"
    if "cpu_seconds" not in results:
        results["cpu_seconds"] = train_mini(arguments.robot, run, arguments.steps)
        atomic.write_json(file, results)
    mini = Policy.load(run).accepting_any_state()
    source = open_source(arguments.robot)
    if "mini" not in results:
        results["mini"] = score(mini, source, arguments)
        atomic.write_json(file, results)
    frames = arguments.workdir / "frames.npz"
    write_frames(source, mini, frames)
    for name, recipe in arguments.peers.items():
        if name not in results:
            with train_peer(arguments.python, recipe, results["cpu_seconds"], frames, mini) as peer:
                results[name] = {"recipe": recipe} | peer.training | score(peer, source, arguments)
            atomic.write_json(file, results)
    frames.unlink()
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
