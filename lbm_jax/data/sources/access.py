"""Where a user keeps the datasets that sources name, and what to do about those that are not all there."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lbm_jax.data.datasets.formats import dataset_location
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.io import builtin, cache, plugins, storage
from lbm_jax.io.buckets import BucketPath
from lbm_jax.io.schema import load_yaml, validate
from lbm_jax.io.storage import Location
from lbm_jax.io.upgrades import SOURCE_KEYS

# In a built-in source these are a part of the recipe, which a later release may improve.
_SAMPLING_KEYS = "early_frames", "drop_idle", "frame_weights"
_KNOWN_CODE = "known_code"  # A mark in the cache for each transform or format that this user has run.


@dataclasses.dataclass(frozen=True)
class Access:
    """Holds the options that say where datasets are, and which of them to go without."""

    root: Location | None = None
    datasets: Mapping[str, Location] = dataclasses.field(default_factory=dict)  # By source, in place of its own.
    partial: bool = False  # Use the shards that are present.
    drop: frozenset[str] = frozenset()  # Sources and nested mixtures.
    drop_missing: bool = False
    unreviewed: bool = False  # Apply no review, to show what it is about.
    every_frame: bool = False  # Apply no `stride`, which is only there to make training cheaper.
    stored: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # The keys that a run had.

    def only(self, sources: Collection[str]) -> "Access":
        """Returns the access for a mixture of just these sources, none of which may be dropped."""
        datasets = {name: each for name, each in self.datasets.items() if name in sources}
        return Access(self.root, datasets, self.partial, stored=self.stored)

    def load_source(self, path: Path) -> SourceSpec:
        """Reads a source's file. A resumed run keeps what it took from a default or from a built-in file."""
        spec = load_yaml(path, SourceSpec)
        for _, digest in _own_code(path, spec):
            cache.entry(_KNOWN_CODE, digest, lambda folder: None, shared=False)
        if path.stem not in self.stored:
            return spec
        is_built_in = builtin.reference("source", path) == path.stem
        kept = {*SOURCE_KEYS, *_SAMPLING_KEYS} if is_built_in else set(SOURCE_KEYS) - spec.model_fields_set
        stored = {key: value for key, value in self.stored[path.stem].items() if key in kept}
        return validate(path, SourceSpec, dict(spec) | stored)

    def flags(self) -> list[str]:
        """Returns the command-line flags that give this access from any working directory."""
        words = [f"--data-root={storage.absolute(self.root)}"] if self.root else []
        words += [f"--dataset={name}={storage.absolute(folder)}" for name, folder in self.datasets.items()]
        words += [f"--drop={name}" for name in sorted(self.drop)]
        return words + ["--partial"] * self.partial + ["--drop-missing"] * self.drop_missing

    def find(self, source: Path, dataset: str) -> Location | str:
        """Returns the dataset's folder, or a message if it is missing. `./` and `../` start at the source file."""
        path = self.datasets.get(source.stem) or dataset_location(dataset, f"{source}: dataset: ")
        where = f"{source}: dataset"
        remedy = "Correct the path"
        if source.stem in self.datasets:
            folder = self.datasets[source.stem]
            where = f"--dataset {source.stem}"
        elif isinstance(path, BucketPath) or path.is_absolute():
            folder = path
        elif dataset.startswith(("./", "../")) or dataset in (".", ".."):
            folder = source.parent / path
        else:
            folder = (self.root or Path()) / path.as_posix()
            remedy = f"Download or record it, and pass --data-root with the folder that holds {dataset}"
        if storage.list_folder(folder) is None:
            return f"{where}: there is no folder {storage.absolute(folder)}. {remedy}."
        return folder


def check_code_is_known(sources: Iterable[Path], remedy: str) -> None:
    """Refuses sources that a policy or a run names, if they have code that this user has never run by choice."""
    for path in sources:
        for file, digest in _own_code(path, load_yaml(path, SourceSpec)):
            if not cache.has(_KNOWN_CODE, digest):
                raise LbmError(
                    f"{path} would run {file}, and only a stored policy names it. If you trust it, {remedy}."
                )


def _own_code(path: Path, spec: SourceSpec) -> Iterator[tuple[Path, str]]:
    for key in ("transform", "format"):
        if name := getattr(spec, key):
            file = plugins.find_file(f"{path}: {key}", plugins.anchored(name, path.parent))
            yield file, f"{plugins.code_digest(file)}:{name.rpartition(':')[2]}"
