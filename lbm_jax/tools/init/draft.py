"""Writes a robot file: an embodiment and its source, with a comment on every guess."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lbm_jax.data.datasets.base import Split
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.index import Index
from lbm_jax.data.datasets.provenance import read_teleop_note, stand_in_source
from lbm_jax.data.sources import mapping
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic, builtin, huggingface, storage
from lbm_jax.io.schema import Key, load_yaml, on_one_line
from lbm_jax.io.storage import Location
from lbm_jax.robot.embodiment import MAX_RATE_HZ, plain_name
from lbm_jax.tools.init.fields import FieldGuess
from lbm_jax.tools.init.guesses import NO_TEXT, Guesses

_MARK = "  # GUESS: "
_LISTED = 20
_WORTH_TELLING = re.compile(r"# Left out (action|\S*(instruction|language|prompt))")
_NO_RATE = "  rate_hz:  # REQUIRED: "
# The keys of a built-in source that a draft writes for itself, or that may not hold for the user's copy.
_OF_ONE_COPY = {"description", "checked", "embodiment", "dataset", "expect", "split", "held_out", "held_out_split"}
_HEAD = """\
# A robot and its demonstrations, for `lbm train` and `lbm finetune`. docs/data.md explains every key.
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


@dataclasses.dataclass(frozen=True)
class Draft:
    """Summarises what a written file leaves to its user."""

    guesses: int
    lacks_rate: bool
    omissions: list[str]  # The episodes, actions and instructions that it leaves out.


def write_draft(place: Location, out: Path, *, rate_hz: float | None = None, partial: bool = False) -> Draft:
    """Writes a new robot file. `rate_hz` is for data that does not give its own."""
    if out.exists():
        raise LbmError(f"--out: {out} exists, and may hold your edits. Remove it, or name a new file.")
    if rate_hz is not None and not 0 < rate_hz <= MAX_RATE_HZ:
        raise LbmError(f"--rate is {rate_hz:g}. Give the steps a second, above 0 and up to {MAX_RATE_HZ}.")
    dataset = read_dataset(place)
    split = dataset.split(name := dataset.main_split, partial=partial)
    recorded = split.rate_hz
    if rate_hz and recorded and not _is_same_rate(rate_hz, recorded):
        raise LbmError(f"--rate: {dataset.folder} was recorded at {recorded:g} Hz, not {rate_hz:g}. Remove the flag.")
    data = [f"dataset: {on_one_line(_from_file(place, out))}", f"split: {on_one_line(name)}"]
    data.append(
        "# held_out: 0.2  # The share kept for evaluation. By default a fifth of up to 90 episodes, less of more."
    )
    for other in (each for each in dataset.splits if each != name):
        data.append(f"# held_out_split: {on_one_line(other)}  # In place of that share.")
    omissions = []
    if known := stand_in_source(dataset.folder) or _built_in_source(place, split, rate_hz or recorded):
        body = list(_known(known, data, bool(read_teleop_note(dataset.folder))))
    elif split.shards and (index := Index(split)).episode_starts[-1]:
        guesses = Guesses(index)
        numbers = index.episode_numbers(np.array(list(index.problems), int)).tolist()
        omissions = [
            f"Episode {n} is excluded: {why}." for n, why in zip(numbers, index.problems.values(), strict=True)
        ]
        if numbers:
            data += [*(f"# {_as_comment(each)}" for each in omissions[:_LISTED]), f"exclude: {numbers}"]
        body = list(_guessed(guesses, plain_name(_dataset_name(place)), rate_hz, data, dataset.folder))
        omissions += [line[2:] for line in body if _WORTH_TELLING.match(line) and NO_TEXT not in line]
    else:
        for why in list(Index(split).problems.values())[:1] if split.shards else ():
            raise LbmError(f"No episode of {dataset.folder} can be used. In the first, {why}. Download it again.")
        raise LbmError(f"The split '{name}' of {dataset.folder} has no frames here. Name a dataset that has some.")
    lines = [f"# yaml-language-server: $schema={builtin.ROBOT_SCHEMA.as_uri()}", _HEAD, *body, _TAIL, ""]
    atomic.write_bytes(out, "\n".join(lines).encode())
    return Draft(
        sum(_MARK in line for line in body), any(line.startswith(_NO_RATE) for line in body), omissions[:_LISTED]
    )


def _is_same_rate(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=0.02)


def _built_in_source(place: Location, split: Split, rate_hz: float | None) -> Path | None:
    """Finds the built-in source for a dataset of this name, if it fits the features and any rate that is known."""
    # The shards keep the dataset's name when its folder is renamed.
    names = {_dataset_name(place), *(shard.path.name.rpartition(f"-{shard.split}.")[0] for shard in split.shards[:1])}
    for path in (builtin.find("source", name) for name in builtin.names("source")):
        spec = load_yaml(path, SourceSpec)
        if spec.dataset not in names:
            continue
        robot = spec.load_embodiment(path)
        with contextlib.suppress(LbmError):
            mapping.resolve(Key(path) / "state", spec.state, robot.state, split.step_features)
            mapping.resolve(Key(path) / "action", spec.action, robot.action, split.step_features)
            has_cameras = all(each.key in split.step_features for each in spec.cameras.values())
            if has_cameras and (not rate_hz or _is_same_rate(rate_hz, spec.rate_hz or robot.rate_hz)):
                return path
    return None


def _dataset_name(folder: Location) -> str:
    """Returns a dataset's name. A version folder takes the name of its parent."""
    if address := huggingface.address_of(folder):
        return address.partition("@")[0].rpartition("/")[2]
    *_, above, last = f"/{storage.absolute(folder)}".rstrip("/").split("/")
    return above if re.fullmatch(r"\d+\.\d+\.\d+", last) else last


def _from_file(place: Location, out: Path) -> str:
    """Returns the dataset's location as the file `out` gives it: relative if near, so the two can move together."""
    if not isinstance(place, Path) or huggingface.address_of(place):
        return huggingface.address_of(place) or str(place)
    relative = Path(os.path.relpath(place.resolve(), out.parent.resolve()))
    if relative.parts.count("..") > 2:
        return str(place.resolve())
    return relative.as_posix() if ".." in relative.parts else f"./{relative.as_posix()}"


def _known(path: Path, data: list[str], by_operator: bool) -> Iterator[str]:
    """Yields the lines of a built-in source, with no guesses.

    Teleoperated data omits `early_frames`, since an operator's corrections are not in an episode's early frames.
    """
    spec = load_yaml(path, SourceSpec)
    robot = spec.load_embodiment(path)
    yield f"  name: {robot.name}  # All of it is as in the built-in source '{path.stem}', which fits this dataset."
    yield f"  rate_hz: {robot.rate_hz:g}"
    yield f"  cameras: {on_one_line(list(spec.cameras))}"
    for part in ("state", "action"):
        yield f"  {part}:"
        yield from (f"    - {on_one_line(field.model_dump(exclude_none=True))}" for field in getattr(robot, part))
    yield from ("", *data)
    skipped = _OF_ONE_COPY | ({"early_frames"} if by_operator else set())
    for key, value in spec.model_dump(exclude=skipped, exclude_defaults=True).items():
        if isinstance(value, dict) and key in ("cameras", "state", "action"):
            yield f"{key}:"
            yield from (f"  {on_one_line(name)}: {on_one_line(each)}" for name, each in value.items())
        else:
            yield f"{key}: {on_one_line(value)}"


def _guessed(guesses: Guesses, name: str, given_hz: float | None, data: list[str], folder: Location) -> Iterator[str]:
    rate, why = (given_hz, "") if given_hz else guesses.rate()
    cameras = guesses.cameras()
    language = guesses.language()
    parts = dict(zip(("state", "action"), guesses.fields(rate), strict=True))
    if not parts["action"]:
        reasons = "".join(f" '{key}' was left out: {why}." for key, why in guesses.left_out.items() if "action" in key)
        raise LbmError(f"{folder} has no usable feature named 'action'.{reasons} Write the file as docs/data.md shows.")
    taken = name in builtin.names("embodiment")  # A policy may know that one with other fields.
    yield f"  name: {on_one_line(f'my_{name}' if taken else name)}"
    if rate is None:
        yield f"{_NO_RATE}{_as_comment(why)}. Put in the steps a second at which the robot was recorded."
    else:
        yield _marked(f"  rate_hz: {rate:g}", why) if why else f"  rate_hz: {rate:g}"
    yield f"  cameras: {on_one_line(list(cameras))}"
    if curves := {camera: curve for camera, key in cameras.items() if (curve := guesses.tone_curve(key))}:
        yield _marked(f"  tone_curves: {on_one_line(curves)}", "the value that is white, of 16 bits")
    shifts = {"state": 0, "action": guesses.split.action_shift}
    for part, fields in parts.items():
        yield f"  {part}:"
        yield from (_marked(f"    - {on_one_line(each.field)}", each.why) for each in fields)

    yield from ("", *data, "cameras:")
    for camera, key in cameras.items():
        yield _marked(f"  {on_one_line(camera)}: {on_one_line(key)}", "in RGB order, and still there at run time")
    for part, fields in parts.items():
        yield f"{part}:"
        yield from (
            _marked(f"  {on_one_line(each.field['name'])}: {_mapping(each, shifts[part])}", "by its key")
            for each in fields
        )
    if language:
        yield _marked(f"language: {on_one_line(language)}", "by the key")
    else:
        yield _marked("instructions: []", "no instruction was found. Say what the robot does, such as [fold the towel]")
    yield "# early_frames: {count: 6, share: 0.4}  # Helps a policy that starts off without looking."
    used = [*cameras.values(), *language, *(each.key for fields in parts.values() for each in fields)]
    yield from _left_out(guesses.unused(used))


def _mapping(guess: FieldGuess, shift: int) -> str:
    columns = guess.columns
    more: dict[str, Any] = ({"shift": shift} if shift else {}) | (
        {"slice": [columns.start, columns.stop]} if columns else {}
    )
    return on_one_line({"key": guess.key} | more if more else guess.key)


def _left_out(reasons: Mapping[str, str]) -> Iterator[str]:
    return (f"# Left out {_as_comment(key)}: {_as_comment(why)}." for key, why in reasons.items())


def _marked(line: str, why: str) -> str:
    return f"{line}{_MARK}{_as_comment(why)}{'' if why.endswith('?') else '.'}"


def _as_comment(text: str) -> str:
    """Blanks out unprintable characters, so that a dataset's own text cannot start a line of YAML."""
    return "".join(each if each.isprintable() else " " for each in text)
