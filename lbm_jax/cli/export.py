"""Copy a policy with its text encoder into one folder, which runs with no network."""

import argparse

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=options.RUN_HELP)
    parser.add_argument("--out", type=options.path, required=True, metavar="DIR", help="a new folder")


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.policy.export import export

    print(
        f"{arguments.out} holds the policy and its text encoder, {export(arguments.run, arguments.out) / 1e6:,.0f} MB."
    )
