"""Times one chunk and one train step of lbm_450m, and of LeRobot's multi_task_dit at the same size, on the same work.

The work is two images, 48 x 60 actions and 10 Euler steps; for training, a batch of 8 with one noise draw. The peer
counts in its fastest precision. A config of another size is timed alone.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peer needs room on a GPU too.

import atlas_work
import jax
import peer as lerobot
from atlas_work import ATLAS, Timed

from lbm_jax.cli.options import split_overrides
from lbm_jax.errors import LbmError
from lbm_jax.model.config import AugmentConfig
from lbm_jax.model.flops import count_parameters
from lbm_jax.runtime.cpu import keep_freed_memory
from lbm_jax.runtime.devices import compute_dtype
from lbm_jax.training.config import TrainConfig, load_config

WORK = {"images": len(ATLAS.cameras), "state": ATLAS.state_size, "action": ATLAS.action_size, "horizon": 48}
WORK |= {"image_size": 224, "text_tokens": atlas_work.TEXT_TOKENS, "euler_steps": 10, "batch": 8}
SAME_WORK = {"flow.draws": 1, "model.history": 0, "model.euler_steps": WORK["euler_steps"]}
SAME_WORK |= {f"augment.{name}": 0 for name in AugmentConfig.model_fields}
PEER_PARAMETERS = 455e6
INFERENCE_ROUNDS, TRAINING_ROUNDS = 9, 4


def medians(calls: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """They take turns, after one round to compile and warm up."""
    _, *timed = ({name: call() for name, call in calls.items()} for _ in range(1 + rounds))
    return {name: statistics.median(each[name] for each in timed) for name in calls}


def time_training(name: str, overrides: Mapping[str, Any]) -> dict[str, float]:
    """In a process of its own, which is set up as `lbm train` is, and whose memory is then free for the peer."""
    keep_freed_memory(load_config(name, overrides).model.image.size)
    size = -(-WORK["batch"] // jax.device_count()) * jax.device_count()
    step, at_peak = atlas_work.training(load_config(name, {"batch_size": size, **overrides}))
    seconds = medians({"step": step}, TRAINING_ROUNDS)["step"]
    return {"train_seconds": seconds, "flop_utilisation": at_peak / seconds}


def compare(config: TrainConfig, train_seconds: float, with_peer: bool) -> dict[str, Any]:
    with lerobot.start(WORK) if with_peer else contextlib.nullcontext() as peer, TemporaryDirectory() as folder:
        precisions = ["float32", "autocast", "bfloat16"] if peer else []  # The last has its weights in bfloat16 too.
        calls = {each: functools.partial(peer.ask, "infer", each) for each in precisions}
        first = medians(calls, 1)
        # Where a CPU emulates bfloat16, it has lost already, and a train step in it would take minutes.
        calls = {each: call for each, call in calls.items() if first[each] < 2 * min(first.values())}
        trained = {each.replace("bfloat16", "autocast") for each in calls}
        steps = medians({each: functools.partial(peer.ask, "train", each) for each in trained}, TRAINING_ROUNDS)
        ours = {"ours": atlas_work.inference(config)}
        if importlib.util.find_spec("onnxruntime"):
            ours["int8"] = atlas_work.inference(config, Path(folder), quantise=True)
        chunks = first | medians(calls | ours, INFERENCE_ROUNDS)
    seconds = chunks.pop("ours")
    int8_seconds = chunks.pop("int8", None)
    return {
        "inference_vs_peer": peer and min(chunks[each] for each in calls) / seconds,
        "train_vs_peer": peer and min(steps.values()) / train_seconds,
        "onnx_int8_vs_peer": peer and int8_seconds and min(chunks[each] for each in calls) / int8_seconds,
        "inference_seconds": seconds,
        "onnx_int8_seconds": int8_seconds,
        "peer": peer and peer.about | {"inference_seconds": chunks, "train_seconds": steps},
    }


def own_recipe(config: TrainConfig) -> dict[str, float]:
    """With the config's history, draws and augmentation, and up to four passes a device. A batch of 8 idles a GPU."""
    size = min(config.batch_size, 4 * config.microbatch * jax.device_count() or config.batch_size)
    if config.microbatch and jax.default_backend() == "cpu":  # Which unrolls the ViT, and would need 30 GB.
        size = min(size, WORK["batch"])
    step, at_peak = atlas_work.training(config.model_copy(update={"batch_size": size}))
    timed = medians({"step": step, "chunk": atlas_work.inference(config)}, INFERENCE_ROUNDS)
    rates = {"samples_per_second": size / timed["step"], "flop_utilisation": at_peak / timed["step"]}
    return {"batch_size": size, "train_seconds": timed["step"], "inference_seconds": timed["chunk"]} | rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs="?", default="lbm_450m")
    parser.add_argument("--json", action="store_true", help="print one JSON object on one line")
    parser.add_argument("--no-peer", action="store_true", help="do not install or run LeRobot")
    parser.add_argument("--recipe", action="store_true", help="also time the config's own work, as on any accelerator")
    words, overrides = split_overrides(sys.argv[1:])
    arguments = parser.parse_args(words)
    config, same_work = (load_config(arguments.config, each) for each in (overrides, SAME_WORK | overrides))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        training = pool.submit(time_training, arguments.config, SAME_WORK | overrides).result()
    count = count_parameters(atlas_work.skeleton(config).shapes)
    with_peer = not arguments.no_peer and abs(count / PEER_PARAMETERS - 1) < 0.05
    report = {
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "jax": jax.__version__,
        "dtype": compute_dtype(config.model.dtype),
        "trainable_params": count,
        **training,
        **compare(same_work, training["train_seconds"], with_peer),
    }
    if arguments.recipe or jax.default_backend() != "cpu":
        report["recipe"] = own_recipe(config)
    print(json.dumps(report, indent=None if arguments.json else 2))


if __name__ == "__main__":
    try:
        main()
    except LbmError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
