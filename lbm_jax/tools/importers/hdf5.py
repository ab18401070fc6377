"""The two HDF5 layouts: robomimic's, with many episodes a file, and ALOHA's, with one."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lbm_jax.data.datasets.encoding import MAX_STEP_VALUES, Frames, RgbImage, holds_images
from lbm_jax.data.datasets.foreign import ABOUT, LANGUAGE, is_missing, key_part, natural_order, reading
from lbm_jax.data.datasets.images import channels_last, decode_image
from lbm_jax.errors import LbmError
from lbm_jax.tools.importers.origin import Features, Origin, OriginEpisode

_ACTIONS = {"robomimic": "actions", "aloha": "action"}
_RENAMED = {"actions": "action", "rewards": "reward", "observations/qpos": "observation/state"}
_SIMULATOR_STATE = re.compile(r"states(/|$)")
_CAMERAS = "observations/images/"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    with reading(path), h5py.File(path, "r", locking=False) as file:  # Read-only mounts may refuse a lock.
        yield file


def hdf5_layout(path: Path) -> str | None:
    """Returns a file's layout, "robomimic" or "aloha", or None if it has neither."""
    with _opened(path) as file:
        if isinstance(file.get("data"), h5py.Group):
            return "robomimic"
        return "aloha" if "action" in file and isinstance(file.get("observations"), h5py.Group) else None


def list_hdf5(root: Path, paths: Sequence[Path], layout: str) -> Origin:
    """Lists the episodes in HDF5 files of one layout, named by their paths under `root`."""
    origin = Origin()
    rates = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for path in paths:
        name = path.relative_to(root).as_posix()
        if is_missing(path):
            origin.missing[name] = path
            continue
        with _opened(path) as file:
            demos = sorted(file["data"], key=natural_order) if layout == "robomimic" else [""]
            subsets = {key: set(each[()].astype(str)) for key, each in file.get("mask", {}).items()}
            rates[_rate(file.get("data"))] = path
            if _is_libero(file):  # Its create_dataset.py stores what `step` returns beside that step's action.
                origin.action_shift = 1
            for demo in demos:
                group = file["data"][demo] if demo else file
                if not getattr(actions := group.get(_ACTIONS[layout]), "shape", None):
                    raise LbmError(f"{path}: {group.name} has no array '{_ACTIONS[layout]}'. Restore or remove it.")
                about = {"file_path": name}
                if demo:
                    about |= {"episode_id": demo, "masks": " ".join(key for key in subsets if demo in subsets[key])}
                origin.left_out |= {
                    key: why for key, each in _arrays(group) if (why := _unsupported(each, len(actions)))
                }
                for key, each in _arrays(group):
                    if _SIMULATOR_STATE.match(key) and shapes.setdefault(key, each.shape[1:]) != each.shape[1:]:
                        origin.left_out[key] = "it is the simulator's state, and its size differs between scenes"
                read = functools.partial(_read, path, group.name, about)
                origin.episodes.append(OriginEpisode(f"{name}:{demo}" if demo else name, len(actions), read))
    known = [rate for rate in rates if isinstance(rate, int | float) and 0 < rate < math.inf]
    if len(known) > 1:
        raise LbmError(f"{rates[known[0]]} is at {known[0]} Hz, {rates[known[1]]} at {known[1]}. Import them apart.")
    origin.rate_hz = known[0] if known else None
    return origin


def _setting(group: h5py.Group | None, attribute: str, *keys: str) -> Any:
    """Returns a value from JSON in an attribute, which many files do not have."""
    try:
        return functools.reduce(dict.__getitem__, keys, json.loads(group.attrs[attribute] if group else ""))
    except (KeyError, TypeError, ValueError):
        return None


def _rate(data: h5py.Group | None) -> Any:
    """Returns the control rate, if the file gives it.

    robosuite states the rate. Isaac Lab states the physics step, and how many of them an action lasts.
    """
    step, decimation = (_setting(data, "env_args", "sim_args", key) for key in ("dt", "decimation"))
    if isinstance(step, int | float) and isinstance(decimation, int) and step * decimation > 0:
        return round(1 / (step * decimation), 6)
    return _setting(data, "env_args", "env_kwargs", "control_freq")


def _is_libero(file: h5py.File) -> bool:
    return "data" in file and "macros_image_convention" in file["data"].attrs


def _arrays(group: h5py.Group) -> Iterator[tuple[str, h5py.Dataset]]:
    names: list[str] = []
    group.visit(names.append)  # It follows no link to another file.
    for name in names:
        # `next_obs` is `obs` a step later, and `compress_len` the length of each JPEG.
        if isinstance(group[name], h5py.Dataset) and not name.startswith(("next_obs/", "compress_len")):
            first, *rest = map(key_part, name.replace(_CAMERAS, "obs/").split("/"))
            key = "/".join(["observation" if first in ("obs", "observations") else first, *rest])
            yield _RENAMED.get(name, key), group[name]


def _holds_jpegs(array: h5py.Dataset) -> bool:
    """Tells whether an array holds a camera's JPEGs, as zero-padded rows of bytes or one byte string per step."""
    rows = (array.ndim == 2 and array.dtype == np.uint8) or (array.ndim == 1 and array.dtype.kind in "SO")
    return rows and _CAMERAS in array.name and "depth" not in array.name


def _unsupported(array: h5py.Dataset, steps: int) -> str | None:
    if array.external or array.is_virtual:
        return "it is stored in another file"
    if not array.shape or len(array) == 1 != steps or "/initial_state/" in array.name:
        return "it is not a value for each step"
    if _holds_jpegs(array) or holds_images(array.shape, array.dtype):
        return None
    if _CAMERAS in array.name or array.name.endswith("_depth") or math.prod(array.shape[1:]) > MAX_STEP_VALUES:
        return "it is neither a colour image nor low-dimensional"
    return None if array.size else "it is empty"


def _read(path: Path, name: str, about: dict[str, str]) -> Features:
    yield from ((ABOUT + key, value) for key, value in about.items())
    with _opened(path) as file:
        arrays = dict(_arrays(file[name]))
        is_upside_down = _is_libero(file) and file["data"].attrs["macros_image_convention"] in ("opengl", b"opengl")
        if LANGUAGE not in arrays:  # RoboCasa and LIBERO use robomimic's layout, and each adds its own text.
            text = _setting(file[name], "ep_meta", "lang") or _setting(file.get("data"), "problem_info", LANGUAGE)
            yield LANGUAGE, text if isinstance(text, str) else ""
        for key, array in arrays.items():
            if _unsupported(array, len(arrays["action"])):
                continue
            is_camera = _holds_jpegs(array) or holds_images(array.shape, array.dtype)
            yield key, Frames(_images(path, array, is_upside_down)) if is_camera else array[()]


def _images(path: Path, array: h5py.Dataset, is_upside_down: bool) -> Iterator[RgbImage]:
    """Yields a camera's images. Upside-down ones are turned by 180°, as LIBERO's clients in openpi and OpenVLA do."""
    with reading(path):
        block = array.chunks[0] if array.chunks else 1  # A compressed chunk is unpacked whole for any frame in it.
        for start in range(0, len(array), block):
            for frame in array[start : start + block]:
                # ALOHA hands RGB to OpenCV, which takes it for BGR, so the JPEG has red and blue exchanged.
                image = channels_last(frame) if array.ndim == 4 else decode_image(bytes(frame))[..., ::-1]
                yield image[::-1, ::-1] if is_upside_down else image
