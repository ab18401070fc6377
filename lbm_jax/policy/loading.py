"""Finds a policy on a disk, in a bucket or on the Hugging Face hub, and reads a robot's file for it."""

import os
from pathlib import Path
from typing import Any, Literal

import pydantic

from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.io import buckets, builtin, cache, huggingface, storage
from lbm_jax.io.buckets import BucketPath
from lbm_jax.io.schema import Document, Schema, has_key, load_json, load_yaml
from lbm_jax.io.storage import Location, location
from lbm_jax.policy.manifest import (
    MANIFEST_FILE,
    ONNX_FOLDER,
    POLICY_FOLDER,
    STATISTICS_FILE,
    TEXT_FOLDER,
    WEIGHTS_FILE,
    no_policy,
)
from lbm_jax.robot.embodiment import Embodiment

KEPT_FOLDER = "kept_policies"  # In a run: a policy folder for each kept step, and `BEST_FILE`.
BEST_FILE = "best.json"

Step = int | Literal["best"]

# A bare OWNER/NAME is always a path. Otherwise a mistyped `runs/demo` could put a stranger's policy on a robot.
_HUB = "hf://"
_FILES = MANIFEST_FILE, WEIGHTS_FILE, STATISTICS_FILE
_FOLDERS = TEXT_FOLDER, ONNX_FOLDER


class Best(Document):
    """Records a run's best step so far, and the held-out measure that chose it."""

    step: int
    measure: str
    value: float


class _Step(Schema):
    """Reads only the step of a manifest, of whichever kind."""

    step: int

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _only_the_step(cls, data: Any, read: pydantic.ValidatorFunctionWrapHandler) -> Any:
        return read({"step": data.get("step")} if isinstance(data, dict) else data)


def find_policy(run: str | os.PathLike[str]) -> Path:
    """Returns the local folder of a run's policy, or of a policy. A remote one is cached for each version."""
    text = os.fspath(run)
    place = _from_hub(text) if text.startswith(_HUB) else location(text)
    path = place if isinstance(place, Path) else _from_bucket(place)
    for folder in (path, path / POLICY_FOLDER):
        if (folder / MANIFEST_FILE).exists():
            return folder
    raise no_policy(text if text.startswith(_HUB) else path)


def at_step(run: str, step: Step | None) -> str:
    """Returns where a run keeps the policy of that step. With no step, that is the run itself."""
    if step is None:
        return run
    if run.startswith((_HUB, "ws://", "wss://")):
        raise LbmError(f"--step: {run} has only one policy. Remove the flag, or name a run's folder.")
    place = location(run)
    kept = kept_steps(place)
    best = read_best(place)
    if step == "best" and best:
        step = best.step
    if step in kept:
        return f"{run.rstrip('/')}/{KEPT_FOLDER}/{step}"
    folder = next((each for each in (place, place / POLICY_FOLDER) if storage.has_file(each, MANIFEST_FILE)), None)
    if not folder:
        raise no_policy(run)
    last = load_json(folder / MANIFEST_FILE, _Step).step
    if step == last:
        return run
    listed = ", ".join(f"{each}{' (best)' * bool(best and each == best.step)}" for each in sorted({*kept, last}))
    if step == "best":
        raise LbmError(
            f"--step: {run} has recorded no best step, which takes held-out episodes. Choose from: {listed}."
        )
    raise LbmError(
        f"--step: {run} keeps no policy of step {step}. Choose from: {listed}. --config.keep_every keeps more."
    )


def kept_steps(run: Location) -> list[int]:
    """Lists the steps whose policies are whole. The manifest is written last, and removed first."""
    listing = storage.list_folder(run / KEPT_FOLDER)
    names = filter(str.isdecimal, listing.folders if listing else ())
    return sorted(int(name) for name in names if storage.has_file(run / KEPT_FOLDER / name, MANIFEST_FILE))


def read_best(run: Location) -> Best | None:
    """Returns the run's best step, or None if it has recorded none."""
    return load_json(run / KEPT_FOLDER / BEST_FILE, Best) if storage.has_file(run / KEPT_FOLDER, BEST_FILE) else None


def address(run: str) -> str:
    """Returns a form of a run's path or URL that is the same from any working directory."""
    return run if "://" in run else os.path.abspath(os.path.expanduser(run))


def _from_bucket(place: BucketPath) -> Path:
    for folder in (place, place / POLICY_FOLDER):
        if MANIFEST_FILE in (listed := buckets.list_folder(folder)[0]):
            break
    else:
        raise no_policy(place)
    stamps = {name: listed[name] for name in _FILES if name in listed}
    for inner in _FOLDERS:
        stamps |= {f"{inner}/{name}": stamp for name, stamp in buckets.list_folder(folder / inner)[0].items()}

    def download(copy: Path) -> None:
        buckets.download({folder / name: copy / name for name in stamps})
        if any(buckets.list_folder(folder)[0].get(name) != listed.get(name) for name in _FILES):
            raise LbmError(f"{folder} changed while it was copied, as a run does at each save. Try again.")

    return cache.entry("policies", [str(folder), stamps], download, shared=False)


def _from_hub(text: str) -> Path:
    patterns = (*_FILES, *(f"{inner}/*" for inner in _FOLDERS))
    wanted = tuple(f"{folder}{each}" for folder in ("", f"{POLICY_FOLDER}/") for each in patterns)
    return huggingface.download(text, "model", wanted)


def load_robot(file: str, wanted: str | None) -> Embodiment:
    """Loads the embodiment in an embodiment's or a source's file, and checks that its name is `wanted`, if given."""
    path = builtin.find("embodiment", file)
    robot = (
        load_yaml(path, SourceSpec).load_embodiment(path) if has_key(path, "dataset") else load_yaml(path, Embodiment)
    )
    if wanted not in (None, robot.name):
        raise LbmError(f"--robot: {path} is of '{robot.name}', and --embodiment is '{wanted}'. Make them agree.")
    return robot
