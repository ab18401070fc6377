"""A config's model with random weights, on random Atlas inputs. It needs no dataset, hub or simulator."""

import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.flops import batch_flops
from lbm_jax.model.network import make_skeleton
from lbm_jax.model.params import Skeleton
from lbm_jax.model.sampler import Sampler
from lbm_jax.robot.batch import Batch, Observation, Text
from lbm_jax.robot.codec import Codec
from lbm_jax.robot.embodiment import load_embodiment
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Scaling, Statistics
from lbm_jax.runtime import devices
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.sharding import make_mesh
from lbm_jax.training.step import Trainer

TEXT_TOKENS, TEXT_FEATURES = 16, 768
ATLAS = load_embodiment("atlas")
LAYOUT = Layout.of([ATLAS])

Timed = Callable[[], float]  # Returns the seconds of one call.


def skeleton(config: TrainConfig) -> Skeleton[BaseNetwork]:
    return make_skeleton(config.model, LAYOUT, TEXT_FEATURES)


def random_inputs(config: TrainConfig, size: int, shards: int) -> tuple[Batch, Text]:
    rng, model, frames = np.random.default_rng(0), config.model, 1 + config.model.history
    shapes = (ATLAS.state_size,), (ATLAS.chunk_steps(model.horizon), ATLAS.action_size)
    unscaled = Statistics(*(Scaling(np.zeros(shape), np.ones(shape)) for shape in shapes))
    codec = Codec(LAYOUT, {"atlas": unscaled}, model.codec_settings.model_copy(update={"image_crop": 1}))
    states, actions = rng.normal(size=(size, frames, *shapes[0])), rng.normal(size=(size, *shapes[1]))
    camera_images = dict.fromkeys(ATLAS.cameras, rng.integers(256, size=(model.image.size,) * 2 + (3,), dtype=np.uint8))
    samples = [camera_images, *[camera_images if model.history_images else {}] * model.history] * size
    capacity = sum(map(len, samples)) // shards
    images, places = codec.pack_images(samples, shards=shards, capacity=capacity, cameras=len(camera_images))
    images.pixels[tuple(np.transpose(places))] = camera_images[ATLAS.cameras[0]]
    body, rows = codec.encode_state("atlas", states), np.arange(size, dtype=np.int32)
    encoded = codec.encode_actions("atlas", actions, states[:, 0])
    tokens = rng.normal(size=(size, TEXT_TOKENS, TEXT_FEATURES)).astype(np.float16)
    batch = Batch(Observation(body, images), rows, encoded, body.step_mask, rows, rows, rows)
    return batch, Text(tokens, np.ones(tokens.shape[:2], bool))


def inference(config: TrainConfig, onnx_folder: Path | None = None, quantise: bool = False) -> Timed:
    """From the host's arrays to a chunk on the host: with JAX, or with an ONNX export in that empty folder."""
    rng = np.random.default_rng(0)
    network = skeleton(config)
    weights = {path: 0.04 * (rng.random(shape, np.float32) - 0.5) for path, shape in network.shapes.items()}
    one, text = random_inputs(config, 1, 1)
    padding = (0, 0), (0, config.model.text.max_tokens - TEXT_TOKENS)  # As a policy pads every prompt.
    text = Text(np.pad(text.tokens, (*padding, (0, 0))), np.pad(text.mask, padding))
    inputs = one.observation, text, one.actions, ~one.recorded
    if onnx_folder:
        from lbm_jax.policy.base import Inputs
        from lbm_jax.policy.onnx import runtime, writing

        network = make_skeleton(writing.for_export(config.model, config.model.euler_steps), LAYOUT, TEXT_FEATURES)
        writing.write_chunks(onnx_folder, network, weights, [Inputs(*inputs)], quantise)
        sample = runtime.Graphs(onnx_folder, None, quantise).sample
    else:
        sample = Sampler(network, weights, config.model)

    def call() -> float:
        start = time.perf_counter()
        np.asarray(sample(*inputs))
        return time.perf_counter() - start

    return call


def training(config: TrainConfig) -> tuple[Timed, float]:
    """The whole step, on a batch that is already on the devices, and the seconds that it would take at their peak."""
    network, mesh = skeleton(config), make_mesh(config.fsdp, config.batch_size)
    trainer = Trainer(network, config, mesh)
    on_host = random_inputs(config, config.batch_size, mesh.size * trainer.microbatches)
    state, inputs = trainer.initial_state(), trainer.place(*on_host)
    steps = 1 if jax.default_backend() == "cpu" else 5  # As in training, an accelerator's steps are queued.

    def call() -> float:
        nonlocal state
        start = time.perf_counter()
        for _ in range(steps):
            state, _ = trainer.step(state, *inputs)
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / steps

    peak = mesh.size * devices.peak_flops(devices.compute_dtype(config.model.dtype))
    return call, batch_flops(network.module.multiply_adds(config.flow.draws), *on_host) / peak
