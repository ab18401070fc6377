"""Brings a checkpoint from a bucket to a host's disk: once for all of its processes, and only the chunks they need."""

import collections
import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import filelock
import jax

from lbm_jax.io import buckets, cache
from lbm_jax.io.buckets import BucketPath
from lbm_jax.runtime import distributed

_ARRAY_FILE = "/.zarray"  # It gives the shape of an array and of its chunks, which lie beside it.


def is_chunk(name: str) -> bool:
    """Returns whether a file is an array's chunk, named like `3.0`. All other files are the same on every host."""
    return bool(re.fullmatch(r"\d+(\.\d+)*", name.rpartition("/")[2]))


class Download:
    """Fills a folder that the host's processes share."""

    def __init__(self, remote: BucketPath) -> None:
        self._remote = remote
        self._names = set(buckets.walk(remote))
        self.folder = cache.place(
            "runs", [remote.scheme, remote.bucket, remote.key.rpartition("/")[0], "download"]
        ).resolve()

    def fetch_metadata(self) -> None:
        """Downloads all but the arrays' chunks."""
        self._fetch(name for name in self._names if not is_chunk(name))

    def fetch_chunks(self, like: Any) -> None:
        """Downloads the chunks that this process reads in restoring a tree with the shardings of `like`."""
        # By shape, which spares knowing how Orbax names the arrays.
        regions: dict[tuple[int, ...], list[Sequence[slice]]] = collections.defaultdict(list)
        for array in jax.tree.leaves(like):
            if sharding := getattr(array, "sharding", None):
                regions[array.shape] += sharding.addressable_devices_indices_map(array.shape).values()
            else:
                regions[array.shape].append((slice(None),) * array.ndim)
        wanted = set()
        for name in (name for name in self._names if name.endswith(_ARRAY_FILE)):
            with contextlib.suppress(ValueError, KeyError):  # Orbax reports a damaged file.
                stored = json.loads((self.folder / name).read_bytes())
                for region in regions[tuple(stored["shape"])]:
                    chunks = _chunks_in(region, stored["shape"], stored["chunks"])
                    wanted |= {f"{name.removesuffix(_ARRAY_FILE)}/{chunk}" for chunk in chunks}
        self._fetch(wanted & self._names)

    def _fetch(self, names: Iterable[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / ".lock"):
            absent = [name for name in names if not (self.folder / name).exists()]
            buckets.download({self._remote / name: self.folder / name for name in absent})


@contextlib.contextmanager
def downloading(remote: BucketPath) -> Iterator[Download]:
    """Yields a checkpoint's download with its metadata, and removes it afterwards. Every process must call it."""
    download = Download(remote)
    shutil.rmtree(download.folder, ignore_errors=True)  # A killed job may have left another checkpoint there.
    distributed.wait_for_all("download")
    download.fetch_metadata()
    yield download
    distributed.wait_for_all("download")
    shutil.rmtree(download.folder, ignore_errors=True)


def _chunks_in(region: Sequence[slice], shape: Sequence[int], chunk: Sequence[int]) -> Iterator[str]:
    bounds = [part.indices(length)[:2] for part, length in zip(region, shape, strict=True)]
    axes = [range(start // size, -(-end // size)) for (start, end), size in zip(bounds, chunk, strict=True)]
    return (".".join(map(str, place)) or "0" for place in itertools.product(*axes))
