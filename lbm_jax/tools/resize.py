"""Writes a copy of a dataset with small JPEG images, shard for shard. Everything else is kept as it is stored."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import tensorflow_datasets as tfds
from google.protobuf import json_format

from lbm_jax.data.datasets.base import Dataset, Feature, Split
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.image_reader import damaged
from lbm_jax.data.datasets.images import decode_image, encode_jpeg, is_jpeg, shrink, shrunk_size
from lbm_jax.data.datasets.provenance import IMPORT_FILE, RECORDING_FILE, RESIZE_FILE, TELEOP_FILE, check_out
from lbm_jax.data.datasets.rlds import tfrecord
from lbm_jax.data.datasets.rlds.examples import FEATURES_FILE, STEPS, StoredEpisode
from lbm_jax.data.datasets.rlds.metadata import INFO_FILE, RldsShard, rlds_shards
from lbm_jax.data.sources.curation import copy_review
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic, storage
from lbm_jax.io.schema import Document, load_json, read_json
from lbm_jax.io.storage import Location
from lbm_jax.parallel import ordered_map, usable_cores
from lbm_jax.progress import progress_bar

_BYTES_PER_WORKER = 2**25  # A worker process is not worth starting for fewer bytes.


class Resizing(Document):
    """Records a resized copy's settings and progress, so that it can be resumed."""

    origin: str
    size: int
    quality: int
    done: dict[str, storage.Stamp]  # Each finished shard's origin, as it was.


def resize_dataset(path: Location, out: Path, size: int, quality: int, *, partial: bool = False) -> dict[str, int]:
    """Copies a dataset with each colour image's shorter side shrunk to `size`.

    A folder that holds the start of the same copy is continued.
    """
    dataset = read_dataset(path)
    splits = [dataset.split(name, partial=partial) for name in dataset.splits]
    shards = [shard for split in splits for shard in rlds_shards(split)]
    if not shards:
        raise LbmError(f"{dataset.folder} has no shards. Download at least one.")
    note = Resizing(origin=str(storage.absolute(dataset.folder)), size=size, quality=quality, done={})
    with _claimed(out, note) as done:
        if any(done.get(each.path.name, each.stamp) != each.stamp for each in shards):
            for name in done.keys() - {each.path.name for each in shards}:
                raise LbmError(
                    f"--out: {dataset.folder} has changed, and no longer has {name}, so the copy of that shard may "
                    "be out of date. Name a new folder."
                )
        pending = [each for each in shards if done.get(each.path.name) != each.stamp or not _copy(each, out).exists()]
        for shard in pending:  # If this run stops, an outdated copy must not pass for a finished one.
            _copy(shard, out).unlink(missing_ok=True)
        atomic.write_json(out / FEATURES_FILE, _features(dataset.folder, splits[0], size))
        _write_info(dataset, out)
        _copy_notes(dataset.folder, out)
        copy_review(dataset, out)
        workers = min(usable_cores(), len(pending), sum(each.stamp.size for each in pending) // _BYTES_PER_WORKER)
        copy = functools.partial(_resize_shard, dataclasses.replace(splits[0], shards=()), out, size, quality)
        finished = len(shards) - len(pending)
        with (
            progress_bar(f"Resizing {dataset.folder}", len(shards), finished) as update,
            contextlib.closing(ordered_map(copy, pending, workers)) as copied,
        ):
            for shard in copied:
                done[shard.path.name] = shard.stamp
                atomic.write_json(out / RESIZE_FILE, note.model_copy(update={"done": done}).model_dump())
                update(finished := finished + 1)
        _write_info(dataset, out)
    return {
        "episodes": sum(shard.episodes for shard in shards),
        "bytes_before": sum(shard.stamp.size for shard in shards),
        "bytes_after": sum(_copy(shard, out).stat().st_size for shard in shards),
    }


@contextlib.contextmanager
def _claimed(out: Path, note: Resizing) -> Iterator[dict[str, storage.Stamp]]:
    check_out(out, RESIZE_FILE)
    before = load_json(out / RESIZE_FILE, Resizing) if (out / RESIZE_FILE).exists() else note
    if before.model_copy(update={"done": {}}) != note:
        raise LbmError(
            f"--out: {out} is a copy of {before.origin} with --size {before.size} --quality {before.quality}. "
            "Repeat those to continue it, or name a new folder."
        )
    out.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(out / ".lock", timeout=0):
            for abandoned in out.glob(".*.partial"):
                abandoned.unlink()
            atomic.write_json(out / RESIZE_FILE, before.model_dump())
            yield dict(before.done)
    except filelock.Timeout:
        raise LbmError(f"--out: another process is writing {out}. Wait for it, or name a new folder.") from None


def _copy_notes(folder: Location, out: Path) -> None:
    for name in (RECORDING_FILE, IMPORT_FILE, TELEOP_FILE):
        if storage.has_file(folder, name):
            atomic.write_json(out / name, read_json(folder / name))


def _copy(shard: RldsShard, out: Path) -> Path:
    before, found, after = shard.path.name.rpartition(f".{shard.format}")
    return out / (f"{before}.tfrecord{after}" if found else after)


def _colour_images(split: Split) -> dict[str, Feature]:
    return {
        key: feature
        for key, feature in split.step_features.items()
        if (feature.kind, feature.dtype, feature.shape[-1:], feature.ragged) == ("image", "uint8", (3,), False)
    }


def _features(folder: Location, split: Split, size: int) -> dict[str, Any]:
    schema = tfds.features.FeatureConnector.from_json(read_json(folder / FEATURES_FILE)).to_proto()

    def visit(node: Any, key: str) -> None:
        for name, child in node.features_dict.features.items():
            visit(child, f"{key}/{name}" if key else name)
        if feature := _colour_images(split).get(key):
            height, width, _ = feature.shape
            node.image.shape.dimensions[:2] = shrunk_size(height, width, size) if height and width else (-1, -1)
            node.image.encoding_format = "jpeg"

    visit(schema.features_dict.features["steps"].sequence.feature, "")
    return dict(json_format.MessageToDict(schema))


def _write_info(dataset: Dataset, out: Path) -> None:
    """Writes the copy's `dataset_info.json`. Until every shard is there, the copy is like a partial download."""
    info = read_json(dataset.folder / INFO_FILE) | {"fileFormat": "tfrecord"}
    for key in ("file_format", "alternativeFileFormats"):
        info.pop(key, None)
    for split in info["splits"]:
        copies = [_copy(shard, out) for shard in rlds_shards(dataset.splits[split["name"]])]
        split.pop("num_bytes", None)
        split["numBytes"] = str(sum(path.stat().st_size for path in copies if path.exists()))
    atomic.write_json(out / INFO_FILE, info)


def _resize_shard(split: Split, out: Path, size: int, quality: int, shard: RldsShard) -> RldsShard:
    with atomic.replacing(_copy(shard, out)) as scratch, scratch.open("wb") as file:
        for record in shard.records():
            episode = StoredEpisode(split, shard.path, record.content)
            try:
                images = {
                    STEPS + key: [_resize(blob, size, quality) for blob in episode.blobs(STEPS + key)]
                    for key in _colour_images(split)
                }
            except OSError:
                raise damaged(shard.path, "holds an unreadable image") from None
            tfrecord.write_record(file, episode.with_blobs(images))
    return shard


def _resize(content: bytes, size: int, quality: int) -> bytes:
    image = decode_image(content)
    if is_jpeg(content) and min(image.shape[:2]) <= size:  # Encoding it again would only lose detail.
        return content
    return encode_jpeg(shrink(image, size), quality)
