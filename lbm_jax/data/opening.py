"""What the audit and offline evaluation take: a source, a mixture, or a dataset that has no source yet."""

import dataclasses
from pathlib import Path

from lbm_jax.data.datasets.formats import dataset_location, read_dataset
from lbm_jax.data.datasets.provenance import stand_in_source
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import PlannedSource, Source, open_source
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import builtin, storage
from lbm_jax.io.schema import has_key
from lbm_jax.io.storage import Location
from lbm_jax.robot.embodiment import MAX_RATE_HZ, Embodiment, plain_name

_ASSUMED_RATE_HZ = 10  # Only to look at a dataset that has no file, and the report says so. Nothing trains at it.


def open_target(target: str, access: Access) -> tuple[Source, ...]:
    """Opens the sources of a built-in name, a source or mixture file, or a dataset folder."""
    place = dataset_location(target)
    if target in builtin.names("source"):
        return (_open_alone(builtin.find("source", target), access),)
    if target in builtin.names("mixture"):
        return open_mixture(target, access).sources
    if isinstance(place, Path) and place.is_file():
        return open_mixture(target, access).sources if has_key(place, "sources") else (_open_alone(place, access),)
    if storage.list_folder(place) is None:
        remedy = suggest(target, {*builtin.names("source"), *builtin.names("mixture")})
        raise LbmError(f"'{target}' is no built-in source or mixture, and no file or folder. {remedy}")
    return (_open_dataset(place, access),)


def _open_alone(path: Path, access: Access) -> Source:
    for name in access.datasets.keys() - {path.stem}:
        raise LbmError(f"--dataset: the source is '{path.stem}', not '{name}'. Correct the name.")
    if access.drop:
        raise LbmError(f"--drop: {path} is one source, not a mixture. Remove the flag.")
    return open_source(path, access)


def _open_dataset(place: Location, access: Access) -> Source:
    """Opens a dataset that has no source file.

    A recording uses its stand-in robot's source. In any other dataset, each feature is taken as a plain vector.
    """
    dataset = read_dataset(place)
    if path := stand_in_source(dataset.folder):
        return open_source(path, dataclasses.replace(access, datasets={path.stem: dataset.folder}))
    name = dataset.main_split
    features = {
        key: each for key, each in dataset.split(name, partial=access.partial).step_features.items() if each.is_indexed
    }
    labels: dict[str, str] = {}
    for key in features:
        label = plain_name(key.removeprefix("observation/").replace("/", "."))
        labels[key] = f"{label}_{len(labels)}" if label in labels.values() else label
    numbers = [key for key, each in features.items() if each.dtype.startswith("float") and each.kind == "tensor"]
    keys = {
        "state": [key for key in numbers if key.startswith("observation") and "embedding" not in key],
        "action": [key for key in numbers if key.startswith("action")],
    }
    if not keys["action"]:
        raise LbmError(f"{dataset.folder} has no feature named 'action'. Write a source file for it, and check that.")
    cameras = {labels[key]: key for key, each in features.items() if each.kind == "image" and each.shape[-1] != 1}
    fields = {
        part: [{"name": labels[key], "kind": "vector", "size": features[key].size} for key in found]
        for part, found in keys.items()
    }
    rate = min(dataset.splits[name].rate_hz or _ASSUMED_RATE_HZ, MAX_RATE_HZ)
    spec = {
        "description": f"It has no source file, so its features are taken as plain vectors at {rate:g} Hz.",
        "embodiment": "unknown",
        "dataset": str(dataset.folder),
        "split": name,
        "held_out": 0,
        "cameras": cameras,
        "language": [key for key, each in features.items() if each.kind == "text"],
        **{part: {labels[key]: key for key in found} for part, found in keys.items()},
    }
    embodiment = Embodiment.model_validate({"name": "unknown", "rate_hz": rate, "cameras": list(cameras)} | fields)
    path = Path(str(storage.absolute(place)))
    access = dataclasses.replace(access, datasets={path.stem: dataset.folder})
    return Source(PlannedSource.of(path, SourceSpec.model_validate(spec), embodiment, access))
