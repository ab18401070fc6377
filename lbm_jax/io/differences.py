"""Lists how two versions of a stored record differ, for a message that begins "it began with"."""

from collections.abc import Iterator
from typing import Any

_SHOWN = 12


def compare(old: Any, new: Any, key: str = "", where: str = "now") -> Iterator[str]:
    """Yields a phrase for each difference between two JSON values. `key` is their path, and `where` labels `new`."""
    if _are_named(old) and _are_named(new):
        old, new = ({each["name"]: each for each in items} for items in (old, new))
        if (order := [name for name in old if name in new]) != (other := [name for name in new if name in old]):
            yield f"{key} in the order {', '.join(order)} ({where} {', '.join(other)})"
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield f"{key}={_short(old)} ({where} {_short(new)})"
        return
    for name in {**old, **new}:
        inner = f"{key}.{name}" if key else name
        if name not in old or name not in new:
            yield f"{inner} ({where} absent)" if name in old else f"no {inner} ({where} present)"
        elif name != "description":
            yield from compare(old[name], new[name], inner, where)


def _are_named(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(each, dict) and "name" in each for each in items)


def _short(value: Any) -> str:
    text = f"{value:.10g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def listed(differences: tuple[str, ...]) -> str:
    """Joins the first few differences for a message, one on each line, and counts the rest."""
    more = [f"and {len(differences) - _SHOWN} more"] * (len(differences) > _SHOWN)
    return ",\n  ".join([*differences[:_SHOWN], *more]) + "."
