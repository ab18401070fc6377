"""Named arrays in a cache folder: appended to while it is built, and memory-mapped afterwards."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from lbm_jax.io import cache

_CONTENTS = "contents.json"

Rows = Mapping[str, np.ndarray]


class Table(Mapping[str, np.ndarray]):
    """Maps names to memory-mapped arrays. A copy sent to a worker maps the files again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._contents: dict[str, tuple[int, str, list[int]]] = json.loads((folder / _CONTENTS).read_bytes())
        self._mapped: dict[str, np.ndarray] = {}

    @classmethod
    def cached(cls, kind: str, key: Any, parts: Callable[[], Iterable[Rows]], *, shared: bool = True) -> Self:
        """Returns the cached table for `key`, building it from `parts` if needed.

        The parts' arrays are joined by name along their first axis. Only one part is in memory at a time.
        """
        return cls(cache.entry(kind, key, lambda folder: _write(folder, parts()), shared=shared))

    @property
    def key(self) -> str:
        """Returns the name of the table's cache entry."""
        return self._folder.name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder,)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._mapped:
            number, dtype, shape = self._contents[name]
            path = self._folder / f"{number}.bin"
            self._mapped[name] = (
                np.asarray(np.memmap(path, dtype, "r", shape=tuple(shape))) if all(shape) else np.zeros(shape, dtype)
            )
        return self._mapped[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)


def pack_texts(texts: Iterable[str]) -> np.ndarray:
    """Packs strings into a byte array of JSON, which a table can store."""
    return np.frombuffer(json.dumps(list(texts)).encode(), np.uint8)


def unpack_texts(packed: np.ndarray) -> list[str]:
    """Returns the strings that `pack_texts` packed."""
    return list(json.loads(packed.tobytes()))


def _write(folder: Path, parts: Iterable[Rows]) -> None:
    contents: dict[str, tuple[int, str, list[int]]] = {}
    files: dict[str, BinaryIO] = {}
    with contextlib.ExitStack() as stack:
        for part in parts:
            for name, rows in part.items():
                if name not in files:
                    contents[name] = len(files), rows.dtype.str, [0, *rows.shape[1:]]
                    files[name] = stack.enter_context((folder / f"{len(files)}.bin").open("wb"))
                _, dtype, shape = contents[name]
                files[name].write(rows.astype(dtype, copy=False).tobytes())
                shape[0] += len(rows)
    (folder / _CONTENTS).write_text(json.dumps(contents))
