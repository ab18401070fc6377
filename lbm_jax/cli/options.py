"""Options that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lbm_jax.errors import LbmError
from lbm_jax.files.paths import local_path

_PREFIX = "--config."


def path(text: str) -> Path:
    try:
        return local_path(text)
    except LbmError as error:
        raise argparse.ArgumentTypeError(error) from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of at least 1, not '{text}'")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number of at least 0, not '{text}'")
    return int(text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else on standard output")


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any --config.KEY=VALUE overrides the config, such as --config.optimizer.learning_rate=1e-4."
    parser.set_defaults(overrides={})


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`, whose keys argparse cannot know."""
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        if not word.startswith(_PREFIX):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(_PREFIX).partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise LbmError(f"{word} has no value. Write {word}=VALUE.")
        overrides[key] = value
    return rest, overrides
