"""Do a run's one-time work into the shared cache, on machines with no accelerator. The job then needs no hub."""

import argparse
import json
import os

from lbm_jax.cli import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--workdir", metavar="DIR", help="ignored, so that the arguments of `lbm train` serve as they are"
    )
    options.add_json(parser)
    options.add_access(parser)
    running.add_hosts(parser)


def run(arguments: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # It must not take an accelerator from a job on this machine.

    from lbm_jax.training.config import load_config

    config = load_config(arguments.config, arguments.overrides)
    with running.joined(arguments):
        from lbm_jax.io import cache
        from lbm_jax.runtime import distributed
        from lbm_jax.training.one_time_work import prepare_all

        summary = prepare_all(config, options.access(arguments))
        summary["cache"] = os.environ.get("LBM_CACHE") or str(cache.root())
        if distributed.is_process_0():
            line = "Prepared {frames:,} frames of {sources:,} sources, and {instructions:,} instructions, in {cache}."
            print(json.dumps(summary) if arguments.json else line.format_map(summary))
