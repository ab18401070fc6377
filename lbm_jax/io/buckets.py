"""Objects in `gs://` and `s3://` buckets, with retries. A write is whole or not at all."""

import bisect
import concurrent.futures
import contextlib
import dataclasses
import datetime
import errno
import functools
import io
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from lbm_jax.errors import BucketError, BucketOutage
from lbm_jax.io import atomic

SCHEMES = ("gs", "s3")
IN_FLIGHT = 256  # Concurrent reads per process. Only concurrency hides the latency of small ones.

_STREAM_BUFFER = 16 * 2**20
_LARGEST_MERGED = 32 * 2**20  # Bytes. A larger request would risk the timeout, and cost much to repeat.
_UNWANTED_SHARE = 0.5  # The bytes of the gaps that merged reads may include, for each wanted byte.
_FILES_AT_ONCE = 32
_RETRIES: Any = {
    "max_retries": 10,
    "retry_timeout": datetime.timedelta(minutes=3),
    "backoff": {
        "init_backoff": datetime.timedelta(milliseconds=20),
        "max_backoff": datetime.timedelta(seconds=15),
        "base": 3,
    },
}
_PUBLIC = "LBM_PUBLIC_BUCKETS"  # obstore's own variables would also unsign the requests to a private bucket.
_CREDENTIALS = {
    "gs": f"Log in with `gcloud auth application-default login`, or name a public bucket in {_PUBLIC}",
    "s3": f"Set AWS_REGION, and either AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or a public bucket in {_PUBLIC}",
}


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """Names an object or a folder in a bucket. It joins and prints like a `Path`."""

    scheme: str
    bucket: str
    key: str

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, key=f"{self.key}/{name}".strip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


Range = tuple[BucketPath, int, int]  # An object, an offset and a length.


def list_folder(folder: BucketPath) -> tuple[dict[str, tuple[int, str]], list[str]]:
    """Returns each object's size and ETag by name, and the names of the subfolders."""
    listed = _request(folder, lambda store: store.list_with_delimiter(folder.key or None))
    files = {
        each["path"].rpartition("/")[2]: (each["size"], each["e_tag"] or str(each["last_modified"]))
        for each in listed["objects"]
    }
    return files, [prefix.rpartition("/")[2] for prefix in listed["common_prefixes"]]


def read_range(path: BucketPath, offset: int, length: int) -> bytes:
    """Returns `length` bytes of an object, from `offset` on."""
    return bytes(_request(path, lambda store: store.get_range(path.key, start=offset, length=length)))


def read_each(ranges: Sequence[Range]) -> list[bytes]:
    """Reads each range with a request of its own, concurrently, and returns them in order."""
    return list(_threads().map(lambda each: read_range(*each), ranges))


def read_ranges(ranges: Sequence[Range]) -> list[bytes]:
    """Reads many ranges concurrently, with one request for those that lie close together. Returns them in order."""
    merged = merge_ranges(ranges)
    contents = read_each(merged)
    starts = [each[:2] for each in merged]
    found = []
    for path, offset, length in ranges:
        place = bisect.bisect_right(starts, (path, offset)) - 1
        skipped = offset - starts[place][1]
        found.append(contents[place][skipped : skipped + length])
    return found


def merge_ranges(ranges: Iterable[Range]) -> list[Range]:
    """Returns fewer, sorted ranges that cover the given ones. It bridges the smallest gaps, within a budget."""
    apart = _joined(sorted(ranges), set())
    gaps = sorted(
        (start - offset - length, place)
        for place, ((before, offset, length), (path, start, _)) in enumerate(itertools.pairwise(apart), 1)
        if path == before and start >= offset + length
    )
    budget = _UNWANTED_SHARE * sum(length for _, _, length in apart)
    totals = itertools.accumulate(gap for gap, _ in gaps)
    return _joined(apart, {place for (_, place), total in zip(gaps, totals, strict=True) if total <= budget})


def _joined(ranges: Sequence[Range], bridged: Collection[int]) -> list[Range]:
    """Joins each sorted range to the one before it if they overlap, or if its place is in `bridged`."""
    joined: list[Range] = []
    for place, (path, offset, length) in enumerate(ranges):
        if joined and joined[-1][0] == path:
            _, start, size = joined[-1]
            whole = max(size, offset + length - start)
            if offset < start + size or (place in bridged and whole <= _LARGEST_MERGED):
                joined[-1] = path, start, whole
                continue
        joined.append((path, offset, length))
    return joined


def open_stream(path: BucketPath) -> BinaryIO:
    """Opens an object as a file. obstore's own reader would bypass this module's retries and error messages."""
    return io.BufferedReader(_Stream(path), _STREAM_BUFFER)


def read_versioned(path: BucketPath) -> tuple[bytes, Any] | None:
    """Returns a small object's content and its version for `replace`, or None if it is absent."""

    def get(store: Any) -> tuple[bytes, Any]:
        response = store.get(path.key)
        version = {key: response.meta[key] for key in ("e_tag", "version") if response.meta[key]}
        return bytes(response.bytes()), version

    try:
        return _request(path, get)
    except FileNotFoundError:
        return None


def replace(path: BucketPath, content: bytes, version: Any) -> None:
    """Writes an object only if it still has that `version`, or for None is still absent. Otherwise it does nothing."""
    from obstore import exceptions

    def put(store: Any) -> None:
        with contextlib.suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
            store.put(path.key, content, mode=version or "create")

    _request(path, put, "write")


def upload(files: Mapping[BucketPath, Path | bytes]) -> None:
    """Uploads a local file or bytes to each path, several at once."""
    _each(lambda path: _request(path, lambda store: store.put(path.key, files[path]), "write"), files)


def download(files: Mapping[BucketPath, Path]) -> None:
    """Downloads each object to its local path atomically, several at once."""

    def copy(path: BucketPath) -> None:
        with open_stream(path) as stream, atomic.replacing(files[path]) as scratch, scratch.open("wb") as file:
            shutil.copyfileobj(stream, file, _STREAM_BUFFER)

    _each(copy, files)


def exists(path: BucketPath) -> bool:
    """Tells whether there is such an object."""
    try:
        _request(path, lambda store: store.head(path.key))
    except FileNotFoundError:
        return False
    return True


def walk(folder: BucketPath) -> list[str]:
    """Returns the objects at any depth in a folder, by their paths relative to it."""
    objects = _request(folder, lambda store: store.list(folder.key).collect())
    return [each["path"].removeprefix(f"{folder.key}/") for each in objects]


def delete(paths: Iterable[BucketPath]) -> None:
    """Deletes objects, and ignores those that are already gone."""

    def one(path: BucketPath) -> None:
        with contextlib.suppress(FileNotFoundError):
            _request(path, lambda store: store.delete(path.key), "delete")

    _each(one, paths)


def _each(function: Callable[[BucketPath], Any], paths: Iterable[BucketPath]) -> None:
    with concurrent.futures.ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(function, paths))


class _Stream(io.RawIOBase):
    def __init__(self, path: BucketPath) -> None:
        self._path = path
        self._position = 0
        self._size: int = _request(path, lambda store: store.head(path.key))["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        # A bounded request stays within the timeout, and costs little to repeat.
        if length := max(0, min(len(buffer), _STREAM_BUFFER, self._size - self._position)):
            content = read_range(self._path, self._position, length)
            length = len(content)
            buffer[: len(content)] = content
            self._position += length
        return length


@functools.cache
def _threads() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(IN_FLIGHT)


@functools.cache
def _store(scheme: str, bucket: str) -> Any:
    """Returns the bucket's client, which takes credentials and endpoints from the environment."""
    from obstore import store

    # Plain HTTP is only ever used with an endpoint that the user set to it.
    options: Any = {"allow_http": True, "timeout": "120s"}
    kind = store.GCSStore if scheme == "gs" else store.S3Store
    is_public = bucket in re.split(r"[,\s/]+", os.environ.get(_PUBLIC, ""))
    config: Any = {"skip_signature": True} if is_public else {}
    return kind(bucket, client_options=options, retry_config=_RETRIES, **config)


def _request(path: BucketPath, send: Callable[[Any], Any], verb: str = "read", attempts: int = 10) -> Any:
    """Calls `send` with the bucket's client, and turns its errors, which run to many lines, into short ones."""
    from obstore import exceptions

    try:
        return send(_store(path.scheme, path.bucket))
    except (FileNotFoundError, exceptions.NotFoundError):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from None
    except (exceptions.BaseError, OSError, ValueError) as error:
        cause = " ".join(str(error).partition("\n\nDebug source")[0].split())
    if "body error" in cause and attempts > 1:  # The client retries all else, but not a listing that was cut off.
        return _request(path, send, verb, attempts - 1)
    code = re.search(r"<Code>(\w+)</Code>", cause)
    is_outage = re.search(r"error sending request|timed out|status code: (5\d\d|429)", cause)
    raise (BucketOutage if is_outage else BucketError)(
        f"Cannot {verb} {path}: {code[1] if code else cause[-200:]}. Check the address and the network. "
        f"{_CREDENTIALS[path.scheme]}."
    )
