"""ArrayRecord shards, which are Riegeli files: chunks of records, each compressed whole.

The library verifies and reads whole files. It cannot say where a record lies, nor read one from S3, so the chunks are
also found and unpacked here, after Riegeli's `riegeli_records_file_format.md`.
"""

import shutil
import struct
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow
from array_record.python.array_record_module import ArrayRecordReader

from lbm_jax.data.datasets.image_reader import ByteRange, FileImages, StoredImage, damaged
from lbm_jax.data.datasets.rlds.tfrecord import Record
from lbm_jax.errors import LbmError
from lbm_jax.io import storage
from lbm_jax.io.storage import Location

# A header interrupts the chunks at every multiple of the block's size.
_BLOCK = 2**16
_BLOCK_HEADER = 24
_CHUNK_HEADER = struct.Struct("<8xQ8xQQ")  # Stored size; type in the low byte and records above it; unpacked size.
_CODECS = {ord("b"): "brotli", ord("s"): "snappy", ord("z"): "zstd"}


class ArrayRecordFile:
    """Reads an ArrayRecord shard. One in a bucket is copied to a temporary file for as long as this object lives."""

    def __init__(self, path: Location, size: int) -> None:
        self._path = path
        self._size = size
        if isinstance(path, Path):
            self._local = path
        else:
            self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
            with storage.open_stream(path) as stream:
                shutil.copyfileobj(stream, self._copy, 2**24)
            self._copy.flush()
            self._local = Path(self._copy.name)
        try:
            self._reader = ArrayRecordReader(str(self._local), "readahead_buffer_size:0,max_parallelism:0")
            whole = self._reader.ok()
        except RuntimeError:
            whole = False
        if not whole:
            raise damaged(path, "is cut short, or its index of records is damaged")

    def __iter__(self) -> Iterator[Record]:
        position = number = 0
        while number < len(self):
            stored = storage.read_range(self._local, position, _end(position, _CHUNK_HEADER.size) - position)
            header = _without_block_headers(stored, position)
            if len(header) < _CHUNK_HEADER.size:
                raise damaged(self._path, f"has no valid chunk at byte {position}")
            size, tagged, _ = _CHUNK_HEADER.unpack(header)
            end = min(_end(position, _CHUNK_HEADER.size + size), self._size)
            offset = 0
            for _ in range(min(tagged >> 8, len(self) - number)):
                content = self.read(number)
                if tagged & 0xFF != ord("r"):
                    raise LbmError(f"The shard {self._path} is transposed. Write it without that ArrayRecord option.")
                yield Record(content, offset, (position, end - position))
                number = number + 1
                offset = offset + len(content)
            position = end

    def __len__(self) -> int:
        return int(self._reader.num_records())

    def read(self, number: int) -> bytes:
        """Returns one record, after verifying its checksum."""
        try:
            return bytes(self._reader.read([number])[0])
        except RuntimeError:
            raise damaged(self._path, f"fails its checksum in record {number}") from None


class ChunkImages(FileImages):
    """Reads images from ArrayRecord chunks. A compressed chunk has to be read whole for any image in it."""

    def group(self, image: StoredImage) -> Hashable:
        return image.chunk

    def byte_range(self, group: Sequence[StoredImage]) -> ByteRange:
        return self.path, group[0].chunk[0], group[0].chunk[1]

    def decode(self, group: Sequence[StoredImage], content: bytes) -> Iterator[tuple[int, np.ndarray]]:
        try:
            records = unpack_chunk(content, group[0].chunk[0])
        except ValueError:
            raise damaged(self.path, f"has changed at byte {group[0].chunk[0]} since it was indexed") from None
        for number, image in enumerate(group):
            yield number, self.decode_one(image, bytes(records[image.offset : image.offset + image.length]))


def unpack_chunk(stored: bytes, position: int) -> memoryview:
    """Returns the records of the chunk at `position`, end to end. Raises ValueError if it is not a chunk."""
    data = memoryview(_without_block_headers(stored, position))
    try:
        compression = data[_CHUNK_HEADER.size]
        sizes, start = _varint(data, _CHUNK_HEADER.size + 1)
        if not compression:
            return data[start + sizes :]
        size, start = _varint(data, start + sizes)
        if size != _CHUNK_HEADER.unpack_from(data)[2]:
            raise ValueError("the two sizes differ")
        return memoryview(pyarrow.decompress(data[start:], size, _CODECS[compression]))
    except (LookupError, OSError) as error:
        raise ValueError(error) from None


def _end(position: int, size: int) -> int:
    """Returns the offset at which `size` bytes from `position` end, counting the block headers among them."""
    room = -position % _BLOCK
    return position + size + _BLOCK_HEADER * -(-max(size - room, 0) // (_BLOCK - _BLOCK_HEADER))


def _without_block_headers(stored: bytes, position: int) -> bytes:
    view = memoryview(stored)
    first = -position % _BLOCK
    blocks = (view[start + _BLOCK_HEADER : start + _BLOCK] for start in range(first, len(stored), _BLOCK))
    return b"".join([view[:first], *blocks])


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """Reads a varint, and returns its value and the position after it."""
    value = 0
    for place, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, position + place + 1
    raise ValueError("a number has no end")
