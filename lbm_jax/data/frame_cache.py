"""Keeps a source's images in the cache at the model's size, where decoding them for every draw would starve training.

The cached images are exactly those that the loader would make, so the batches do not depend on it.
"""

import concurrent.futures
import functools
import shutil
from collections.abc import Iterator, Sequence

import numpy as np

from lbm_jax.data.datasets.image_reader import read_images
from lbm_jax.data.datasets.table import Rows, Table
from lbm_jax.data.sources.source import Source
from lbm_jax.io import cache
from lbm_jax.parallel import usable_cores
from lbm_jax.progress import progress_bar
from lbm_jax.robot.codec import CodecSettings, resize

_VERSION = 1
_KIND = "frames"
_BLOCK_FRAMES = 512
_MAX_THREADS = 16
_LEAST_SHRINKING = 2  # Stored pixels per model pixel. A smaller image file decodes quickly enough.


def cache_frames(
    sources: Sequence[Source], draws: Sequence[float], settings: CodecSettings, limit: float
) -> dict[str, Table]:
    """Returns each camera's `[frames, size, size, 3]` images by source, for the sources that are worth caching.

    `draws` are the frames that will be read of each. The most read come first, until `limit` bytes or half of the free
    disk are used.
    """
    cache.root().mkdir(parents=True, exist_ok=True)
    reads = {source.name: count / source.index.episode_starts[-1] for source, count in zip(sources, draws, strict=True)}
    free = shutil.disk_usage(cache.root()).free / 2
    tables = {}
    for source in sorted(sources, key=lambda each: -reads[each.name]):
        size = int(source.index.episode_starts[-1]) * len(source.spec.cameras) * 3 * settings.image_size**2
        if not 0 < size <= limit:
            continue
        resizing = settings.model_dump(include={"image_size", "image_crop", "image_filter"})
        key = [
            _VERSION,
            source.selection.key,
            repr(source.views),
            source.spec.model_dump(include={"cameras"}),
            resizing,
        ]
        if cache.has(_KIND, key) or (size <= free and reads[source.name] >= 1 and _is_slow(source, settings)):
            tables[source.name] = Table.cached(_KIND, key, functools.partial(_resized, source, settings), shared=False)
            limit -= size
            free -= size
    return tables


def _is_slow(source: Source, settings: CodecSettings) -> bool:
    images = list(source.images(source.selection.frames("training", np.zeros(1, int)))[0].values())
    if any(image.reader.is_video for image in images):
        return True
    return any(pixels.size >= _LEAST_SHRINKING * 3 * settings.image_size**2 for _, pixels in read_images(images))


def _resized(source: Source, settings: CodecSettings) -> Iterator[Rows]:
    total = int(source.index.episode_starts[-1])
    used = np.concatenate([source.selection.episodes("training"), source.selection.episodes("held_out")])

    def block(first: int) -> Rows:
        frames = np.arange(first, min(first + _BLOCK_FRAMES, total))
        places = np.flatnonzero(np.isin(source.index.episode_of(frames), used))  # The others may be damaged.
        samples = source.images(frames[places])
        rows = {}
        for camera in source.spec.cameras:
            rows[camera] = np.zeros((len(frames), settings.image_size, settings.image_size, 3), np.uint8)
            for place, pixels in read_images([sample[camera] for sample in samples]):
                rows[camera][places[place]] = resize(pixels, settings)
        return rows

    firsts = range(0, total, _BLOCK_FRAMES)
    count = min(usable_cores(), _MAX_THREADS)
    with (
        concurrent.futures.ThreadPoolExecutor(count) as threads,
        progress_bar(f"Caching {source.name}", total) as update,
    ):
        for start in range(0, len(firsts), count):
            yield from threads.map(block, firsts[start : start + count])
            update(min(total, (start + count) * _BLOCK_FRAMES))
