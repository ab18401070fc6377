"""Copies blocks of images from a bucket to the host's disk, in few requests and before they are needed.

The training process fetches ahead, and its workers read the copies. A worker that comes first fetches the block itself.
"""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np

from lbm_jax.data.datasets.image_reader import ByteRange, byte_ranges, damaged
from lbm_jax.data.sources.source import Source
from lbm_jax.data.streams import Block, Streams
from lbm_jax.errors import LbmError, StorageError
from lbm_jax.io import buckets, storage
from lbm_jax.io.buckets import BucketPath

_BLOCKS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class BlockCache:
    """Keeps each block as one file: a line of JSON that lists its ranges, and then their bytes."""

    folder: Path
    streams: Streams
    sources: Mapping[int, Source]  # Those that are read from a bucket, by their numbers in the mixture.
    history: Mapping[int, Sequence[int]]  # By source: how many steps earlier a sample has images too.

    def path(self, block: Block) -> Path:
        """Returns the file of a block, whether or not it has been fetched."""
        return self.folder / f"{block.source}-{block.number}"

    def read(self, block: Block, wanted: ByteRange) -> bytes:
        """Returns a range of a file from the block's copy, or from the file itself if the copy lacks it."""
        path, offset, length = wanted
        with self._open(block) as file:
            for name, start, size in json.loads(file.readline()):
                if start <= offset and offset + length <= start + size and name == str(path):
                    file.seek(offset - start, os.SEEK_CUR)
                    return file.read(length)
                file.seek(size, os.SEEK_CUR)
        return storage.read_range(*wanted)

    def fetch(self, block: Block) -> None:
        """Copies a block, unless it is there. It waits for any other thread or process that is copying it."""
        path = self.path(block)
        with filelock.FileLock(path.with_suffix(".lock")):
            if path.exists():
                return
            ranges = buckets.merge_ranges(self._ranges(block))
            try:
                contents = buckets.read_each(ranges)
            except FileNotFoundError as error:
                raise damaged(error.filename, "is missing") from None
            listed = [(str(name), start, len(each)) for (name, start, _), each in zip(ranges, contents, strict=True)]
            try:
                with path.with_suffix(".partial").open("wb") as file:
                    file.writelines([json.dumps(listed).encode(), b"\n", *contents])
            except OSError as error:
                raise StorageError(
                    f"Cannot keep images from the bucket in {self.folder} ({error.strerror}). Set TMPDIR to a larger "
                    "disk, or lower --config.frame_cache_gb."
                ) from None
            path.with_suffix(".partial").replace(path)

    def remove(self, block: Block) -> None:
        """Removes a block's copy. Whoever has it open reads on."""
        self.path(block).unlink(missing_ok=True)
        self.path(block).with_suffix(".lock").unlink(missing_ok=True)

    def _open(self, block: Block) -> BinaryIO:
        while True:
            with contextlib.suppress(FileNotFoundError):
                return self.path(block).open("rb")
            self.fetch(block)

    def _ranges(self, block: Block) -> list[buckets.Range]:
        source = self.sources[block.source]
        frames = self.streams.frames_of(block)
        if steps := self.history[block.source]:
            frames = np.union1d(frames, source.history(frames, steps).frames)
        images = [image for sample in source.real_images(frames) for image in sample.values()]
        return [(path, start, size) for path, start, size in byte_ranges(images) if isinstance(path, BucketPath)]


class Prefetcher:
    """Fetches blocks in the background, and removes the oldest ones that have left their windows."""

    def __init__(self, cache: BlockCache, threads: concurrent.futures.Executor, limit: float) -> None:
        """Takes `limit`, the bytes up to which blocks are kept for a later epoch."""
        self._cache = cache
        self._threads = threads
        self._limit = limit
        self._expiries: dict[Block, int] = {}  # The least recently wanted comes first.
        self._sizes: dict[Block, int] = {}

    def want(self, blocks: Iterable[tuple[Block, int]]) -> None:
        """Starts to fetch blocks, each of which is needed until its step."""
        for block, expires in blocks:
            if block not in self._expiries and not self._cache.streams.is_sparse(block):
                self._threads.submit(self._fetch, block)
            self._expiries[block] = max(expires, self._expiries.pop(block, 0))

    def reach(self, step: int) -> None:
        """Notes that all the steps before this one have their batches."""
        excess = sum(list(self._sizes.values())) - self._limit
        for block, expires in list(self._expiries.items()):
            if excess <= 0:
                break
            if expires <= step:
                self._cache.remove(block)
                del self._expiries[block]
                excess -= self._sizes.pop(block, 0)

    def _fetch(self, block: Block) -> None:
        with contextlib.suppress(LbmError, OSError):  # Whoever needs the block tries again, and reports the cause.
            self._cache.fetch(block)
            self._sizes[block] = self._cache.path(block).stat().st_size


@contextlib.contextmanager
def prefetching(cache: BlockCache, limit: float) -> Iterator[Prefetcher]:
    """Yields a prefetcher, and drops the fetches that have not begun by the end of the block."""
    threads = concurrent.futures.ThreadPoolExecutor(_BLOCKS_AT_ONCE)
    try:
        yield Prefetcher(cache, threads, limit)
    finally:
        threads.shutdown(cancel_futures=True)
