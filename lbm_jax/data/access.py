"""Where a user keeps the datasets that sources name, and what to do about those that are not all there."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

from lbm_jax.files import storage
from lbm_jax.files.buckets import BucketPath
from lbm_jax.files.paths import Location, location


@dataclasses.dataclass(frozen=True)
class Access:
    root: Location | None = None
    datasets: Mapping[str, Location] = dataclasses.field(default_factory=dict)  # By source, in place of its own.
    partial: bool = False  # Use the shards that are present.
    drop: frozenset[str] = frozenset()  # Sources and nested mixtures.
    drop_missing: bool = False
    unreviewed: bool = False  # Apply no review, to show what it is about.

    def only(self, sources: Collection[str]) -> "Access":
        """For a mixture of just these, all of which are needed."""
        return Access(self.root, {name: each for name, each in self.datasets.items() if name in sources}, self.partial)

    def flags(self) -> list[str]:
        """As a command takes it, from any working directory."""
        words = [f"--data-root={storage.absolute(self.root)}"] if self.root else []
        words += [f"--dataset={name}={storage.absolute(folder)}" for name, folder in self.datasets.items()]
        words += [f"--drop={name}" for name in sorted(self.drop)]
        return words + ["--partial"] * self.partial + ["--drop-missing"] * self.drop_missing

    def find(self, source: Path, dataset: str) -> Location | str:
        """The folder, or the message that it is missing. `./` and `../` start at the source file."""
        path = location(dataset, f"{source}: dataset: ")
        where, remedy = f"{source}: dataset", "Correct the path"
        if source.stem in self.datasets:
            folder, where = self.datasets[source.stem], f"--dataset {source.stem}"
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
