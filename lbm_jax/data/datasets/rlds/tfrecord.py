"""Records, and TFRecord's framing of them, which TFDS does not offer without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol

from lbm_jax.data.datasets.image_reader import checksum, damaged
from lbm_jax.io import storage
from lbm_jax.io.storage import Location

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


class Record(NamedTuple):
    """Holds one stored episode. It lies at `offset` in its shard, or in its unpacked chunk where it has one."""

    content: bytes
    offset: int
    chunk: tuple[int, int] = (0, 0)  # Offset and length in the shard.


class RecordFile(Protocol):
    """Reads a file of records. Every way of reading verifies the record's checksum."""

    def __iter__(self) -> Iterator[Record]: ...
    def __len__(self) -> int: ...
    def read(self, number: int) -> bytes:
        """Returns one record's content."""


def write_record(file: BinaryIO, payload: bytes) -> None:
    """Appends one record with TFRecord's length header and checksums."""
    file.write(_HEADER.pack(len(payload), checksum(struct.pack("<Q", len(payload)))))
    file.write(payload)
    file.write(_FOOTER.pack(checksum(payload)))


class TfRecordFile:
    """Reads a TFRecord shard, in order or by record number."""

    def __init__(self, path: Location, size: int) -> None:
        self._path = path
        self._size = size

    def __iter__(self) -> Iterator[Record]:
        position = 0
        with storage.open_stream(self._path) as file:
            while position < self._size:
                offset, length = self._span(position, file.read(_HEADER.size))
                yield Record(self._checked(offset, file.read(length), file.read(_FOOTER.size)), offset)
                position = offset + length + _FOOTER.size

    def __len__(self) -> int:
        return len(self._spans)

    def read(self, number: int) -> bytes:
        """Returns one record, after verifying its checksum."""
        offset, length = self._spans[number]
        stored = storage.read_range(self._path, offset, length + _FOOTER.size)
        return self._checked(offset, stored[:length], stored[length:])

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int]]:
        """Returns each record's offset and length, reading only the headers."""
        spans = []
        position = 0
        while position < self._size:
            spans.append(self._span(position, storage.read_range(self._path, position, _HEADER.size)))
            position = sum(spans[-1]) + _FOOTER.size
        return spans

    def _span(self, position: int, header: bytes) -> tuple[int, int]:
        if len(header) < _HEADER.size:
            raise damaged(self._path, "is cut short")
        length, expected = _HEADER.unpack(header)
        if checksum(header[:8]) != expected:
            raise damaged(self._path, f"has no valid record header at byte {position}")
        if position + _HEADER.size + length + _FOOTER.size > self._size:
            raise damaged(self._path, "is cut short")
        return position + _HEADER.size, length

    def _checked(self, offset: int, payload: bytes, footer: bytes) -> bytes:
        if footer != _FOOTER.pack(checksum(payload)):
            raise damaged(self._path, f"fails its checksum in the record at byte {offset}")
        return payload
