"""Reusable memory for batches' pixels, which workers share with the training process.

Fresh pages for each batch, and the copies between processes, would cost half as much again as decoding its images.
"""

import contextlib
import math
import mmap
import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lbm_jax.errors import LbmError

_SHARED_MEMORY = "/dev/shm"
_HEADER = mmap.PAGESIZE  # Its first byte is set while the buffer is in use.


class Ticket(NamedTuple):
    """Identifies a buffer across processes by its file name."""

    name: str


class Buffers:
    """Manages a pool of uint8 arrays of one shape.

    A buffer is free again once nothing refers to the array that `receive` gave for it.
    """

    def __init__(self, shape: tuple[int, ...], folder: Path | None) -> None:
        self._shape = shape
        self._folder = folder
        self._maps: dict[Ticket, mmap.mmap] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shape, self._folder)

    def take(self) -> tuple[Ticket, np.ndarray]:
        """Claims a free buffer, or creates one, and returns its ticket and its array. The array is not cleared."""
        with self._lock:
            ticket = next((each for each, memory in self._maps.items() if not memory[0]), None) or self._create()
            self._maps[ticket][0] = 1
        return ticket, np.frombuffer(self._maps[ticket], np.uint8, offset=_HEADER).reshape(self._shape)

    def receive(self, ticket: Ticket) -> np.ndarray:
        """Returns the array for a worker's ticket. The buffer is freed once the array and its views are gone."""
        if ticket not in self._maps:
            assert self._folder
            with (self._folder / ticket.name).open("rb+") as file:
                self._maps[ticket] = mmap.mmap(file.fileno(), 0)
            (self._folder / ticket.name).unlink()  # So that even a killed job leaves nothing behind.
        flat = np.frombuffer(self._maps[ticket], np.uint8, offset=_HEADER)
        weakref.finalize(flat, self._maps[ticket].__setitem__, 0, 0)  # Every view of it refers to `flat`.
        return flat.reshape(self._shape)

    def _create(self) -> Ticket:
        ticket = Ticket(uuid.uuid4().hex)
        size = _HEADER + math.prod(self._shape)
        if not self._folder:
            self._maps[ticket] = mmap.mmap(-1, size)
            return ticket
        try:
            with (self._folder / ticket.name).open("wb+") as file:
                file.write(bytes(size))  # Writing to a map with no storage behind it would kill the process.
                file.flush()
                self._maps[ticket] = mmap.mmap(file.fileno(), 0)
        except OSError as error:
            raise LbmError(
                f"{self._folder.parent}: {error.strerror}. Enlarge it (Docker: --shm-size), or use fewer workers."
            ) from None
        return ticket


@contextlib.contextmanager
def open_buffers(shape: tuple[int, ...], *, shared: bool) -> Iterator[Buffers]:
    """Yields a pool of buffers. With `shared`, they are backed by files that other processes can map."""
    if not shared:
        yield Buffers(shape, None)
        return
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="lbm-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Buffers(shape, Path(folder))
