"""A short name for each policy, which tells it from the others."""

from collections.abc import Callable, Sequence

from lbm_jax.evaluation.compare.trials import Entry, printable
from lbm_jax.evaluation.log import Protocol


def distinct_names(entries: Sequence[Entry]) -> list[str]:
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
    """The keys in which their protocols differ."""
    protocols = [each.log.protocol for each in entries if each.log]
    return [key for key in Protocol.model_fields if len({getattr(each, key) for each in protocols}) > 1]


def settings(entry: Entry, keys: Sequence[str]) -> list[str]:
    """In words, those of the keys that are not at their defaults."""
    values = entry.log.protocol.model_dump(include=set(keys), exclude_defaults=True) if entry.log else {}
    return [
        key if value is True else f"{key} {'+'.join(value) if isinstance(value, tuple) else value}"
        for key, value in values.items()
    ]


def _tail(path: str, paths: Sequence[str]) -> str:
    """The fewest last parts of a path that no other ends in."""
    own, others = _parts(path), [_parts(each) for each in paths]
    for count in range(1, len(own) + 1):
        if all(each == own or each[-count:] != own[-count:] for each in others):
            return "/".join(own[-count:])
    return "/".join(own) or path or "policy"


def _parts(path: str) -> list[str]:
    return [part for part in path.rstrip("/").removesuffix("/policy").split("/") if part not in ("", ".")]
