"""Reviews: the episodes that were rejected, trimmed or given instructions, in their file and in terms of an index."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import filelock
import numpy as np
import pydantic
from jaxtyping import Bool, Int
from pydantic import NonNegativeInt

from lbm_jax.data.datasets.base import Dataset
from lbm_jax.data.datasets.index import Index
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import atomic, cache, storage
from lbm_jax.io.schema import MAX_JSON_BYTES, Document, Key, KeyProblem, Schema, load_json
from lbm_jax.io.storage import Location, location
from lbm_jax.progress import notice

REVIEW_FILE = "lbm_review.json"
MAX_SPANS = 100
MAX_CHARACTERS = 1000

_COPIED_FILE = ".lbm_review.copied.json"  # In a copy of a dataset: the review that came with it.
_LOCK_SECONDS = 10


class Span(Schema):
    """Gives an instruction to a range of steps."""

    start: NonNegativeInt
    end: NonNegativeInt  # Excluded.
    text: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_CHARACTERS)]
    replace: bool = False  # The dataset's own instructions are not drawn in these steps.


class Decision(Schema):
    """Holds the review of one episode. Steps count from the start of the stored episode, whatever its trim."""

    split: str = "train"
    episode: NonNegativeInt  # Through the whole of the split, as `exclude` counts.
    steps: NonNegativeInt  # The episode's length, which shows that it is still the same one.
    rejected: bool = False
    trim: tuple[NonNegativeInt, NonNegativeInt] | None = None  # The steps that stay, the end excluded.
    instructions: tuple[Span, ...] = pydantic.Field(default=(), max_length=MAX_SPANS)

    @property
    def identity(self) -> tuple[str, int]:
        """Returns the split and number that identify the episode."""
        return self.split, self.episode

    @property
    def is_empty(self) -> bool:
        """Tells whether the decision changes nothing."""
        return not (self.rejected or self.trim or self.instructions)

    @pydantic.model_validator(mode="after")
    def _check_ranges(self) -> Self:
        ranges = [("trim", *self.trim)] if self.trim else []
        for key, start, end in ranges + [("instructions", each.start, each.end) for each in self.instructions]:
            if not start < end <= self.steps:
                problem = f"[{start}, {end}] is no range of {self.steps} steps. Give start < end <= {self.steps}"
                raise KeyProblem(key, problem=problem)
        return self


class ReviewFile(Document):
    """Holds a review file, with at most one decision per episode."""

    episodes: tuple[Decision, ...]

    @pydantic.model_validator(mode="after")
    def _check_repeats(self) -> Self:
        seen: set[tuple[str, int]] = set()
        for each in self.episodes:
            if each.identity in seen:
                raise KeyProblem(
                    "episodes", problem=f"episode {each.episode} of '{each.split}' is there twice. Merge them"
                )
            seen.add(each.identity)
        return self


def review_path(source: Path, spec: SourceSpec, folder: Location) -> Location:
    """Returns the review file that the source names, or else the one in its dataset's folder. It may not exist."""
    if not spec.review:
        return folder / REVIEW_FILE
    named = location(spec.review, f"{Key(source) / 'review'}: ")
    return source.parent / named if isinstance(named, Path) else named


def applied_decisions(source: Path, spec: SourceSpec, dataset: Dataset) -> tuple[Decision, ...]:
    """Returns the decisions that apply to a source: its named file's, the dataset's own, or none."""
    if not spec.review:
        return () if spec.review is False else own_decisions(dataset)
    path = review_path(source, spec, dataset.folder)
    if isinstance(path, Path) and not path.is_file():
        raise LbmError(
            f"{Key(source) / 'review'}: there is no file {path}. Correct the path, or write it with `lbm data review`."
        )
    return read_decisions(path, dataset)


def own_decisions(dataset: Dataset) -> tuple[Decision, ...]:
    """Returns the decisions in the dataset's folder, if it has any."""
    has_any = storage.has_file(dataset.folder, REVIEW_FILE)
    return read_decisions(dataset.folder / REVIEW_FILE, dataset) if has_any else ()


def decisions_so_far(path: Path, dataset: Dataset) -> dict[tuple[str, int], Decision]:
    """Returns a file's decisions by identity. The file does not exist before the first decision."""
    return {each.identity: each for each in read_decisions(path, dataset)} if path.exists() else {}


def read_decisions(path: Location, dataset: Dataset) -> tuple[Decision, ...]:
    """Reads a review file, and checks that the dataset has each episode that it names."""
    decisions = load_json(path, ReviewFile).episodes
    for number, each in enumerate(decisions):
        if each.split not in dataset.splits:
            remedy = suggest(each.split, dataset.splits)
            raise LbmError(f"{path}: episodes.{number}.split: the dataset has no split '{each.split}'. {remedy}")
        if each.episode >= (count := dataset.splits[each.split].listed):
            raise LbmError(
                f"{path}: episodes.{number}.episode: '{each.split}' of {dataset.folder} has {count} episodes, so no "
                f"number {each.episode}. Remove the entry, or use the dataset that was reviewed."
            )
    return decisions


def change_decision(path: Path, dataset: Dataset, before: Decision, after: Decision) -> None:
    """Changes one episode's entry, if it is still `before`, and keeps what anyone else has decided."""
    with _locked(path):
        entries = decisions_so_far(path, dataset)
        stored = entries.get(after.identity)
        if not (stored == before if stored else before.is_empty):
            raise LbmError(f"Episode {after.episode} was changed elsewhere meanwhile. Look again, and repeat this.")
        _write(path, (entries | {after.identity: after}).values())


def copy_review(dataset: Dataset, out: Path) -> None:
    """Copies a dataset's review to its copy at `out`, unless that copy has been reviewed itself."""
    path = out / REVIEW_FILE
    record = out / _COPIED_FILE
    wanted = {each.identity: each for each in own_decisions(dataset) if not each.is_empty}
    if wanted == (copied := decisions_so_far(record, dataset)) and (path.exists() or not wanted):
        return
    with _locked(path):
        if decisions_so_far(path, dataset) not in (copied, wanted) and path.exists():
            notice(f"Warning: {path} has decisions of its own, and stays. To take the origin's, remove it and repeat.")
            return
        for each in (path, record):
            _write(each, wanted.values())


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
            yield
    except filelock.Timeout:
        raise LbmError(f"Another process is writing {path}. Wait for it, and repeat this.") from None


def _write(path: Path, decisions: Iterable[Decision]) -> None:
    """Writes a review file with one episode per line, so that it can be read, searched and merged."""
    decided = sorted((each for each in decisions if not each.is_empty), key=lambda each: each.identity)
    entries = ({"split": each.split} | each.model_dump(mode="json", exclude_defaults=True) for each in decided)
    lines = ",".join(f"\n  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
    content = f'{{"format_version": 1, "episodes": [{lines}\n]}}\n'.encode()
    if len(content) > MAX_JSON_BYTES:
        raise LbmError(f"{path} would pass its limit of {MAX_JSON_BYTES // 2**20} MiB. Remove some instructions.")
    atomic.write_bytes(path.resolve(), content)  # Resolved, so that a symlink stays a symlink.


class SpokenFrames(NamedTuple):
    """Gives a review's instruction to a range of the index's frames."""

    start: int
    end: int  # Excluded.
    text: str
    replace: bool


class Review:
    """Applies decisions to an index. Those about other splits or missing shards are ignored."""

    def __init__(self, index: Index, path: Location, decisions: Sequence[Decision]) -> None:
        self._index = index
        self._decisions = _by_episode(index, path, decisions)
        self._trims_of: dict[int, tuple[int, int]] = {}
        self.trim({episode: each.trim for episode, each in self._decisions.items() if each.trim})

    def trim(self, trims: Mapping[int, tuple[int, int]]) -> None:
        """Sets the range of steps to keep in each of these episodes, the end excluded."""
        self._trims_of = dict(sorted((self._trims_of | dict(trims)).items()))
        self._trimmed = np.array(list(self._trims_of), np.int64)
        steps = np.array(list(self._trims_of.values()), np.int64).reshape(-1, 2)
        self._trims = self._index.episode_starts[self._trimmed, None] + steps

    @property
    def cuts(self) -> list[tuple[int, bool, tuple[int, int] | None]]:
        """Returns `(episode, rejected, trim)` for each cut episode, which is all that the kept frames depend on."""
        rejected = {episode for episode, each in self._decisions.items() if each.rejected}
        return [(n, n in rejected, self._trims_of.get(n)) for n in sorted({*rejected, *self._trims_of})]

    def digest(self) -> str:
        """Returns a short hash of the decisions, or "" if there are none."""
        entries = [each.model_dump(exclude_defaults=True) for each in self._decisions.values()]
        return cache.digest(entries)[:8] if entries else ""

    def accepted(self) -> Bool[np.ndarray, " episodes"]:
        """Tells which episodes are not rejected."""
        accepted = np.ones(len(self._index.episode_starts) - 1, bool)
        accepted[[episode for episode, each in self._decisions.items() if each.rejected]] = False
        return accepted

    def bounds(
        self, episodes: Int[np.ndarray, "*batch"]
    ) -> tuple[Int[np.ndarray, "*batch"], Int[np.ndarray, "*batch"]]:
        """Returns the episodes' first and last frames after trimming."""
        first = self._index.episode_starts[episodes]
        end = self._index.episode_starts[episodes + 1]
        if len(self._trimmed):
            rows = np.minimum(np.searchsorted(self._trimmed, episodes), len(self._trimmed) - 1)
            found = self._trimmed[rows] == episodes
            first = np.where(found, self._trims[rows, 0], first)
            end = np.where(found, self._trims[rows, 1], end)
        return first, end - 1

    def frames_of(self, episode: int) -> Int[np.ndarray, " steps"]:
        """Returns an episode's frames after trimming."""
        first, last = self.bounds(np.array(episode))
        return np.arange(int(first), int(last) + 1)

    def spans(self) -> list[SpokenFrames]:
        """Returns the parts of the added instructions that are neither rejected nor trimmed away."""
        spans = []
        for episode, decision in self._decisions.items():
            origin = int(self._index.episode_starts[episode])
            (low, high) = decision.trim or (0, decision.steps)
            for each in () if decision.rejected else decision.instructions:
                if (start := max(each.start, low)) < (end := min(each.end, high)):
                    spans.append(SpokenFrames(origin + start, origin + end, each.text, each.replace))
        return spans


def _by_episode(index: Index, path: Location, decisions: Sequence[Decision]) -> dict[int, Decision]:
    """Returns the decisions by the index's episodes, in order, and checks that their lengths still match."""
    places = {each.identity: number for number, each in enumerate(decisions) if not each.is_empty}
    if not places:
        return {}
    names = ((shard.split, shard.first + offset) for shard in index.split.shards for offset in range(shard.episodes))
    found = {}
    lengths = np.diff(index.episode_starts)
    for episode, name in enumerate(names):
        if name in places:
            found[episode] = decision = decisions[places[name]]
            if decision.steps != lengths[episode]:
                raise LbmError(
                    f"{path}: episodes.{places[name]}.steps: episode {decision.episode} of '{decision.split}' had "
                    f"{decision.steps} steps when it was reviewed, and has {lengths[episode]} in {index.split.folder}. "
                    "Remove the entry, or use the dataset that was reviewed."
                )
    return found
