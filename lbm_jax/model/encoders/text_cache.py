"""Instruction embeddings, ragged and in half precision, looked up by row.

Each encoder has one store in the cache, which only grows, by segments that are mapped into memory. So a text is
embedded once whatever the mixture, and an interrupted job keeps its finished segments.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import jax
import numpy as np
from jaxtyping import Float16, Int

from lbm_jax.io import cache
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.progress import progress_bar
from lbm_jax.robot.batch import Text
from lbm_jax.runtime import distributed

SEGMENT_TEXTS = 4096

_VERSION = 3
_NAME_BYTES = 16


@dataclasses.dataclass(frozen=True)
class TextTable:
    """Holds the token embeddings of a list of instructions, one row for each."""

    segments: Sequence[Float16[np.ndarray, "tokens features"]]
    places: Int[np.ndarray, "rows 3"]  # The segment, and the start and end in it.
    length: int  # Every lookup is padded to it, so that the model compiles once.

    @classmethod
    def cached(cls, encoder: TextEncoder, texts: Sequence[str]) -> Self:
        """Returns the table of `texts`, and embeds only those that the cache lacks."""
        store = _store(encoder)
        names = list(map(_name, texts))
        if len(stored := _read_places(store, set(names))) < len(set(names)):
            with cache.adding_to(store):  # Otherwise a text could get two embeddings that round differently.
                stored = _read_places(store, set(names))
                _embed(encoder, {text for text, name in zip(texts, names, strict=True) if name not in stored}, store)
                stored = _read_places(store, set(names))
        used = {folder: number for number, folder in enumerate(dict.fromkeys(place[0] for place in stored.values()))}
        segments = [np.memmap(store / folder / "tokens.bin", np.float16, "r") for folder in used]
        places = np.array([(used[folder], start, end) for folder, start, end in map(stored.__getitem__, names)])
        length = max(1, int((places[:, 2] - places[:, 1]).max()))
        return cls([np.asarray(each).reshape(-1, encoder.features) for each in segments], places, length)

    def lookup(self, rows: Int[np.ndarray, " batch"]) -> Text:
        """Returns the padded embeddings of these rows, with their mask."""
        tokens = np.zeros((len(rows), self.length, self.segments[0].shape[1]), np.float16)
        places = self.places[rows]
        for row, (segment, start, end) in enumerate(places.tolist()):
            tokens[row, : end - start] = self.segments[segment][start:end]
        return Text(tokens, np.arange(self.length) < places[:, 2:] - places[:, 1:2])


def embed_together(encoder: TextEncoder, texts: Sequence[str]) -> None:
    """Embeds this process's share of the texts that the cache lacks. Every process of the job must call it."""
    store = _store(encoder)
    own = {text: _name(text) for text in texts}
    own = {
        text: name for text, name in own.items() if int.from_bytes(name) % jax.process_count() == jax.process_index()
    }
    with cache.adding_to(store) if distributed.is_process_0() else contextlib.nullcontext():
        distributed.wait_for_all("embedding")
        stored = _read_places(store, set(own.values()))
        if new := {text for text, name in own.items() if name not in stored}:
            _embed(encoder, new, store)
        distributed.wait_for_all("embedding")


def _store(encoder: TextEncoder) -> Path:
    return cache.place("text", [_VERSION, encoder.pretrained.revision, encoder.max_tokens, *["lower"] * encoder.lowers])


def _name(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=_NAME_BYTES).digest()


def _embed(encoder: TextEncoder, texts: set[str], store: Path) -> None:
    new = sorted(texts, key=lambda text: (len(text), text))  # So that a batch of the encoder has little padding.
    with progress_bar("Embedding instructions", len(new)) as update:
        for start in range(0, len(new), SEGMENT_TEXTS):
            group = new[start : start + SEGMENT_TEXTS]
            cache.entry(f"text/{store.name}", group, functools.partial(_write_segment, encoder, group))
            update(start + len(group))


def _write_segment(encoder: TextEncoder, texts: Sequence[str], folder: Path) -> None:
    lengths = [0]
    with (folder / "tokens.bin").open("wb") as file:
        for tokens in encoder.encode(texts):
            file.write(tokens.astype(np.float16).tobytes())
            lengths.append(len(tokens))
        file.write(np.zeros(encoder.features, np.float16).tobytes())  # An empty file cannot be mapped.
    np.save(folder / "starts.npy", np.cumsum(lengths))
    (folder / "names.bin").write_bytes(b"".join(map(_name, texts)))


def _read_places(store: Path, wanted: set[bytes]) -> dict[bytes, tuple[str, int, int]]:
    places: dict[bytes, tuple[str, int, int]] = {}
    for folder in cache.entries(store):
        if not cache.verify(folder, ("names.bin", "starts.npy")):
            continue
        names = np.fromfile(folder / "names.bin", f"V{_NAME_BYTES}").tolist()
        starts = np.load(folder / "starts.npy", allow_pickle=False).tolist()
        found = {
            name: (folder.name, start, end)
            for name, start, end in zip(names, starts[:-1], starts[1:], strict=True)
            if name in wanted
        }
        if found and cache.verify(folder):  # The store has other jobs' texts too, whose tokens are not read.
            places |= found
    return places
