"""The simulated two-arm episodes that TRI published with LBM Eval, in its "diffusion spartan" layout."""

import functools
import itertools
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydantic
from numpy.lib import format as npy

from lbm_jax.data.datasets.encoding import Frames, RgbImage, holds_images
from lbm_jax.data.datasets.foreign import ABOUT, AGAIN, LANGUAGE, Foreign, is_missing, key_part, reading
from lbm_jax.errors import LbmError
from lbm_jax.io.schema import load_yaml
from lbm_jax.progress import notice
from lbm_jax.tools.importers.origin import Features, Origin, OriginEpisode

RATE_HZ = 10
# Every import has all six, so that stations with fewer can join it later.
CAMERAS = ("scene_left", "scene_right", "wrist_left_plus", "wrist_left_minus", "wrist_right_plus", "wrist_right_minus")
_FILES = ("actions.npz", "observations.npz", "summary.npz", "metadata.yaml")
_ANNOTATIONS = "lbm_language_annotations.yaml"
_POSE = ("x", "y", "z", "r00", "r01", "r02", "r10", "r11", "r12")
_ACTION = (*(f"{side}_{part}" for side in ("right", "left") for part in _POSE), "right_gripper", "left_gripper")
_MAX_ARRAY_BYTES = 256 * 2**20


class _Metadata(Foreign):
    camera_id_to_semantic_name: dict[str, str]
    skills: dict[str, Any] = pydantic.Field({})


class _Wordings(Foreign):
    original: tuple[str, ...] = ()
    randomized: tuple[str, ...] = ()


class _Annotations(Foreign):
    language_dict: dict[str, _Wordings]


def list_tri(root: Path, folders: Sequence[Path]) -> Origin:
    """Lists TRI's episodes. `folders` are the `episode_N` folders."""
    origin = Origin(rate_hz=RATE_HZ, column_names={"action": _ACTION})
    wordings = _read_wordings(root / _ANNOTATIONS)
    for folder in folders:
        name = folder.relative_to(root).as_posix()
        processed = folder / "processed"
        if absent := next(filter(is_missing, (processed / file for file in _FILES)), None):
            origin.missing[name] = absent
            continue
        shape = _load(processed / "actions.npz", "actions").shape
        if shape[1:] != (len(_ACTION),):
            raise LbmError(f"{processed / 'actions.npz'}: 'actions' is {list(shape)}, not [steps, 20]. {AGAIN}")
        origin.episodes.append(OriginEpisode(name, shape[0], functools.partial(_read, processed, name, wordings)))
    return origin


def _read_wordings(path: Path) -> dict[str, list[str]]:
    """Returns each skill's written instruction and its rewordings, from vla_foundry's file."""
    if not path.is_file():
        notice(f"The instructions are the skills' names. For TRI's own, copy vla_foundry's file of them to {path}.")
        return {}
    skills = load_yaml(path, _Annotations).language_dict
    return {skill: [*each.original, *each.randomized] for skill, each in skills.items()}


def _read(folder: Path, name: str, wordings: dict[str, list[str]]) -> Features:
    metadata = load_yaml(folder / "metadata.yaml", _Metadata)
    observations = folder / "observations.npz"
    placed = re.search(r"([^/]+)/([^/]+)/sim/bc/teleop/[^/]+/diffusion_spartan/[^/]+/processed$", folder.as_posix())
    skill, station = placed.groups() if placed else (next(iter(metadata.skills), ""), "")
    success = bool(_load(folder / "summary.npz", "episode_success").all())
    about = {"file_path": name, "skill": skill, "station": station, "success": success}
    yield from ((ABOUT + key, value) for key, value in about.items())
    yield "action", (actions := _load(folder / "actions.npz", "actions"))
    texts = wordings.get(skill) or [re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", skill).lower().removeprefix("bimanual ")]
    yield LANGUAGE, [texts[step % len(texts)] for step in range(len(actions))]  # So each is drawn as often.
    for entry in sorted(_entries(observations)):
        if entry.startswith(("robot__actual__", "robot__desired__")):
            parts = re.sub("::panda(_hand)?", "", entry).split("__")[1:]
            yield "/".join(["observation", *map(key_part, parts)]), _load(observations, entry)
    ids = {key_part(name.removesuffix("_0")): id for id, name in metadata.camera_id_to_semantic_name.items()}
    for camera in dict.fromkeys([*CAMERAS, *ids]):
        present = camera in ids
        blank = itertools.repeat(np.zeros((1, 1, 3), np.uint8), len(actions))
        yield f"observation/{camera}", Frames(_images(observations, ids[camera]) if present else blank, any_size=True)
        yield f"{ABOUT}has_{camera}", present
        yield f"{ABOUT}intrinsics/{camera}", _optional(folder / "intrinsics.npz", ids.get(camera), (3, 3))
        poses = _optional(folder / "extrinsics.npz", ids.get(camera), (len(actions), 4, 4))
        yield f"observation/extrinsics/{camera}", poses


def _entries(path: Path) -> set[str]:
    with reading(path), zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}


def _optional(path: Path, entry: str | None, shape: tuple[int, ...]) -> np.ndarray:
    return _load(path, entry) if entry and not is_missing(path) and entry in _entries(path) else np.zeros(shape)


def _load(path: Path, entry: str) -> np.ndarray:
    with reading(path), zipfile.ZipFile(path) as archive:
        if archive.getinfo(f"{entry}.npy").file_size > _MAX_ARRAY_BYTES:
            raise LbmError(f"{path}: '{entry}' passes the limit of {_MAX_ARRAY_BYTES // 2**20} MiB. {AGAIN}")
        with archive.open(f"{entry}.npy") as file:
            array: np.ndarray = npy.read_array(file, allow_pickle=False)
    return array


def _images(path: Path, entry: str) -> Iterator[RgbImage]:
    """Yields a camera's frames one at a time, since NumPy would unpack all of them at once."""
    with reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{entry}.npy") as file:
        shape, by_columns, dtype = _header(file)
        if by_columns or not holds_images(shape, dtype) or math.prod(shape[1:]) > _MAX_ARRAY_BYTES:
            raise LbmError(f"{path}: '{entry}' is not uint8 [steps, height, width, 3] in C order. {AGAIN}")
        for _ in range(shape[0]):
            yield np.frombuffer(file.read(math.prod(shape[1:])), np.uint8).reshape(shape[1:])


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
