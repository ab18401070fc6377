"""A shortened SmolVLA, from the weights of SmolVLM2-256M, at `pick_place` on `solo`. One training seed."""

import shutil
from pathlib import Path

import large
import report
import yaml
from lab import LBM, Lab, at_once
from protocol import learn, mixture, open_lab

from lbm_jax.io import builtin

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# What a CPU needs: four of the VLM's language layers, a narrow expert, and four cached tokens for an image.
SHORTENED = {
    "model.image.encoder": SMOLVLM,
    "model.text.encoder": SMOLVLM,
    "model.text.max_tokens": 16,
    "model.image.size": 128,
    "model.depth": 4,
    "model.width": 192,
    "model.scan": False,
    "batch_size": 32,
    "microbatch": 32,
    "feature_cache_gb": 20,
    "workers": 0,
    "optimizer.muon": True,
    "optimizer.learning_rate": 2e-3,
    "optimizer.warmup_steps": 50,
    "optimizer.final_factor": 0,
    "optimizer.clip_norm": 1.0,
    "flow.divisor_floor": 1.0,
}
RECIPE = {
    "steps": 10_000,
    "model.horizon": 20,
    "model.time_shift": 16,
    "optimizer.weight_decay": 0.6,
    "flow.huber": 0.2,
    "flow.state_noise": 0.02,
}
# The first moves teach it to hover over the cube. It descends only after training on whole episodes alone.
FINISHING = {"steps": 800, "optimizer.learning_rate": 1e-3, "flow.huber": 0.05}


def source(lab: Lab, name: str, stride: int, *flags: object) -> str:
    """Records if need be, and returns a file that trains on each episode's first frame and one in `stride`."""
    folder = f"data/{name}"
    lab.run(folder, *LBM, "record", "--embodiment", "solo", *flags, "--out", folder)
    mapping = yaml.safe_load(builtin.find("source", "sim_solo").read_text())
    del mapping["description"], mapping["early_frames"]
    return lab.write(name, mapping | {"dataset": f"./{folder}", "held_out": 0, "stride": stride})


def demonstrations(lab: Lab) -> list[str]:
    """Returns the source of the whole episodes, and then those of the first moves."""
    lab.folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("reaches.py"), lab.folder)
    recordings = [("solo_jostled", 12, "--task", "pick_place", "--episodes", 1200, "--jostle", 0.007)]
    for colour in "red", "green", "blue":
        task = f"reaches.py:{colour.title()}"
        recordings.append((f"reach_{colour}", 1000, "--task", task, "--episodes", 2000, "--seed", 1))
    return at_once(lambda each: source(lab, *each), recordings)


def train(lab: Lab) -> str:
    """Trains on every source, then on the whole episodes alone, and returns the second run."""
    whole, *reaches = demonstrations(lab)
    both = mixture(lab, "vla", {whole: 3.5} | dict.fromkeys(reaches, 1))
    run = learn(lab, "vla", ["train", "smolvla"], SHORTENED | RECIPE | {"mixture": both})
    training = {key: value for key, value in (SHORTENED | RECIPE).items() if not key.startswith("model.")}
    return learn(lab, "vla_finished", ["finetune", whole, "--from", run], training | FINISHING)


def figure(rates: report.Rates):
    return report.mean(rates["new scenes"])


def main(lab: Lab) -> None:
    tests = {"new scenes": (train(lab), "--task", "pick_place")}
    report.publish(lab, "vla_success", large.tested(lab, tests), figure, plot=None)


if __name__ == "__main__":
    main(open_lab(__doc__))
