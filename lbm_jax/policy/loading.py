"""Opens a policy from a disk, a bucket or the Hugging Face hub, and applies a robot's file to it."""

import dataclasses
import os
from pathlib import Path
from typing import Literal

from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.io import buckets, builtin, cache, huggingface, storage
from lbm_jax.io.buckets import BucketPath
from lbm_jax.io.schema import Document, has_key, load_json, load_yaml
from lbm_jax.io.storage import Location, location
from lbm_jax.policy import bundle
from lbm_jax.policy.bundle import MANIFEST_FILE, POLICY_FOLDER, TEXT_FOLDER, Bundle, Code
from lbm_jax.robot.embodiment import Embodiment

KEPT_FOLDER = "kept_policies"  # In a run: a policy folder for each kept step, and `BEST_FILE`.
BEST_FILE = "best.json"

Step = int | Literal["best"]

# A bare OWNER/NAME is always a path. Otherwise a mistyped `runs/demo` could put a stranger's policy on a robot.
_HUB = "hf://"
_FILES = MANIFEST_FILE, bundle.WEIGHTS_FILE, bundle.STATISTICS_FILE


class Best(Document):
    """Records a run's best step so far, and the held-out measure that chose it."""

    step: int
    measure: str
    value: float


def open_bundle(run: str | os.PathLike[str], code: Code = ()) -> Bundle:
    """Opens a run or a policy, with the user's `code` if it needs any. A remote one is cached for each version."""
    if (text := os.fspath(run)).startswith(_HUB):
        return bundle.load_bundle(_from_hub(text), code)
    place = location(text)
    return bundle.load_bundle(place if isinstance(place, Path) else _from_bucket(place), code)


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
        raise bundle.no_policy(run)
    last = load_json(folder / MANIFEST_FILE, bundle.Manifest).step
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
        raise bundle.no_policy(place)
    stamps = {name: listed[name] for name in _FILES if name in listed}
    encoder = buckets.list_folder(folder / TEXT_FOLDER)[0]
    stamps |= {f"{TEXT_FOLDER}/{name}": stamp for name, stamp in encoder.items()}

    def download(copy: Path) -> None:
        buckets.download({folder / name: copy / name for name in stamps})
        if any(buckets.list_folder(folder)[0].get(name) != listed.get(name) for name in _FILES):
            raise LbmError(f"{folder} changed while it was copied, as a run does at each save. Try again.")

    return cache.entry("policies", [str(folder), stamps], download, shared=False)


def _from_hub(text: str) -> Path:
    wanted = tuple(f"{folder}{each}" for folder in ("", f"{POLICY_FOLDER}/") for each in (*_FILES, f"{TEXT_FOLDER}/*"))
    folder = huggingface.download(text, "model", wanted)
    if not any((each / MANIFEST_FILE).exists() for each in (folder, folder / POLICY_FOLDER)):
        raise bundle.no_policy(text)
    return folder


def load_robot(file: str, wanted: str | None) -> Embodiment:
    """Loads the embodiment in an embodiment's or a source's file, and checks that its name is `wanted`, if given."""
    path = builtin.find("embodiment", file)
    robot = (
        load_yaml(path, SourceSpec).load_embodiment(path) if has_key(path, "dataset") else load_yaml(path, Embodiment)
    )
    if wanted not in (None, robot.name):
        raise LbmError(f"--robot: {path} is of '{robot.name}', and --embodiment is '{wanted}'. Make them agree.")
    return robot


def with_robot(bundle: Bundle, robot: Embodiment, file: str | None) -> Bundle:
    """Returns the bundle with `robot`, read from `file`, in place of its own embodiment of that name.

    The two may differ only in what training does not depend on, such as limits.
    """
    layout = bundle.manifest.layout
    if robot.name not in layout.names or not robot.is_same(layout.embodiment(robot.name)):
        raise LbmError(
            f"--robot: the policy has no '{robot.name}' as in {file}. "
            "Only limits, motion, client and gymnasium may differ."
        )
    robots = tuple(robot if each.name == robot.name else each for each in layout.embodiments)
    layout = layout.model_copy(update={"embodiments": robots})
    manifest = bundle.manifest.model_copy(update={"layout": layout})
    return dataclasses.replace(bundle, manifest=manifest, codec=dataclasses.replace(bundle.codec, layout=layout))
