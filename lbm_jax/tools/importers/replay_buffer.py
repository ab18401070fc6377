"""The zarr replay buffers of Diffusion Policy and UMI: arrays under `data/`, with all episodes end to end."""

import dataclasses
import functools
import itertools
import json
import math
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import imagecodecs.numcodecs
import numpy as np
import zarr

from lbm_jax.data.datasets.encoding import MAX_EPISODE_BYTES, MAX_STEP_VALUES, Frames, RgbImage
from lbm_jax.data.datasets.foreign import ABOUT, LANGUAGE, MAX_EPISODES, is_missing, key_part, reading
from lbm_jax.errors import LbmError
from lbm_jax.tools.importers.origin import Features, Origin, OriginEpisode

EPISODE_ENDS = "meta/episode_ends"
_METADATA = (".zarray", "zarr.json")  # Of zarr's formats 2 and 3.
_IMAGE_CODECS = [f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")]
# A file chooses its own codecs, and numcodecs has one that unpickles. These only unpack numbers or text.
_SAFE_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "adler32", "crc32", "crc32c", "fletcher32"),
    *("bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle", "vlen-utf8"),
    *_IMAGE_CODECS,
}
_NOT_OBSERVED = re.compile(rf"actions?(_.*)?|rewards?|dones?|timestamps?|{LANGUAGE}")
_UMI_ACTION = {
    "eef_pos": ("x", "y", "z"),
    "eef_rot_axis_angle": ("rx", "ry", "rz"),
    "gripper_width": ("gripper_width",),
}
_MIN_IMAGE_SIDE = 16  # A smaller array of triples more likely holds points.
_RANGE_SAMPLES = 8
_AGAIN = "Download it again."

imagecodecs.numcodecs.register_codecs(_IMAGE_CODECS, verbose=False)


@dataclasses.dataclass(frozen=True)
class _Buffer:
    path: Path
    arrays: dict[str, str]  # Each feature's place in the store.
    white: dict[str, int]  # Each camera's brightest value: 1 or 255.
    action_parts: tuple[str, ...]  # The features that make the action, where the store has none.


def is_replay_buffer(path: Path) -> bool:
    """Tells whether a folder or zip file holds a zarr replay buffer."""
    if path.is_dir():
        return any((path / EPISODE_ENDS / name).is_file() for name in _METADATA)
    return zipfile.is_zipfile(path) and bool(_roots(_array_names(path)))


def list_replay_buffer(path: Path, exclude: Collection[str]) -> Origin:
    """Lists a replay buffer's episodes, without the features whose keys are in `exclude`."""
    names = _array_names(path)
    root, *others = _roots(names) or [""]
    if others:
        raise LbmError(f"{path} holds several replay buffers, such as {root} and {others[0]}. Unzip it, and name one.")
    ends = _episode_ends(path, root + EPISODE_ENDS)
    origin = Origin()
    arrays: dict[str, Any] = {}
    for name in (name for name in names if name.startswith(f"{root}data/")):
        key = _key(name.removeprefix(f"{root}data/"))
        if key in arrays:
            raise LbmError(f"{path}: '{arrays[key]}' and '{name}' would both become '{key}'. Rename one.")
        if key in exclude:
            origin.left_out[key] = "--exclude"
            continue
        if reason := _unsupported(path, name, key, ends[-1]):
            origin.left_out[key] = reason
        else:
            arrays[key] = name
    whole = {}
    stored = [_array(path, name) for name in arrays.values()]
    for number, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if absent := next((chunk for array in stored for chunk in _absent_chunks(path, array, start, end)), None):
            origin.missing[str(number)] = absent
        elif end > start:
            whole[number] = (start, end)
    firsts = [start for start, _ in whole.values()][:: len(whole) // _RANGE_SAMPLES + 1]
    white = {key: _white(path, name, firsts) for key, name in arrays.items() if _is_camera(_array(path, name))}
    action_parts = {} if "action" in arrays else _umi_action(path, arrays)
    if action_parts:
        origin.column_names["action"] = tuple(itertools.chain(*action_parts.values()))
    buffer = _Buffer(path, arrays, white, tuple(action_parts))
    for number, (start, end) in whole.items():
        read = functools.partial(_read, buffer, number, start, end)
        origin.episodes.append(OriginEpisode(str(number), end - start, read))
    return origin


def _array_names(path: Path) -> list[str]:
    """Lists the place of each array in the store."""
    with reading(path, _AGAIN):
        if path.is_dir():
            return sorted(folder.relative_to(path).as_posix() for folder in _array_folders(path))
        with zipfile.ZipFile(path) as archive:
            files = [name for name in archive.namelist() if name.rpartition("/")[2] in _METADATA]
            arrays = [name for name in files if "shape" in json.loads(archive.open(name).read(2**24))]
        return sorted({name.rpartition("/")[0] for name in arrays})


def _array_folders(folder: Path, depth: int = 6) -> Iterator[Path]:
    """Yields each array's folder. It walks only the groups, since an array may have millions of chunks."""
    if any((folder / name).is_file() and "shape" in json.loads((folder / name).read_bytes()) for name in _METADATA):
        yield folder
    elif depth:
        for child in filter(Path.is_dir, folder.iterdir()):
            yield from _array_folders(child, depth - 1)


def _roots(names: Collection[str]) -> list[str]:
    """Returns each replay buffer's prefix. A zip may hold the store itself, or a folder with the store in it."""
    return [name.removesuffix(EPISODE_ENDS) for name in names if f"/{name}".endswith(f"/{EPISODE_ENDS}")]


def _array(path: Path, name: str, remedy: str = _AGAIN) -> zarr.Array:
    """Opens an array, and refuses one whose codecs could run code. Nothing is decoded before that."""
    with reading(path / name, remedy):
        store = path if path.is_dir() else _zip_store(path, path.stat().st_mtime_ns)
        array = zarr.open_array(store, path=name, mode="r")
    codecs = (*array.filters, *array.compressors) if array.metadata.zarr_format == 2 else ()
    for codec in sorted({str(getattr(each, "codec_id", None)) for each in codecs} - _SAFE_CODECS):
        raise LbmError(f"{path}: '{name}' needs the codec '{codec}', which an import never runs. {remedy}")
    return array


@functools.lru_cache(maxsize=1)
def _zip_store(path: Path, modified: int) -> zarr.storage.ZipStore:
    """Opens a zip store and keeps it open between episodes, because UMI's zips list an entry for every image."""
    return zarr.storage.ZipStore(path, mode="r")


def _episode_ends(path: Path, name: str) -> list[int]:
    array = _array(path, name)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not 0 < array.size <= MAX_EPISODES:
        raise LbmError(f"{path}: '{name}' is {array.dtype} {list(array.shape)}. Give 1 to {MAX_EPISODES} integers.")
    with reading(path / name, _AGAIN):
        ends = np.asarray(array[:], np.int64)
    if (np.diff(ends, prepend=0) < 0).any() or not ends[-1]:
        raise LbmError(f"{path}: '{name}' does not rise, so it is damaged or holds lengths. Give each episode's end.")
    return list(ends.tolist())


def _key(name: str) -> str:
    first, *rest = map(key_part, name.split("/"))
    if _NOT_OBSERVED.fullmatch(first):
        return "/".join(["action" if first == "actions" else first, *rest])
    is_group = rest and first in ("obs", "observation", "observations")
    return "/".join(["observation", *(rest if is_group else [first, *rest])])


def _is_camera(array: zarr.Array) -> bool:
    if array.ndim != 4 or 3 not in array.shape[1::2]:
        return False
    if array.dtype == np.uint8 and array.shape[3] == 3:
        return True
    return array.dtype.kind in "fiu" and sorted(array.shape[1:])[1] >= _MIN_IMAGE_SIDE


def _unsupported(path: Path, name: str, key: str, steps: int) -> str | None:
    array = _array(path, name, f"Leave it out with --exclude {key}.")
    if not array.ndim or not array.size:
        return "it is not a value for each step"
    if array.shape[0] < steps:
        raise LbmError(
            f"{path}: '{name}' has {array.shape[0]} rows, and {EPISODE_ENDS} counts {steps}. "
            f"Restore it, or leave it out with --exclude {key}."
        )
    if not _is_camera(array) and math.prod(array.shape[1:]) > MAX_STEP_VALUES:
        return "it is neither a colour image nor low-dimensional"
    if array.chunks[0] * math.prod(array.shape[1:]) * array.dtype.itemsize > MAX_EPISODE_BYTES:
        limit = f"{MAX_EPISODE_BYTES / 1e9:g} GB"
        raise LbmError(f"{path}: a chunk of '{name}' passes the limit of {limit}. Save it with fewer rows a chunk.")
    return None


def _absent_chunks(path: Path, array: zarr.Array, start: int, end: int) -> Iterator[Path]:
    """Yields the files that a partial download lacks, which zarr would silently read as zeros.

    Writers may also omit a chunk that is all zeros. That is the reading for a zip, which is whole if it opens, and
    for a single number a step, such as a reward.
    """
    if not path.is_dir() or math.prod(array.shape[1:]) == 1:
        return
    rows, *others = array.shards or array.chunks
    across = [range(math.ceil(size / chunk)) for size, chunk in zip(array.shape[1:], others, strict=True)]
    for place in itertools.product(range(start // rows, math.ceil(end / rows)), *across):
        if is_missing(file := path / array.path / array.metadata.encode_chunk_key(place)):
            yield file


def _white(path: Path, name: str, rows: Sequence[int]) -> int:
    """Returns a camera's white level, 1 or 255. It is found once for all episodes, so a dark one is not misread."""
    array = _array(path, name)
    with reading(path / name, _AGAIN):
        return 1 if array.dtype.kind == "f" and all(np.asarray(array[row]).max() < 1.5 for row in rows) else 255


def _umi_action(path: Path, arrays: Collection[str]) -> dict[str, list[str]]:
    """Lists the features that UMI's own loader joins into an action, with their columns' names."""
    parts: dict[str, list[str]] = {}
    for robot in itertools.count():
        keys = {f"observation/robot{robot}_{part}": names for part, names in _UMI_ACTION.items()}
        if not all(key in arrays for key in keys):
            break
        parts |= {key: [f"robot{robot}_{name}" for name in names] for key, names in keys.items()}
    if not parts and not any(key.startswith("action") for key in arrays):
        wanted = ", ".join(f"robot0_{part}" for part in _UMI_ACTION)
        raise LbmError(f"{path} has neither the array 'data/action' nor UMI's {wanted}. Add the action.")
    return parts


def _read(buffer: _Buffer, number: int, start: int, end: int) -> Features:
    yield f"{ABOUT}file_path", buffer.path.name
    yield f"{ABOUT}episode_id", number
    if LANGUAGE not in buffer.arrays:
        yield LANGUAGE, ""
    columns = {}
    for key, name in buffer.arrays.items():
        if key in buffer.white:
            yield key, Frames(_images(buffer, key, start, end))
            continue
        with reading(buffer.path / name, _AGAIN):
            columns[key] = np.asarray(_array(buffer.path, name)[start:end])
        yield key, columns[key]
    if buffer.action_parts:
        yield "action", np.column_stack([columns[key] for key in buffer.action_parts])


def _images(buffer: _Buffer, key: str, start: int, end: int) -> Iterator[RgbImage]:
    name = buffer.arrays[key]
    array = _array(buffer.path, name)
    rows = array.chunks[0]  # A chunk is unpacked whole for any image in it.
    for first in range(start - start % rows, end, rows):
        with reading(buffer.path / name, _AGAIN):
            block = np.asarray(array[max(first, start) : min(first + rows, end)])
        for image in block if block.shape[3] == 3 else np.moveaxis(block, 1, 3):
            if image.dtype != np.uint8:
                scaled = np.rint(image.astype(np.float32) * (255 / buffer.white[key]))
                if not 0 <= scaled.min() <= scaled.max() <= 255:
                    raise LbmError(
                        f"{buffer.path}: '{name}' has values from {image.min():g} to {image.max():g}. Save images "
                        f"from 0 to 255 or from 0 to 1 throughout, or leave it out with --exclude {key}."
                    )
                image = scaled.astype(np.uint8)
            yield np.ascontiguousarray(image)
