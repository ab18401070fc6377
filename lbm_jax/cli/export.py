"""Copy a policy with its text encoder into one folder, which runs with no network."""

import argparse

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=options.RUN_HELP)
    options.add_step(parser)
    options.add_code(parser)
    parser.add_argument("--out", type=options.path, required=True, metavar="DIR", help="a new folder")


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.policy.export import export
    from lbm_jax.policy.loading import at_step

    size = export(at_step(arguments.run, arguments.step), arguments.out, arguments.code)
    print(f"{arguments.out} holds the policy and its text encoder, {size / 1e6:,.0f} MB.")
