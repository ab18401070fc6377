"""Times the train step and one chunk of inference, on random Atlas inputs that are already on the device.

    python benchmarks/model.py [CONFIG] [--config.KEY=VALUE ...]

It prints one JSON object, and needs no dataset, text encoder or simulator.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lbm_jax.cli.options import split_overrides
from lbm_jax.errors import LbmError
from lbm_jax.model import flow
from lbm_jax.model.network import Network
from lbm_jax.model.weights import Skeleton
from lbm_jax.robot.batch import Batch, Observation, Text
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.embodiment import load_embodiment
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Scaling, Statistics
from lbm_jax.training.config import TrainConfig, load_config
from lbm_jax.training.sharding import make_mesh
from lbm_jax.training.step import Trainer

TEXT_TOKENS, TEXT_FEATURES = 16, 512
ROUNDS, CALLS_PER_ROUND = 7, 10


def random_inputs(config: TrainConfig, layout: Layout, size: int, shards: int) -> tuple[Batch, Text]:
    rng, atlas, model = np.random.default_rng(0), layout.embodiment("atlas"), config.model
    shapes = (atlas.state_size,), (atlas.chunk_steps(model.horizon), atlas.action_size)
    unscaled = Statistics(*(Scaling(np.zeros(shape), np.ones(shape)) for shape in shapes))
    codec = Codec(layout, {"atlas": unscaled}, CodecSettings(horizon=model.horizon, image_size=model.image.size))
    state, actions = (rng.normal(size=(size, *shape)) for shape in shapes)
    pictures = dict.fromkeys(atlas.cameras, rng.integers(256, size=(model.image.size,) * 2 + (3,), dtype=np.uint8))
    cameras = len(pictures)
    images = codec.encode_images([pictures] * size, shards=shards, capacity=cameras * size // shards, cameras=cameras)
    body, rows = codec.encode_state("atlas", state), np.arange(size, dtype=np.int32)
    encoded = codec.encode_actions("atlas", actions, state)
    tokens = rng.normal(size=(size, TEXT_TOKENS, TEXT_FEATURES)).astype(np.float16)
    batch = Batch(Observation(body, images), rows, encoded, body.step_mask, rows, rows, rows)
    return batch, Text(tokens, np.ones(tokens.shape[:2], bool))


def measure(call: Callable[[], Any], calls: int) -> dict[str, float]:
    """The median over rounds. A round waits for the device once, after `calls` calls."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(count)])
        return (time.perf_counter() - start) / count

    first = seconds(1)
    rounds = [seconds(calls) for _ in range(ROUNDS * CALLS_PER_ROUND // calls)]
    return {"compile_seconds": round(first, 1), "milliseconds": round(1000 * statistics.median(rounds), 2)}


def run(config: TrainConfig) -> dict[str, Any]:
    layout = Layout.of([load_embodiment(name) for name in ("atlas", "atlas_mts", "ramen")])
    skeleton = Skeleton(lambda rngs: Network(config.model, layout, TEXT_FEATURES, rngs=rngs))
    mesh = make_mesh(config.fsdp, config.batch_size)
    trainer = Trainer(skeleton, config, mesh)
    state, inputs = trainer.initial_state(), trainer.place(*random_inputs(config, layout, config.batch_size, mesh.size))

    def step() -> Any:
        nonlocal state
        state, metrics = trainer.step(state, *inputs)
        return metrics

    train_step = measure(step, CALLS_PER_ROUND)
    one, text = random_inputs(config, layout, 1, 1)
    arguments = jax.device_put((jax.device_get(state.ema), one.observation, text, one.actions, ~one.recorded))
    sample = jax.jit(lambda weights, *rest: flow.sample_chunks(skeleton.bind(weights), *rest))
    return {
        "device": f"{mesh.size} x {jax.devices()[0].device_kind}",
        "jax": jax.__version__,
        "parameters": sum(map(math.prod, skeleton.shapes.values())),
        "batch_size": config.batch_size,
        "train_step": train_step,
        "samples_per_second": round(1000 * config.batch_size / train_step["milliseconds"]),
        "inference": measure(lambda: sample(*arguments), 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs="?", default="tiny")
    try:
        words, overrides = split_overrides(sys.argv[1:])
        print(json.dumps(run(load_config(parser.parse_args(words).config, overrides))))
    except LbmError as error:
        parser.exit(2, f"{error}\n")
