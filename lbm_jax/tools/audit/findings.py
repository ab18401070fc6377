"""A fault, and the line of YAML that would fix it."""

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from lbm_jax.data.sources.source import Source
from lbm_jax.data.sources.spec import FieldMapping
from lbm_jax.io import builtin, yaml_text
from lbm_jax.io.schema import line_of, on_one_line
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.layout import Part

Kind = Literal[
    "absolute_as_delta",
    "angle_wrap",
    "black_camera",
    "dead_dimension",
    "duplicate_episodes",
    "far_from_state",
    "frozen_camera",
    "future_input",
    "idle",
    "inverted_gripper",
    "missing_language",
    "non_finite",
    "split_overlap",
    "too_fast",
    "wild_values",
]


@dataclasses.dataclass(frozen=True)
class Fix:
    """Holds a piece of YAML that fixes a finding, and the place to put it."""

    file: str | None  # None where the target was a bare dataset, which has no source file yet.
    line: int | None  # Where the entry that `yaml` replaces starts. None if it is to be added.
    yaml: str

    @property
    def where(self) -> str:
        """Returns where to apply the fix, in words."""
        if not self.file:
            return "For its source file"
        return f"{self.file}, line {self.line}" if self.line else f"Add to {self.file}"


@dataclasses.dataclass(frozen=True)
class Finding:
    """Describes one fault, with advice and a fix. `episodes` are numbered as `exclude` numbers them."""

    kind: Kind
    message: str
    advice: str
    fix: Fix
    episodes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class SourceFinding:
    """Pairs a finding with its source's name, for output."""

    source: str
    finding: Finding
    origin_ids: tuple[str, ...]  # One for each of the finding's episodes.

    @classmethod
    def of(cls, source: Source, finding: Finding) -> "SourceFinding":
        """Wraps a finding, and looks up its episodes' ids in the origin."""
        return cls(source.name, finding, tuple(source.origin_id(each) or str(each) for each in finding.episodes))

    def as_json(self) -> dict[str, Any]:
        """Returns the finding as one flat dict for JSON output."""
        return {"source": self.source, **dataclasses.asdict(self.finding), "origin_ids": self.origin_ids}

    def __str__(self) -> str:
        fix = self.finding.fix
        text = textwrap.shorten(fix.yaml, 600, placeholder=" ... (the report has all of it)")
        return f"{self.source}: {self.finding.message}\n  {self.finding.advice}\n  {fix.where}:  {text}"


def some(numbers: Sequence[int], noun: str) -> str:
    """Lists up to eight numbers after a noun, as in "values 1, 4"."""
    listed = ", ".join(map(str, numbers[:8])) + f" and {len(numbers) - 8:,} more" * (len(numbers) > 8)
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}"


def set_key(source: Source, key: str, value: Any) -> Fix:
    """Returns the fix that sets a top-level key of the source's file."""
    return _fix(source.path, [key], f"{key}: {on_one_line(value)}")


def name_episodes(source: Source, numbers: Sequence[int]) -> str:
    """Names episodes for a message, or the held-out split if `numbers` is empty."""
    return source.name_episodes(numbers) if numbers else f"the split '{source.spec.held_out_split}'"


def exclude(source: Source, numbers: Sequence[int]) -> Fix:
    """Returns the fix that excludes these episodes.

    Without numbers, the episodes are in the held-out split, which can only be removed as a whole.
    """
    if not numbers:
        return set_key(source, "held_out_split", None)
    if isinstance(source.spec.exclude, str):
        return Fix(str(source.path.parent / source.spec.exclude), None, "\n".join(map(str, numbers)))
    return set_key(source, "exclude", sorted({*source.spec.exclude, *numbers}))


def change_mapping(source: Source, part: Part, name: str, **changes: Any) -> Fix:
    """Returns the fix that changes one field's mapping.

    A source that maps one whole vector has to spell out all its fields.
    """
    mappings = {field.name: _plain(mapping) for field, mapping in declared(source, part)}
    mappings[name] |= changes
    if isinstance(getattr(source.spec, part), str):
        return set_key(source, part, mappings)
    return _fix(source.path, [part, name], f"{name}: {on_one_line(mappings[name])}")


def merge_fixes(source: Source, found: Sequence[Finding]) -> list[Finding]:
    """Gives the fixes that replace the same entry all of its changes, so that one does not undo another."""
    merged: dict[tuple[str | None, int | None, str], Any] = {}
    places: list[Any] = []
    entries = _field_entries(source) if found else {}
    for finding in found:
        fix = finding.fix
        key = finding.fix.yaml.partition(":")[0]
        written = entries.get((fix.file, fix.line, key))
        is_shared = written is not None or key in ("state", "action", "exclude")
        places.append(place := (fix.file, fix.line, key) if is_shared else None)
        if not place:
            continue
        value, _ = yaml_text.parse(fix.yaml.partition(":")[2].encode(), fix.file)
        if written is not None:
            changes = {name: each for name, each in value.items() if written.get(name) != each}
            merged[place] = merged.get(place, written) | changes
        elif key == "exclude":
            merged[place] = sorted({*merged.get(place, ()), *value})
        elif isinstance(getattr(source.spec, key), str):
            whole = merged.setdefault(place, value)
            for name, mapping in value.items():  # A whole vector has only keys and slices, which changes add to.
                whole[name] |= mapping
    return [
        dataclasses.replace(each, fix=dataclasses.replace(each.fix, yaml=f"{place[2]}: {on_one_line(merged[place])}"))
        if place in merged
        else each
        for each, place in zip(found, places, strict=True)
    ]


def change_action_field(source: Source, field: Field, **changes: Any) -> Fix:
    """Returns the fix that changes an action field in the embodiment's file. A change to None removes the key."""
    values = field.model_dump(exclude={"size"} if field.rotation else None) | changes
    entry = "- " + on_one_line({key: value for key, value in values.items() if value is not None})
    if not source.path.is_file():
        return Fix(None, None, entry)
    if isinstance(named := source.spec.embodiment, str):
        return _fix(builtin.find("embodiment", named, named_in=source.path), ["action", field.name], entry)
    return _fix(source.path, ["embodiment", "action", field.name], entry)


def declared(source: Source, part: Part) -> tuple[tuple[Field, FieldMapping], ...]:
    """Returns each field with its mapping, as the file has it."""
    pairs = getattr(source, part).fields
    written = getattr(source.spec, part)
    return tuple((field, each if isinstance(written, str) else written[field.name]) for field, each in pairs)


def _field_entries(source: Source) -> dict[tuple[str | None, int | None, str], dict[str, Any]]:
    """Returns the mapping of each field that has its own entry, by its file, line and name."""
    parts: tuple[Part, ...] = ("state", "action") if source.path.is_file() else ()
    return {
        (str(source.path), line_of(source.path, [part, field.name]), field.name): _plain(mapping)
        for part in parts
        if not isinstance(getattr(source.spec, part), str)
        for field, mapping in declared(source, part)
    }


def _plain(mapping: FieldMapping) -> dict[str, Any]:
    values = mapping.model_dump(exclude_defaults=True)
    return values | {"key": mapping.key if mapping.key[1:] else mapping.key[0]}


def _fix(path: Path, keys: Sequence[str | int], text: str) -> Fix:
    return Fix(str(path), line_of(path, keys), text) if path.is_file() else Fix(None, None, text)
