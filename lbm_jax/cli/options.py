"""Options that several commands share."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lbm_jax.errors import LbmError
from lbm_jax.io.storage import Location, local_path, location
from lbm_jax.io.yaml_text import number_or_text

if TYPE_CHECKING:
    from lbm_jax.data.sources.access import Access

RUN_HELP = "a run or a policy: a folder, gs://..., s3://... or hf://OWNER/NAME"
DATASET_HELP = "an RLDS or LeRobot dataset: a folder, gs://..., s3://... or hf://datasets/OWNER/NAME"

_PREFIX = "--config."


def path(text: str) -> Path:
    """Parses an argument as a local path."""
    try:
        return local_path(text)
    except LbmError as error:
        raise argparse.ArgumentTypeError(error) from None


def place(text: str) -> Location:
    """Parses an argument as a local path or a bucket's address."""
    try:
        return location(text)
    except LbmError as error:
        raise argparse.ArgumentTypeError(error) from None


def dataset(text: str) -> Location:
    """Parses an argument as a dataset's location, and downloads it if it is on the Hugging Face hub."""
    from lbm_jax.data.datasets.formats import dataset_location

    try:
        return dataset_location(text)
    except LbmError as error:
        raise argparse.ArgumentTypeError(error) from None


def count(text: str) -> int:
    """Parses an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of at least 1, not '{text}'")
    return int(text)


def whole_number(text: str) -> int:
    """Parses an integer of at least 0."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number of at least 0, not '{text}'")
    return int(text)


def names(text: str) -> tuple[str, ...]:
    """Parses comma-separated names, and returns them sorted and without repeats."""
    return tuple(sorted({name.strip() for name in text.split(",")}))


def between(low: float, high: float) -> Callable[[str], float]:
    """Returns a parser of numbers from `low` to `high`, inclusive."""

    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= float(text) <= high:
                return float(text)
        raise argparse.ArgumentTypeError(f"give a number from {low:g} to {high:g}, not '{text}'")

    return number


def add_code(parser: argparse._ActionsContainer) -> None:
    """Adds `--code`, which allows a user's file that the policy needs to run."""
    parser.add_argument(
        "--code", action="append", default=[], metavar="FILE", help="run this file of yours, if the policy needs it"
    )


def add_step(parser: argparse._ActionsContainer) -> None:
    """Adds `--step`, which chooses a checkpoint."""
    parser.add_argument("--step", type=_step, metavar="N", help="a kept checkpoint of RUN, or best (default: the last)")


def _step(text: str) -> int | Literal["best"]:
    if text == "best":
        return "best"
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give the number of a kept step, or best, not '{text}'")
    return int(text)


def add_disturb(parser: argparse._ActionsContainer) -> None:
    """Adds `--disturb`, which chooses the simulator's disturbances."""
    known = "knock, lid or push (default: all that the task has)"
    parser.add_argument("--disturb", type=names, nargs="?", const="all", default=(), metavar="NAME,...", help=known)


def add_json(parser: argparse.ArgumentParser) -> None:
    """Adds `--json`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else on standard output")


def add_utilisation(parser: argparse._ActionsContainer) -> None:
    """Adds `--utilisation`, the assumed share of the chips' peak FLOP/s."""
    parser.add_argument(
        "--utilisation", type=between(0.001, 1), default=0.4, metavar="SHARE", help="of the chips' peak (default: 0.4)"
    )


def add_dataset(parser: argparse.ArgumentParser) -> None:
    """Adds the DATASET argument and `--partial`."""
    parser.add_argument("dataset", type=dataset, metavar="DATASET", help=DATASET_HELP)
    _add_partial(parser)


def add_access(parser: argparse.ArgumentParser) -> None:
    """Adds the options that say where datasets are and which to go without. `access` reads them."""
    group = parser.add_argument_group("finding the data")
    group.add_argument(
        "--data-root",
        type=place,
        metavar="DIR",
        help="holds the datasets: a folder, gs://... or s3://... (default: the working directory)",
    )
    group.add_argument(
        "--dataset",
        type=_named_place,
        action="append",
        default=[],
        metavar="SOURCE=DIR",
        help="one that lies elsewhere",
    )
    add_drop(group)
    group.add_argument("--drop-missing", action="store_true", help="leave out every source that has no folder")
    _add_partial(group)


def access(arguments: argparse.Namespace) -> "Access":
    """Returns the `Access` that the options of `add_access` describe."""
    from lbm_jax.data.sources.access import Access

    datasets = dict(arguments.dataset)
    return Access(arguments.data_root, datasets, arguments.partial, dropped(arguments), arguments.drop_missing)


def add_drop(parser: argparse._ActionsContainer) -> None:
    """Adds `--drop`. `dropped` reads it."""
    parser.add_argument(
        "--drop", action="append", default=[], metavar="NAME,...", help="leave out these sources or nested mixtures"
    )


def dropped(arguments: argparse.Namespace) -> frozenset[str]:
    """Returns the names from every `--drop`."""
    return frozenset(name.strip() for names in arguments.drop for name in names.split(","))


def _add_partial(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--partial", action="store_true", help="use the whole episodes of a partial or damaged download"
    )


def _named_place(text: str) -> tuple[str, Location]:
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise argparse.ArgumentTypeError(f"give SOURCE=DIR, such as atlas=/data/atlas, not '{text}'")
    return name, dataset(folder)


def add_config(parser: argparse.ArgumentParser) -> None:
    """Adds the CONFIG argument, and accepts overrides of its keys."""
    parser.add_argument("config", metavar="CONFIG", help="a built-in config, such as tiny, or a Python file")
    accept_overrides(parser)


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    """Marks a command as accepting `--config.KEY=VALUE`, and says so in its help."""
    parser.epilog = "Any --config.KEY=VALUE overrides the config, such as --config.optimizer.learning_rate=1e-4."
    parser.set_defaults(overrides={})


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`, whose keys argparse cannot know."""
    rest = []
    overrides = {}
    words = iter(argv)
    for word in words:
        if not word.startswith(_PREFIX):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(_PREFIX).partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise LbmError(f"{word} has no value. Write {word}=VALUE.")
        overrides[key] = number_or_text(value)
    return rest, overrides
