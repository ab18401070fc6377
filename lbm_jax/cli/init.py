"""Draft a robot's YAML file from a dataset of its demonstrations."""

import argparse
import shlex
import sys
from pathlib import Path

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument(
        "--out", type=options.path, default=Path("robot.yaml"), metavar="FILE", help="a new file (default: robot.yaml)"
    )
    parser.add_argument(
        "--rate", type=float, metavar="HZ", help="the steps a second, where the data does not give them"
    )


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.tools.init.draft import write_draft

    draft = write_draft(arguments.dataset, arguments.out, rate_hz=arguments.rate, partial=arguments.partial)
    for omission in draft.omissions:
        print(omission, file=sys.stderr)
    rate = "The data does not give its rate, so fill in rate_hz: the file is refused until then. " * draft.lacks_rate
    guesses = f"Read its {draft.guesses} lines that are marked GUESS. " * bool(draft.guesses)
    print(f"Wrote {arguments.out}. {rate}{guesses}Next: lbm data check {shlex.quote(str(arguments.out))}")
