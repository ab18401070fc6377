"""Record three simulated robots, train one policy for them all, and evaluate it. The same command resumes."""

import argparse
import dataclasses
import json

from lbm_jax.cli import options
from lbm_jax.cli.tables import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", type=options.path, default="runs/demo", metavar="DIR", help="default: runs/demo")
    parser.add_argument(
        "--demonstrations", type=options.count, default=200, metavar="N", help="for each robot (default: %(default)s)"
    )
    parser.add_argument(
        "--episodes", type=options.count, default=50, metavar="N", help="evaluated on each (default: %(default)s)"
    )
    options.add_json(parser)
    options.accept_overrides(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.demo import run_demo
    from lbm_jax.evaluation.results import results_table

    results, video = run_demo(arguments.workdir, arguments.demonstrations, arguments.episodes, arguments.overrides)
    if arguments.json:
        print(json.dumps({"results": list(map(dataclasses.asdict, results)), "video": str(video)}))
    else:
        print_table(*results_table(results), text_columns=2)
        print(f"Run:   {arguments.workdir}\nVideo: {video}")
