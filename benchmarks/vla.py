"""Compares SmolVLA with LeRobot's: the chunk from one checkpoint, the time of a chunk, and that of a train step.

LeRobot saves a checkpoint of lerobot/smolvla_base's sizes, with the real VLM and a random expert. The work is two
images, 48 words, 48 steps and 10 Euler steps; in training, the VLM is frozen. The peer counts in its fastest precision.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peer needs room on a GPU too.

import jax
import numpy as np
import peer as lerobot
import safetensors.numpy
from PIL import Image

from lbm_jax import Policy, load_config
from lbm_jax.data.datasets.images import decode_image
from lbm_jax.io import huggingface
from lbm_jax.model.config import ModelConfig
from lbm_jax.policy.base import BasePolicy, Inputs
from lbm_jax.policy.bundle import Bundle
from lbm_jax.policy.lerobot import ROBOT, load_checkpoint
from lbm_jax.policy.manifest import TrainedSource
from lbm_jax.policy.onnx import runtime, writing
from lbm_jax.robot.batch import Batch, Text
from lbm_jax.runtime.cpu import keep_freed_memory
from lbm_jax.runtime.devices import compute_dtype
from lbm_jax.tools.doctor.synthetic import jpegs
from lbm_jax.training import sharding
from lbm_jax.training.step import Trainer

CAMERAS = ("camera1", "camera2")
JOINTS = 6
STEPS = 48
PROMPT = ", ".join(["stack one cup on the next"] * 10)  # It fills all the places for words.
SHAPES = {"padded": (384, 512), "resized": (480, 640)}

Timed = Callable[[], list[float]]  # Returns one call's seconds on the clock, and its process's CPU-seconds.


def timed(call: Callable[[], Any]) -> Timed:
    def measure() -> list[float]:
        start = np.array([time.perf_counter(), time.process_time()])
        jax.block_until_ready(call())
        return ([time.perf_counter(), time.process_time()] - start).tolist()

    return measure


def medians(calls: Mapping[str, Timed], rounds: int) -> dict[str, list[float]]:
    """They take turns, after one round to compile and warm up."""
    _, *found = ({name: call() for name, call in calls.items()} for _ in range(1 + rounds))
    return {name: list(map(statistics.median, zip(*(each[name] for each in found), strict=True))) for name in calls}


def random_inputs() -> dict[str, np.ndarray]:
    arrays = {"state": np.random.default_rng(0).uniform(-1, 1, JOINTS).astype(np.float32)}
    arrays["noise"] = np.random.default_rng(0).standard_normal((STEPS, 32), np.float32)  # A policy's, for seed 0.
    for camera, content in zip(CAMERAS, jpegs(len(CAMERAS)), strict=True):
        image = Image.fromarray(decode_image(content))
        arrays |= {f"{case}/{camera}": np.asarray(image.resize(shape[::-1])) for case, shape in SHAPES.items()}
    return arrays


def observation(arrays: Mapping[str, np.ndarray], case: str) -> dict[str, Any]:
    images = {camera: arrays[f"{case}/{camera}"] for camera in CAMERAS}
    return {"images": images, "state": {"observation.state": arrays["state"]}, "prompt": PROMPT}


def driving(bundle: Bundle, model: ModelConfig) -> Bundle:
    """Lets the checkpoint drive its own robot, as a fine-tune of no steps would."""
    source = TrainedSource(
        name=ROBOT, embodiment=ROBOT, probability=1, episodes=0, frames=0, cameras=CAMERAS, simulated=None
    )
    manifest = bundle.manifest.model_copy(update={"sources": (source,), "model": model})
    return dataclasses.replace(bundle, manifest=manifest)


def policies(bundle: Bundle, folder: Path) -> dict[str, BasePolicy]:
    """In float32, in the device's own precision, and as an ONNX export of 8 bits."""
    exact = driving(bundle, writing.for_export(bundle.manifest.model, bundle.manifest.model.euler_steps))
    embed = functools.cache(bundle.text_encoder().embed)
    int8 = BasePolicy(exact.manifest, exact.codec, embed, runtime.Graphs(folder, None, quantised=True).sample)
    writing.write_chunks(folder, exact.manifest.skeleton(), exact.weights, [int8.example_inputs(ROBOT)], quantise=True)
    float32 = Policy(exact)
    ours = float32 if compute_dtype("auto") == "float32" else Policy(driving(bundle, bundle.manifest.model))
    return {"float32": float32, "ours": ours, "int8": int8}


def train_step(bundle: Bundle, one: Inputs, size: int) -> Timed:
    """The whole step, on `size` copies of a policy's inputs, which are already on the device."""
    config = load_config("smolvla", {"batch_size": size, "microbatch": 0})
    config = config.model_copy(update={"model": bundle.manifest.model})
    trainer = Trainer(bundle.manifest.skeleton(), config, sharding.make_mesh(1, size, jax.devices()[:1]))
    (body, images), text, actions = jax.tree.map(lambda each: np.repeat(each, size, axis=0), tuple(one[:3]))
    packed = {key: getattr(images, key) for key in ("pixels", "camera", "owner")}
    images = images._replace(
        **{key: each.reshape(1, -1, *each.shape[2:]) for key, each in packed.items()},
        place=np.arange(images.place.size, dtype=np.int32).reshape(images.place.shape),
    )
    rows = np.arange(size, dtype=np.int32)
    batch = Batch(one.observation._replace(body=body, images=images), rows, actions, body.step_mask, rows, rows, rows)
    inputs = trainer.place(batch, Text(text.tokens, np.ones_like(text.mask)))
    state = trainer.initial_state(bundle.weights)
    frozen = sharding.from_host(trainer.rules.frozen(bundle.weights), trainer.abstract_frozen)

    def call() -> Any:
        nonlocal state
        state, _ = trainer.step(state, *inputs, frozen)
        return state

    return timed(call)


def time_training(checkpoint: Path, one: Inputs, size: int, rounds: int) -> dict[str, list[float]]:
    """In a process of its own, since `lbm train` tunes malloc and inference does not."""
    keep_freed_memory(512)
    return medians({"ours": train_step(load_checkpoint(checkpoint), one, size)}, rounds)


def ratios(seconds: Mapping[str, list[float]], name: str, precisions: list[str]) -> dict[str, float]:
    fastest = np.min([seconds[each] for each in precisions], axis=0)
    return dict(zip(("clock", "cpu"), (fastest / seconds[name]).tolist(), strict=True))


def compare_chunks(
    peer: lerobot.Peer, ours: Mapping[str, BasePolicy], arrays: Mapping[str, np.ndarray], rounds: int
) -> dict[str, Any]:
    def chunk(name: str, case: str = "resized") -> np.ndarray:
        return ours[name].infer(observation(arrays, case))["actions"]

    precisions = peer.about["precisions"]
    expected = {case: np.array(peer.ask("chunk", case)) for case in SHAPES}
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        errors = {case: np.abs(chunk("float32", case) - expected[case]).max() for case in SHAPES}
    calls = {each: functools.partial(peer.ask, "infer", each) for each in precisions}
    seconds = medians(calls | {name: timed(functools.partial(chunk, name)) for name in ("ours", "int8")}, rounds)
    return {
        "largest_action": np.abs(expected["resized"]).max(),
        "chunk_error": errors | {"int8": np.abs(chunk("int8") - expected["resized"]).max()},
        "inference_vs_peer": ratios(seconds, "ours", precisions),
        "onnx_int8_vs_peer": ratios(seconds, "int8", precisions),
        "inference_seconds": seconds,
    }


def compare(folder: Path, vlm: str, size: int, rounds: int) -> dict[str, Any]:
    arrays = random_inputs()
    safetensors.numpy.save_file(arrays, folder / "inputs.safetensors")
    files = huggingface.download(f"hf://{vlm}", "model", ("*.json", "merges.txt", "model.safetensors"))
    work = {"folder": str(folder), "vlm": str(files), "cameras": CAMERAS, "prompt": PROMPT, "batch": size}
    with lerobot.start(work, "lerobot_vla_baseline.py") as peer:
        if not peer:
            sys.exit(2)
        precisions = peer.about["precisions"]
        bundle = load_checkpoint(folder / "checkpoint")
        ours = policies(bundle, folder)
        chunks = compare_chunks(peer, ours, arrays, rounds)
        one = ours["ours"].example_inputs(ROBOT)
        ours.clear()  # Training needs their memory.
        steps = medians({each: functools.partial(peer.ask, "train", each) for each in precisions}, rounds)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        steps |= pool.submit(time_training, folder / "checkpoint", one, size, rounds).result()
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "dtype": compute_dtype("auto"),
        "peer": peer.about,
        **chunks,
        "train_vs_peer": ratios(steps, "ours", precisions),
        "train_seconds": steps,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vlm", default=load_config("smolvla").model.image.encoder, help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=2, help="the samples of a train step; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="the timed calls of each; default: %(default)s")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        print(json.dumps(compare(Path(folder), arguments.vlm, arguments.batch, arguments.rounds), indent=2))


if __name__ == "__main__":
    main()
