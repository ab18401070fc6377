"""What the loader needs of a dataset, in any format: its features, and shards that give episodes and images."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lbm_jax.data.datasets.image_reader import FileImages, ImageReader
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import plugins, storage
from lbm_jax.io.storage import Location

MAX_COLUMN_VALUES = 500  # Per step. Larger tensors are embeddings or depth maps, and would swell the index.
COPIES_FILE = "images.bin"  # In a shard's cache entry: the images that cannot be read in place.

_SMALLEST_IMAGE = 16  # Pixels a side. A smaller array of three columns is more likely a list of points.


@dataclasses.dataclass(frozen=True)
class Feature:
    """Describes one column of a dataset.

    `shape` is that of one step's value. Text with a shape is a tensor of its bytes.
    """

    kind: Literal["tensor", "text", "image", "unsupported"]
    shape: tuple[int | None, ...] = ()
    dtype: str = ""
    encoding: str = ""  # How the format stores it, where it has several ways.
    ragged: bool = False  # A step holds any number of such values.

    @property
    def size(self) -> int:
        """Returns the number of values in one step, or 0 if any dimension is unknown."""
        return math.prod(length or 0 for length in self.shape)

    @property
    def is_indexed(self) -> bool:
        """Tells whether the index stores this feature, so that training can use it."""
        if self.ragged:
            return False
        if self.kind == "tensor":
            return 0 < self.size <= MAX_COLUMN_VALUES
        return self.kind == "text" or (self.kind == "image" and (self.dtype == "uint8" or self.is_hdr))

    @property
    def is_numbers(self) -> bool:
        """Tells whether this is an indexed tensor, from which a state or an action can be built."""
        return self.kind == "tensor" and self.is_indexed

    @property
    def is_hdr(self) -> bool:
        """Tells whether this is a 16-bit colour image."""
        return (self.kind, self.dtype, 3 in self.shape[::2]) == ("image", "uint16", True)

    @property
    def is_plainly_an_image(self) -> bool:
        """Tells whether a tensor has the shape and the type of a colour image, with its channels first or last."""
        sides = sorted(length or 0 for length in self.shape)
        has_shape = len(sides) == 3 and 3 in self.shape[::2] and sides[1] >= _SMALLEST_IMAGE
        return self.kind == "tensor" and not self.ragged and self.dtype in ("uint8", "uint16") and has_shape


class EpisodeColumns(NamedTuple):
    """Holds one episode, as a shard gives it to the index."""

    # By key: `[steps, ...]` numbers, a string for each step, or a camera's images. Those are `[height, width, 3]`
    # arrays or PNG or JPEG files, which the index copies, or the `Located` places of images that stay where they are.
    steps: Mapping[str, Any]
    metadata: Mapping[str, Any] = {}  # The value of each of the split's `episode_features`.
    chunk: tuple[int, int] = (0, 0)  # For the format's own `ImageReader`.
    problem: str = ""  # Why the episode cannot be used. It then needs no steps.


@dataclasses.dataclass(frozen=True)
class Shard(plugins.Picklable, abc.ABC):
    """Groups some consecutive episodes, which are indexed together. They are indexed again when `stamp` changes."""

    path: Location
    stamp: storage.Stamp
    split: str
    first: int  # The number of its first episode in the split.
    episodes: int

    @abc.abstractmethod
    def read_episodes(self, split: "Split", entry: Path) -> Iterator[EpisodeColumns]:
        """Yields its episodes in order. It may write what its `image_reader` needs into the folder `entry`."""

    def image_reader(self, key: str, feature: Feature, entry: Callable[[], Path]) -> ImageReader:
        """Returns the reader of one camera. By default, it reads the index's copies."""
        return FileImages(entry() / COPIES_FILE)


@dataclasses.dataclass(frozen=True)
class Split:
    """Describes a named part of a dataset, such as `train`."""

    folder: Location
    shards: tuple[Shard, ...]  # Those that are present and hold episodes.
    step_features: dict[str, Feature]
    episode_features: dict[str, Feature] = dataclasses.field(default_factory=dict)
    listed: int = 0  # Episodes, with the missing ones.
    missing: tuple[Location, ...] = ()  # Files that a download has not brought yet.
    awaited: int = 0  # Episodes that an import set out to write, and has not.
    unfinished: str = ""  # The error for a split with anything missing or awaited.
    rate_hz: float | None = None
    column_names: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # By step feature.
    origin_ids: tuple[str, ...] = ()  # What their origin calls the episodes, unless that is their numbers.
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Why each other column is no feature.
    reader_version: str = ""  # The digest of a user's format. The shards are indexed again when it changes.
    action_shift: int = 0  # 1 if each observation was stored after its step's action had been carried out.

    def __post_init__(self) -> None:
        object.__setattr__(self, "listed", self.listed or sum(shard.episodes for shard in self.shards))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Describes a dataset folder and its splits."""

    folder: Location
    splits: dict[str, Split]
    version: str = ""

    @property
    def main_split(self) -> str:
        """Returns "train" if the dataset has that split, and otherwise the name of its first split."""
        return "train" if "train" in self.splits else next(iter(self.splits), "train")

    def split(self, name: str, *, partial: bool = False) -> Split:
        """Returns a split. Only `partial` accepts one whose download or import is unfinished."""
        if name not in self.splits:
            raise LbmError(f"{self.folder} has no split '{name}'. {suggest(name, self.splits)}")
        if self.splits[name].unfinished and not partial:
            raise LbmError(self.splits[name].unfinished)
        return self.splits[name]


class DatasetFormat(abc.ABC):
    """Opens datasets of one storage format. A source names one of the user's own as `format: FILE.py:CLASS`."""

    @abc.abstractmethod
    def open(self, folder: Location) -> Dataset:
        """Lists the dataset's features and shards. It should be quick, since every command calls it."""


def distinct_ids(ids: list[str]) -> tuple[str, ...]:
    """Returns `ids` as a split's `origin_ids`, which are empty if each id is just its episode's number."""
    return () if all(each == str(number) for number, each in enumerate(ids)) else tuple(ids)
