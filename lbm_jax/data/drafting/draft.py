"""Writes a robot file: an embodiment and its source, with a comment on every guess."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lbm_jax.data.drafting.guesses import FieldGuess, Guesses, plain_name
from lbm_jax.data.index import Index
from lbm_jax.data.metadata import read_dataset
from lbm_jax.data.provenance import is_teleoperated, read_import_note, stand_in_source
from lbm_jax.data.source import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.files import atomic, builtin, storage
from lbm_jax.files.documents import load_yaml, on_one_line
from lbm_jax.files.paths import Location

_MARK = "  # GUESS: "
_HEAD = """\
# A robot and its demonstrations, for `lbm finetune`. docs/data.md explains every key.
format_version: 1

embodiment:  # What the policy takes and gives.
  # A field with the name, kind and conventions of one that the policy knows starts with that one's weights, and so does
  # a camera of the same name. `lbm finetune --dry-run` shows which do."""
_TAIL = """
finetune:
  mode: full  # Or head, or lora.
  # freeze: [words]  # Patterns of weights that stay as they are. --dry-run lists the weights.
  # co_train: 0.25  # This share of the samples comes from the pretraining mixture.
  # config: {steps: 5000, optimizer: {learning_rate: 1e-4}}"""


def write_draft(place: Location, out: Path, *, partial: bool = False) -> int:
    """Returns the number of guesses."""
    if out.exists():
        raise LbmError(f"--out: {out} exists, and may hold your edits. Remove it, or name a new file.")
    dataset = read_dataset(place)
    split = dataset.split(name := dataset.main_split, partial=partial)
    data = [f"dataset: {on_one_line(_from_file(place, out))}", f"split: {on_one_line(name)}"]
    data.append("held_out: 0.05  # The share of the episodes that is kept for evaluation: at least one of two or more.")
    for other in (each for each in dataset.splits if each != name):
        data.append(f"# held_out_split: {on_one_line(other)}  # In place of that share.")
    if known := stand_in_source(dataset.folder):
        body = list(_known(known, data, is_teleoperated(dataset.folder)))
    elif split.shards and (index := Index(split)).episode_starts[-1]:
        label = plain_name(_dataset_name(place))
        body = list(_guessed(Guesses(index, read_import_note(dataset.folder)), label, data, dataset.folder))
    else:
        raise LbmError(f"The split '{name}' of {dataset.folder} has no frames here. Name a dataset that has some.")
    lines = [f"# yaml-language-server: $schema={builtin.ROBOT_SCHEMA.as_uri()}", _HEAD, *body, _TAIL, ""]
    atomic.write_bytes(out, "\n".join(lines).encode())
    return sum(_MARK in line for line in body)


def _dataset_name(folder: Location) -> str:
    """A version folder is named by the one above it."""
    *_, above, last = f"/{storage.absolute(folder)}".rstrip("/").split("/")
    return above if re.fullmatch(r"\d+\.\d+\.\d+", last) else last


def _from_file(place: Location, out: Path) -> str:
    """A dataset near the file is named from there, so that the two can move together."""
    if not isinstance(place, Path):
        return str(place)
    relative = Path(os.path.relpath(place.resolve(), out.parent.resolve()))
    if relative.parts.count("..") > 2:
        return str(place.resolve())
    return relative.as_posix() if ".." in relative.parts else f"./{relative.as_posix()}"


def _known(path: Path, data: list[str], by_operator: bool) -> Iterator[str]:
    """Of a stand-in, which needs no guess. An operator's corrections are not in an episode's early frames."""
    spec = load_yaml(path, SourceSpec)
    robot = spec.load_embodiment(path)
    yield from (f"  name: {robot.name}", f"  rate_hz: {robot.rate_hz:g}")
    yield f"  cameras: {on_one_line(list(spec.cameras))}"
    for part in ("state", "action"):
        yield f"  {part}:"
        yield from (f"    - {on_one_line(field.model_dump(exclude_none=True))}" for field in getattr(robot, part))
    yield from ("", *data, f"cameras: {on_one_line({name: each.key for name, each in spec.cameras.items()})}")
    keys = {"state", "action", "language"} | (set() if by_operator else {"early_frames"})
    for key, value in spec.model_dump(include=keys).items():
        yield f"{key}: {on_one_line(value)}"


def _guessed(guesses: Guesses, name: str, data: list[str], folder: Location) -> Iterator[str]:
    (rate, why), cameras, language, state = guesses.rate(), guesses.cameras(), guesses.language(), guesses.state()
    parts = {"state": state, "action": guesses.action(state)}
    if not parts["action"]:
        reasons = "".join(f" '{key}' was left out: {why}." for key, why in guesses.left_out.items() if "action" in key)
        raise LbmError(f"{folder} has no usable feature named 'action'.{reasons} Write the file as docs/data.md shows.")
    taken = name in builtin.names("embodiment")  # A policy may know that one with other fields.
    yield f"  name: {on_one_line(f'my_{name}' if taken else name)}"
    yield _marked(f"  rate_hz: {rate:g}", why)
    yield f"  cameras: {on_one_line(list(cameras))}"
    for part, fields in parts.items():
        yield f"  {part}:"
        yield from (_marked(f"    - {on_one_line(each.field)}", each.why) for each in fields)

    yield from ("", *data, "cameras:")
    for camera, key in cameras.items():
        yield _marked(f"  {on_one_line(camera)}: {on_one_line(key)}", "in RGB order, and still there at run time")
    for part, fields in parts.items():
        yield f"{part}:"
        yield from (_marked(f"  {on_one_line(each.field['name'])}: {_mapping(each)}", "by its key") for each in fields)
    if language:
        yield _marked(f"language: {on_one_line(language)}", "by the key")
    else:
        yield _marked("instructions: []", "no instruction was found. Say what the robot does, such as [fold the towel]")
    yield "# early_frames: {count: 6, share: 0.4}  # Helps a policy that starts off without looking."
    used = [*cameras.values(), *language, *(each.key for fields in parts.values() for each in fields)]
    yield from _left_out(guesses.unused(used))


def _mapping(guess: FieldGuess) -> str:
    columns = guess.columns
    value: Any = {"key": guess.key, "slice": [columns.start, columns.stop]} if columns else guess.key
    return on_one_line(value)


def _left_out(reasons: Mapping[str, str]) -> Iterator[str]:
    return (f"# Left out {_as_comment(key)}: {_as_comment(why)}." for key, why in reasons.items())


def _marked(line: str, why: str) -> str:
    return f"{line}{_MARK}{_as_comment(why)}{'' if why.endswith('?') else '.'}"


def _as_comment(text: str) -> str:
    """A dataset's own text must not start a line of YAML."""
    return "".join(each if each.isprintable() else " " for each in text)
