"""LeRobot's SmolVLA, which benchmarks/vla.py runs in its own environment.

It saves a checkpoint and describes itself. Then it answers `chunk CASE` with the actions, and `infer PRECISION` or
`train PRECISION` with the seconds of a call, on the clock and of the CPU.
"""

import functools
import json
import sys
import time
import timeit
from pathlib import Path

import safetensors.torch
import torch
import transformers
from lerobot import __version__
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORK = json.loads(sys.argv[1])
FOLDER = Path(WORK["folder"])
INPUTS = safetensors.torch.load_file(FOLDER / "inputs.safetensors")
STEPS = len(INPUTS["noise"])
JOINTS = len(INPUTS["state"])


def build():
    images = {
        f"observation.images.{each}": PolicyFeature(FeatureType.VISUAL, (3, 480, 640)) for each in WORK["cameras"]
    }
    config = SmolVLAConfig(
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (JOINTS,))} | images,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))},
        vlm_model_name=WORK["vlm"],
        load_vlm_weights=True,
        chunk_size=STEPS,
        n_action_steps=STEPS,
        device=DEVICE,
    )
    statistics = {
        key: {"mean": torch.rand(JOINTS) - 0.5, "std": 0.5 + 0.5 * torch.rand(JOINTS)}
        for key in ("observation.state", "action")
    }
    parts = SmolVLAPolicy(config).to(DEVICE), *make_pre_post_processors(config, dataset_stats=statistics)
    assert all(weight.any() for weight in parts[0].parameters())
    for part in parts:
        part.save_pretrained(FOLDER / "checkpoint")
    return parts


def emulates_bfloat16():
    """Where a CPU does, that precision has lost already, and a chunk in it would take minutes."""
    matrices = (torch.rand(512, 512, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    wide, narrow = (min(timeit.repeat(functools.partial(torch.mm, each, each), number=1)) for each in matrices)
    return DEVICE == "cpu" and narrow > 2 * wide


@functools.cache
def policy_in(precision):
    """`mixed` is how LeRobot loads the model: mostly in bfloat16."""
    if precision == "mixed":
        return SmolVLAPolicy.from_pretrained(FOLDER / "checkpoint")
    return policy.float()


@functools.cache
def optimizer_of(model):
    return model.config.get_optimizer_preset().build(model.get_optim_params())


def observation(case):
    images = {f"observation.images.{each}": INPUTS[f"{case}/{each}"].permute(2, 0, 1) / 255 for each in WORK["cameras"]}
    return before(images | {"observation.state": INPUTS["state"], "task": WORK["prompt"]})


@functools.cache
def batch():
    one = observation("padded") | {"action": INPUTS["noise"][None, :, :JOINTS].to(DEVICE)}
    return {key: each.repeat_interleave(WORK["batch"], 0) for key, each in one.items() if torch.is_tensor(each)}


def chunk(case, precision="float32"):
    return after(policy_in(precision).predict_action_chunk(observation(case), noise=INPUTS["noise"][None]))[0].tolist()


def train(precision):
    model = policy_in(precision).train()
    loss, _ = model(batch())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), model.config.get_optimizer_preset().grad_clip_norm)
    optimizer_of(model).step()
    optimizer_of(model).zero_grad()


def seconds(call, precision):
    policy_in(precision)
    clock = time.perf_counter()
    cpu = time.process_time()
    train(precision) if call == "train" else chunk("resized", precision)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - clock, time.process_time() - cpu


if __name__ == "__main__":
    answers = sys.stdout
    sys.stdout = sys.stderr
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    policy, before, after = build()
    about = {"lerobot": __version__, "transformers": transformers.__version__, "torch": torch.__version__}
    about |= {"device": DEVICE, "precisions": ["float32"] if emulates_bfloat16() else ["float32", "mixed"]}
    about |= {"weights": sum(weight.numel() for weight in policy.parameters())}
    print(json.dumps(about), file=answers, flush=True)
    for line in sys.stdin:
        call, argument = line.split()
        print(json.dumps(chunk(argument) if call == "chunk" else seconds(call, argument)), file=answers, flush=True)
