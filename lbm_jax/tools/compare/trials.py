"""The trials that every kind of input is read into, and a short name for each policy."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from lbm_jax.evaluation.log import Log, Protocol

MAX_POLICIES = 20
MAX_CASES = 100
MAX_TRIALS = 50_000  # In each input.

CaseKey = tuple[str, str]  # The robot and the task. A spreadsheet may leave either empty.


@dataclasses.dataclass(frozen=True)
class Video:
    path: Path
    succeeded: bool
    caption: str


@dataclasses.dataclass(frozen=True)
class Trials:
    """Holds one policy's trials of one robot at one task, in the order that they were run."""

    succeeded: Sequence[bool]
    starts: Sequence[Hashable]  # Equal for trials that began alike. None where that is not known.
    times: Sequence[int]  # Episode or line numbers.
    stages: Mapping[str, int] = dataclasses.field(default_factory=dict)  # How many trials reached each.
    failures: Mapping[str, int] = dataclasses.field(default_factory=dict)
    videos: Sequence[Video] = ()

    @functools.cached_property
    def by_start(self) -> dict[Hashable, list[int]]:
        """Returns the trials' indices, grouped by start."""
        groups: dict[Hashable, list[int]] = {}
        for index, start in enumerate(self.starts):
            groups.setdefault(start, []).append(index)
        return groups

    def shared_starts(self, other: "Trials") -> list[Hashable]:
        """Returns the known starts that both sets of trials have."""
        return [start for start in self.by_start if start is not None and start in other.by_start]


@dataclasses.dataclass(frozen=True)
class Entry:
    """Holds one policy's trials, as one input gives them."""

    name: str
    kind: Literal["log", "counts", "csv"]
    source: Path
    cases: Mapping[CaseKey, Trials]
    log: Log | None = None


class Spellings:
    """Gives each name its first spelling, so that `OLD` and `old` are one policy, as in a spreadsheet."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], dict[str, None]] = {}  # By column and folded name, in order.

    def first(self, column: str, name: str) -> str:
        """Records a spelling of a name, and returns the first one that the column had."""
        spellings = self._seen.setdefault((column, folded(name)), {})
        spellings[name] = None
        return next(iter(spellings))

    def warnings(self) -> Iterator[str]:
        """Yields a warning for each column in which spellings were merged."""
        merged = {column: list(each) for (column, _), each in reversed(self._seen.items()) if len(each) > 1}
        for column, (first, second, *_) in merged.items():
            yield f"{column}: names that differ only in case count as one, such as '{first}' and '{second}'."


def folded(name: str) -> str:
    """Drops the case, and the difference between an accent that is part of its letter and one that follows it."""
    return unicodedata.normalize("NFC", name.casefold())


def title(case: CaseKey) -> str:
    """Returns a case's heading: its robot and task, or "Trials" if it has neither."""
    return ", ".join(filter(None, case)) or "Trials"


def printable(text: str) -> str:
    """Returns the text on one line, with no control characters that a terminal would obey."""
    return "".join(each if each.isprintable() else "?" for each in " ".join(text.split()))


def distinct_names(entries: Sequence[Entry]) -> list[str]:
    """Returns a short name for each entry, adding its settings or source where two would be the same."""
    paths = [each.name for each in entries if each.kind != "csv"]
    names = [printable(each.name if each.kind == "csv" else _tail(each.name, paths)) for each in entries]
    details: list[Callable[[Entry, list[Entry]], str]] = [
        lambda entry, alike: ", ".join(settings(entry, differing(alike))),
        lambda entry, alike: _tail(str(entry.source), [str(each.source) for each in alike]),
    ]
    for detail in details:
        groups = [[each for each, other in zip(entries, names, strict=True) if other == name] for name in names]
        extras = [detail(entry, alike) if len(alike) > 1 else "" for entry, alike in zip(entries, groups, strict=True)]
        names = [printable(f"{name} ({extra})") if extra else name for name, extra in zip(names, extras, strict=True)]
    return names if len(set(names)) == len(names) else [f"{n}: {name}" for n, name in enumerate(names, 1)]


def differing(entries: Sequence[Entry]) -> list[str]:
    """Returns the keys in which the entries' protocols differ."""
    protocols = [each.log.protocol for each in entries if each.log]
    return [key for key in Protocol.model_fields if len({getattr(each, key) for each in protocols}) > 1]


def settings(entry: Entry, keys: Sequence[str]) -> list[str]:
    """Describes in words those of the protocol's `keys` that are not at their defaults."""
    values = entry.log.protocol.model_dump(include=set(keys), exclude_defaults=True) if entry.log else {}
    return [
        key if value is True else f"{key} {'+'.join(value) if isinstance(value, tuple) else value}"
        for key, value in values.items()
    ]


def _tail(path: str, paths: Sequence[str]) -> str:
    """Returns the shortest ending of a path that none of the other `paths` ends in."""
    own = _parts(path)
    others = [_parts(each) for each in paths]
    for count in range(1, len(own) + 1):
        if all(each == own or each[-count:] != own[-count:] for each in others):
            return "/".join(own[-count:])
    return "/".join(own) or path or "policy"


def _parts(path: str) -> list[str]:
    return [part for part in path.rstrip("/").removesuffix("/policy").split("/") if part not in ("", ".")]
