"""Keeps a frozen image encoder's features on the host's disk, so that each distinct image is encoded only once.

An image is known by its pixels and its augmentation, which is the same whenever its sample is drawn. Every one is
encoded by the same code, in a group of the same size, so a batch does not depend on what the cache already has.
"""

import collections
import hashlib
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8, UInt32

from lbm_jax.io import cache
from lbm_jax.model.augmentation import change_image
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.config import AugmentConfig
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.model.sampler import for_inference
from lbm_jax.robot.batch import Batch

_VERSION = 2
_CHECKSUM_BYTES = 4
_GROUP_PIXELS = 320**2  # With fewer in a call, reading the weights takes longer than the matmuls.


class FeatureCache:
    """Replaces a batch's pixels by their features. It stores up to `limit` bytes, and half of the free disk."""

    def __init__(self, skeleton: Skeleton[BaseNetwork], weights: Weights, limit: float, augment: AugmentConfig) -> None:
        """`weights` are the whole arrays of the image encoder, on the host."""
        config = skeleton.module.config
        encoder = skeleton.module.image_encoder
        size = config.image.size
        self._augments = augment.changes_images
        self._group = max(1, _GROUP_PIXELS // size**2)

        def encode(
            weights: Weights, pixels: UInt8[Array, "group size size 3"], seeds: UInt32[Array, "group 2"]
        ) -> Float[Array, "group side side channels"]:
            def change(image: Array, seed: Array) -> Array:
                return change_image(image, jax.random.fold_in(jax.random.key(seed[0]), seed[1]), augment)

            network = skeleton.bind(dict.fromkeys(skeleton.shapes) | weights)
            return getattr(network, encoder.scope)(jax.vmap(change)(pixels, seeds) if self._augments else pixels)

        self._weights = for_inference(skeleton, weights)
        # GPUs would share the tuning of its kernels, and wait for processes that never compile it.
        self._encode = jax.jit(encode, compiler_options={"xla_gpu_shard_autotuning": False})
        self._like = jax.eval_shape(encode, weights, np.zeros((1, size, size, 3), np.uint8), np.zeros((1, 2), "u4"))
        digests = {path: hashlib.sha256(np.ascontiguousarray(each).data).hexdigest() for path, each in weights.items()}
        computed = [config.dtype, config.cudnn, jax.local_devices()[0].device_kind, jax.__version__]
        key = [_VERSION, encoder.model_dump(mode="json"), digests, augment.model_dump(), computed]
        self._folder = cache.place("features", key)
        self._folder.mkdir(parents=True, exist_ok=True)
        used = sum(path.stat().st_size for path in self._folder.glob("*/*.bin"))
        self._spare = min(limit - used, shutil.disk_usage(self._folder).free / 2)

    def __call__(self, batch: Batch) -> Batch:
        images = batch.observation.images
        shards, capacity = images.camera.shape
        pixels = images.pixels.reshape(-1, *images.pixels.shape[2:])
        frames = np.take_along_axis(batch.frame.reshape(shards, -1), images.owner, axis=1)
        seeds = np.stack([frames.ravel(), images.camera.ravel()], axis=1).astype(np.uint32) * self._augments
        places = images.place.reshape(shards, -1)
        used = (places + capacity * np.arange(shards)[:, None])[places >= 0]

        features = np.zeros((len(pixels), *self._like.shape[1:]), self._like.dtype)
        missing = collections.defaultdict(list)  # The places of each image that has no file.
        for place in used:
            path = self._path(pixels[place], seeds[place])
            if (content := _read(path)) is None:
                missing[path].append(place)
            else:
                features[place] = np.frombuffer(content, features.dtype).reshape(features.shape[1:])
        paths = list(missing)
        for first in range(0, len(paths), self._group):
            group = paths[first : first + self._group]
            padded = np.resize([missing[path][0] for path in group], self._group)
            encoded = np.asarray(self._encode(self._weights, pixels[padded], seeds[padded]))
            for path, own in zip(group, encoded, strict=False):
                features[missing[path]] = own
                self._store(path, own.tobytes())
        return batch.with_pixels(features.reshape(shards, capacity, *features.shape[1:]))

    def _path(self, image: UInt8[np.ndarray, "size size 3"], seed: UInt32[np.ndarray, " 2"]) -> Path:
        name = hashlib.sha256(seed.tobytes() + image.tobytes()).hexdigest()[:32]
        return self._folder / name[:2] / f"{name}.bin"

    def _store(self, path: Path, content: bytes) -> None:
        if len(content) + _CHECKSUM_BYTES <= self._spare:
            path.parent.mkdir(exist_ok=True)
            self._spare -= path.write_bytes(_checksum(content) + content)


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
