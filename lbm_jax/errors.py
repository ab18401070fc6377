"""The one exception for mistakes that a user can correct."""

import difflib
from collections.abc import Iterable


class LbmError(ValueError):
    """Bad input. The message names the file, the key and the remedy; `lbm` prints it and exits with status 2."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """The remedy for a name that is not among `choices`: the nearest one, or else the list."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not known:
        return "There are none to choose from."
    return f"Choose from: {', '.join(known[:24])}{', ...' if len(known) > 24 else ''}."
