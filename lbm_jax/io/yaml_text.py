"""YAML 1.2, to and from text, with limits on nesting and aliases.

The library is imported on first use, since the model's modules import the schemas and must work without it.
"""

import functools
import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

from lbm_jax.errors import LbmError

MAX_DEPTH = 20
MAX_VALUES = 50_000  # Counted with aliases expanded.

Node = Any  # A node of ruamel.yaml. Its `id` is "scalar", "sequence" or "mapping".

_TAG = "tag:yaml.org,2002:"
_ANSWERS = {
    spelling: word in ("yes", "on")
    for word in ("yes", "no", "on", "off")
    for spelling in (word, word.title(), word.upper())
}
_NEEDS_NO_QUOTES = re.compile(r"[\w./][\w./ ()-]*")


class _Spelled:
    """Makes a number print as it was typed, so that a key for text gets `007` or `1.10` whole."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _Int(_Spelled, int):
    pass


class _Float(_Spelled, float):
    pass


class _Answer(str):
    """Marks `yes`, `no`, `on` or `off` without quotes. It stays text, except in `with_booleans`."""


def parse(content: bytes, where: object) -> tuple[Any, Node | None]:
    """Returns the values, and the tree that has their lines. `where` starts an error's message."""
    from ruamel.yaml import YAML, composer, error, reader

    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _constructor()
    yaml.max_depth = MAX_DEPTH
    try:
        with warnings.catch_warnings(action="ignore", category=error.YAMLWarning):
            tree = yaml.compose(content)  # Given bytes, it detects UTF-8 and UTF-16 and drops a BOM.
        if tree is None:
            return None, None
        _check_tree(where, tree)
        return yaml.constructor.construct_document(tree), tree
    except composer.MaxDepthExceededError:
        raise _too_deep(where) from None
    except error.MarkedYAMLError as problem:
        line = f", line {problem.problem_mark.line + 1}" if problem.problem_mark else ""
        raise LbmError(
            f"{where}{line}: not valid YAML: {problem.problem!s:.120}. Check the indentation, brackets and quotes up "
            "to there."
        ) from None
    except reader.ReaderError:
        raise LbmError(f"{where} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except LbmError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError) as problem:  # As from `!!int x`.
        raise LbmError(f"{where}: not valid YAML: {problem!s:.120}. Put the value in quotes if it is text.") from None


def number_or_text(text: str) -> int | float | str:
    """Reads a value of the command line: a number if a file would have one there, and otherwise the text as it is."""
    value = parse(text.encode(), text)[0] if re.fullmatch(r"[-+]?\.?\d[\w.+-]*", text, re.ASCII) else text
    return value if isinstance(value, int | float) else text


def with_booleans(value: Any) -> Any:
    """Reads `yes`, `no`, `on` and `off` without quotes as booleans, for a key that may hold either those or text."""
    if isinstance(value, dict):
        return {key: with_booleans(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_booleans, value))
    return _ANSWERS[value] if isinstance(value, _Answer) else value


def dump_line(value: Any) -> str:
    """Returns a value as one line of YAML. It is dumped as a list item, so that a scalar gets no document marker."""
    from ruamel.yaml import YAML

    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _representer()
    yaml.default_flow_style = True
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 2**30
    yaml.brace_single_entry_mapping_in_flow_sequence = True
    text = io.StringIO()
    yaml.dump([value], text)
    return text.getvalue().strip()[1:-1]


def line_in(node: Node, keys: Sequence[str | int]) -> int:
    """Finds the line of a key, or of the nearest one above it. An item of a list may go by its `name`."""
    mark = node.start_mark
    for key in keys:
        if node.id == "sequence" and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            mark = node.start_mark
        elif node.id == "sequence":
            for item in node.value:
                if _name_of(item) == key:
                    node = item
                    mark = item.start_mark
        elif node.id == "mapping":
            for name, value in node.value:
                if name.value == str(key):
                    node = value
                    mark = name.start_mark
    return int(mark.line) + 1


def _name_of(item: Node) -> Any:
    if item.id == "mapping":
        return next((value.value for key, value in item.value if key.value == "name"), None)
    return item.value


@functools.cache
def _constructor() -> type:
    from ruamel.yaml.constructor import SafeConstructor

    def number(constructor: Any, node: Node) -> Any:
        value = SafeConstructor.yaml_constructors[node.tag](constructor, node)
        if str(value) == node.value:
            return value
        spelled = _Int(value) if isinstance(value, int) else _Float(value)
        spelled.spelling = node.value
        return spelled

    def text(constructor: Any, node: Node) -> str:
        value = constructor.construct_scalar(node)
        return _Answer(value) if value in _ANSWERS and not node.style else value

    class Constructor(SafeConstructor):
        pass

    # The library still knows dates and `=`, which are text in YAML 1.2.
    for name, construct in {"int": number, "float": number, "str": text, "timestamp": text, "value": text}.items():
        Constructor.add_constructor(_TAG + name, construct)
    return Constructor


@functools.cache
def _representer() -> type:
    from ruamel.yaml.representer import SafeRepresenter

    def text(representer: Any, value: str) -> Node:
        """Quotes more than it must, so that a reader of YAML 1.1 also takes `no` and `1:30` for text."""
        is_plain = isinstance(value, _Answer) or (_NEEDS_NO_QUOTES.fullmatch(value) and value not in _ANSWERS)
        quote = "'" if value.isprintable() else '"'
        return representer.represent_scalar(_TAG + "str", str(value), None if is_plain else quote)

    def spelled(representer: Any, value: _Spelled) -> Node:
        return representer.represent_scalar(_TAG + ("int" if isinstance(value, int) else "float"), value.spelling)

    class Representer(SafeRepresenter):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    for kind, represent in {str: text, _Answer: text, _Int: spelled, _Float: spelled}.items():
        Representer.add_representer(kind, represent)
    return Representer


def _too_deep(where: object) -> LbmError:
    return LbmError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _check_tree(where: object, tree: Node) -> None:
    """Checks what the library does not: the size with aliases expanded, and repeated keys beside a `<<`."""
    pending = [(tree, 1)]
    values = 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(where)
        children = node.value if node.id == "sequence" else []
        if node.id == "mapping":
            children = [child for pair in node.value for child in pair]
            seen = set()
            for key in (key for key, _ in node.value if key.id == "scalar"):
                if key.value in seen:
                    raise LbmError(f"{where}, line {key.start_mark.line + 1}: '{key.value}' appears twice. Remove one.")
                seen.add(key.value)
        values += len(children)
        if values > MAX_VALUES:
            raise LbmError(f"{where} expands to more than {MAX_VALUES} values. Use fewer aliases.")
        pending += [(child, depth + 1) for child in children]
