"""Draft a robot's YAML file from a dataset of its demonstrations."""

import argparse
import shlex
from pathlib import Path

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument(
        "--out", type=options.path, default=Path("robot.yaml"), metavar="FILE", help="a new file (default: robot.yaml)"
    )


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.data.drafting.draft import write_draft

    guesses = write_draft(arguments.dataset, arguments.out, partial=arguments.partial)
    first = f"Read its {guesses} lines that are marked GUESS. " * bool(guesses)
    print(f"Wrote {arguments.out}. {first}Next: lbm data check {shlex.quote(str(arguments.out))}")
