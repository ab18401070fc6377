"""A shortened SmolVLA, from the weights of SmolVLM2-256M, at `pick_place` on `ramen`. One training seed."""

import large
import report
from lab import Lab
from protocol import learn, open_lab

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# What a CPU needs: four of the VLM's language layers, a narrow expert, and nine cached tokens for an image.
SHORTENED = {
    "model.image.encoder": SMOLVLM,
    "model.text.encoder": SMOLVLM,
    "model.text.max_tokens": 16,
    "model.image.size": 192,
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


def figure(rates: report.Rates):
    return report.mean(rates["new scenes"])


def main(lab: Lab) -> None:
    keys = {"mixture": large.source(lab, "ramen", 1600, stride=24, early=0.5), "steps": 5000}
    keys |= {"model.horizon": 24, "model.time_shift": 8}
    run = learn(lab, "vla", ["train", "smolvla"], SHORTENED | large.SCRIPTED | keys)
    report.publish(lab, "vla_success", large.tested(lab, {"new scenes": (run,)}), figure, plot=None)


if __name__ == "__main__":
    main(open_lab(__doc__))
