"""TFRecord framing, which TFDS does not offer without TensorFlow: length, its checksum, payload, its checksum."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c

from lbm_jax.errors import LbmError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


class Span(NamedTuple):
    """Where a record's payload lies in its shard."""

    offset: int
    length: int


def checksum(data: bytes) -> int:
    """CRC32C, masked as TFRecord stores it."""
    crc = google_crc32c.value(data)
    return int((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def write_record(file: BinaryIO, payload: bytes) -> None:
    file.write(_HEADER.pack(len(payload), checksum(struct.pack("<Q", len(payload)))))
    file.write(payload)
    file.write(_FOOTER.pack(checksum(payload)))


def scan(shard: Path) -> Iterator[Span]:
    """Reads the headers only."""
    size, position = shard.stat().st_size, 0
    with shard.open("rb", buffering=0) as file:
        while position < size:
            file.seek(position)
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise damaged(shard, "is cut short")
            length, expected = _HEADER.unpack(header)
            if checksum(header[:8]) != expected:
                raise damaged(shard, f"has no valid record header at byte {position}")
            span = Span(position + _HEADER.size, length)
            position = span.offset + length + _FOOTER.size
            if position > size:
                raise damaged(shard, "is cut short")
            yield span


def read_record(shard: Path, span: Span) -> bytes:
    with shard.open("rb") as file:
        file.seek(span.offset)
        payload, footer = file.read(span.length), file.read(_FOOTER.size)
    if footer != _FOOTER.pack(checksum(payload)):
        raise damaged(shard, f"fails its checksum in the record at byte {span.offset}")
    return payload


def damaged(shard: Path, how: str) -> LbmError:
    return LbmError(f"The shard {shard} {how}. Download or record it again.")
