"""Reads YAML and JSON files into checked schemas, with errors that point at the place."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pydantic
from pydantic_core import PydanticCustomError

from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import storage, yaml_text
from lbm_jax.io.storage import Location

MAX_YAML_BYTES = 256 * 1024
MAX_JSON_BYTES = 64 * 1024 * 1024

# Annotates a key that may hold a boolean or text. One that holds only a boolean takes `yes` and `no` anyway.
YES_OR_NO = pydantic.BeforeValidator(yaml_text.with_booleans)


class Schema(pydantic.BaseModel):
    """Validates an immutable part of a file. Unknown keys are errors, and a key left empty takes its default."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    misplaced: ClassVar[dict[str, str]] = {}  # The remedy for each key that belongs elsewhere.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                context = {"key": key, "remedy": cls.misplaced.get(key) or suggest(str(key), cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown key. {remedy}", context)
        return {key: value for key, value in data.items() if value is not None or cls.model_fields[key].is_required()}


class Document(Schema):
    """Validates a whole file in one of this project's formats, and refuses a newer `format_version`."""

    format_version: int = 1

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_newer_versions(cls, data: Any) -> Any:
        newest = cls.model_fields["format_version"].default
        version = data.get("format_version") if isinstance(data, dict) else None
        if version is not None and str(version) not in map(str, range(1, newest + 1)):
            remedy = "Upgrade lbm-jax" if re.fullmatch(r"[1-9]\d*", str(version)) else f"Write {newest}"
            raise ValueError(f"format_version is {version}, and this release reads up to {newest}. {remedy}")
        return data


class KeyProblem(ValueError):
    """Names the key at fault in a check across several keys. An item of a list is named by its `name`."""

    def __init__(self, *keys: str, problem: str) -> None:
        super().__init__(problem)
        self.keys = keys


@dataclasses.dataclass(frozen=True)
class Key:
    """Names a place in a YAML file. It prints as the start of a message, and only then looks for its line."""

    path: Path
    keys: tuple[str | int, ...] = ()

    def __truediv__(self, key: str | int) -> "Key":
        return Key(self.path, (*self.keys, key))

    def __str__(self) -> str:
        line = line_of(self.path, self.keys) if self.path.is_file() else None
        return f"{self.path}{f', line {line}' if line else ''}: {'.'.join(map(str, self.keys))}"


S = TypeVar("S", bound=Schema)


def load_yaml(path: Path, schema: type[S]) -> S:
    """Reads a YAML file into `schema`. An error names the line and the key."""
    data, tree = _parse_yaml(path)
    if tree is None:
        raise LbmError(f"{path} is empty. It needs the keys: {', '.join(_required(schema))}.")
    return validate(path, schema, data, tree)


def has_key(path: Path, key: str) -> bool:
    """Returns whether a YAML file has this top-level key."""
    data, _ = _parse_yaml(path)
    return isinstance(data, dict) and key in data


def _parse_yaml(path: Path) -> tuple[Any, yaml_text.Node | None]:
    return yaml_text.parse(_read(path, MAX_YAML_BYTES), path)


def read_json(path: Location) -> Any:
    """Returns a JSON file's values, without a schema."""
    content = _read(path, MAX_JSON_BYTES)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise LbmError(f"{path} is not valid JSON: {error}. Restore the file from its origin.") from None


def load_json(path: Location, schema: type[S]) -> S:
    """Reads a JSON file into `schema`."""
    return validate(path, schema, read_json(path))


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a UTF-8 or UTF-16 text file."""
    content = _read(path, MAX_JSON_BYTES)
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").splitlines()
    except UnicodeError:
        raise LbmError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def line_of(path: Path, keys: Sequence[str | int]) -> int | None:
    """Returns the line of a nested key in a YAML file, or of its nearest parent, or None if it has not even that."""
    data, tree = _parse_yaml(path)
    return yaml_text.line_in(tree, keys) if tree and keys[0] in data else None


def on_one_line(value: Any) -> str:
    """Returns a value as one line of YAML that reads back the same."""
    return yaml_text.dump_line(value)


def _read(path: Location, limit: int) -> bytes:
    try:
        with storage.open_stream(path) as file:
            content = bytearray()
            while len(content) <= limit and (piece := file.read(2**16)):  # One read would allocate the whole limit.
                content += piece
    except OSError as error:
        raise LbmError(f"Cannot read {path}: {error.strerror}. Check the path, or restore the file.") from None
    if len(content) > limit:
        raise LbmError(f"{path} is larger than the limit of {limit // 1024} KiB. Check that it is the file you meant.")
    return bytes(content)


def _required(schema: type[Schema]) -> list[str]:
    return [name for name, field in schema.model_fields.items() if field.is_required()]


def validate(path: Location | str, schema: type[S], data: Any, tree: yaml_text.Node | None = None) -> S:
    """Returns `data` as a checked `schema`. `path` is what an error calls the data, and `tree` gives it a line."""
    if not isinstance(data, dict):
        raise LbmError(f"{path} must be a mapping with the keys: {', '.join(_required(schema))}.")
    try:
        return schema.model_validate(data)
    except pydantic.ValidationError as error:
        # A union reports once for each alternative; the deepest report is about the one that the user meant.
        errors = error.errors()
        problem = max((e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"]))
    # Labels such as `dict[str,...]` name a union's alternative, not a key.
    keys = [key for key in problem["loc"] if "[" not in str(key) and key not in ("str", "float")]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "unknown_key":
        keys.append(problem["ctx"]["key"])
    elif isinstance(cause := problem.get("ctx", {}).get("error"), KeyProblem):
        keys += cause.keys
    elif problem["type"] == "missing":
        message = "this key is required. Add it"
    elif problem["type"] != "value_error" and isinstance(problem["input"], str | int | float | None):
        message += f", not {problem['input']!r:.60}"
        choices = re.findall(r"'(\w+)'", problem["ctx"]["expected"]) if problem["type"] == "literal_error" else []
        if (remedy := suggest(str(problem["input"])[:60].lower(), choices)).endswith("?"):
            message += f". {remedy}"
    line = f", line {yaml_text.line_in(tree, keys)}" if tree and keys else ""
    key = f"{'.'.join(map(str, keys))}: " if keys else ""
    raise LbmError(f"{path}{line}: {key}{message}{'' if message[-1] in '.?' else '.'}")
