"""Keeps a frozen image encoder's features on the host's disk, so that each distinct image is encoded only once.

An image is known by its pixels. Every one is encoded alone and by the same code, so a batch does not depend on what
the cache already has.
"""

import hashlib
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from lbm_jax.io import cache
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.robot.batch import Batch

_VERSION = 1
_CHECKSUM_BYTES = 4


class FeatureCache:
    """Replaces a batch's pixels by their features. It stores up to `limit` bytes, and half of the free disk."""

    def __init__(self, skeleton: Skeleton[BaseNetwork], weights: Weights, limit: float) -> None:
        """`weights` are the whole arrays of the image encoder, on the host."""
        config = skeleton.module.config
        encoder = skeleton.module.image_encoder

        def encode(weights: Weights, pixels: UInt8[Array, "size size 3"]) -> Float[Array, "side side channels"]:
            network = skeleton.bind(dict.fromkeys(skeleton.shapes) | weights)
            return getattr(network, encoder.scope)(pixels[None])[0]

        device = jax.local_devices()[0]
        self._weights = jax.device_put(weights, device)
        # GPUs would share the tuning of its kernels, and wait for processes that never compile it.
        self._encode = jax.jit(encode, compiler_options={"xla_gpu_shard_autotuning": False})
        image = jax.ShapeDtypeStruct((config.image.size, config.image.size, 3), np.uint8)
        self._like = jax.eval_shape(encode, weights, image)
        digests = {path: hashlib.sha256(np.ascontiguousarray(each).data).hexdigest() for path, each in weights.items()}
        computed = [config.dtype, config.scan, config.cudnn, device.device_kind, jax.__version__]
        self._folder = cache.place("features", [_VERSION, encoder.model_dump(mode="json"), digests, computed])
        self._folder.mkdir(parents=True, exist_ok=True)
        used = sum(path.stat().st_size for path in self._folder.glob("*/*.bin"))
        self._spare = min(limit - used, shutil.disk_usage(self._folder).free / 2)

    def __call__(self, batch: Batch) -> Batch:
        pixels = batch.observation.images.pixels
        features = np.stack([self._features(image) for image in pixels.reshape(-1, *pixels.shape[2:])])
        return batch.with_pixels(features.reshape(*pixels.shape[:2], *self._like.shape))

    def _features(self, image: UInt8[np.ndarray, "size size 3"]) -> Float[np.ndarray, "side side channels"]:
        name = hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:32]
        path = self._folder / name[:2] / f"{name}.bin"
        if (content := _read(path)) is None:
            content = np.asarray(self._encode(self._weights, image)).tobytes()
            if len(content) + _CHECKSUM_BYTES <= self._spare:
                path.parent.mkdir(exist_ok=True)
                self._spare -= path.write_bytes(_checksum(content) + content)
        return np.frombuffer(content, self._like.dtype).reshape(self._like.shape)


def _read(path: Path) -> bytes | None:
    """Returns a file's features, or None if it is absent, damaged or still being written."""
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(content) else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
