"""Test which policy succeeds more often, from evaluations or a spreadsheet of trials, and write a report."""

import argparse
import json
from pathlib import Path

from lbm_jax.cli import options
from lbm_jax.cli.tables import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "evals",
        nargs="+",
        type=options.path,
        metavar="EVAL",
        help="a log of `lbm eval`, its saved --json, a run (for its newest log), or a CSV with policy and success",
    )
    parser.add_argument(
        "--sequential",
        type=options.count,
        metavar="MAX",
        help="use a test that may be run again after every trial. MAX: the most for each policy, robot and task",
    )
    parser.add_argument(
        "--alpha",
        type=options.between(1e-6, 0.5),
        default=0.05,
        metavar="P",
        help="the accepted chance of any false difference in the report (default: 0.05)",
    )
    parser.add_argument(
        "--out", type=options.path, default=Path("compare.html"), metavar="FILE.html", help="default: compare.html"
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.tools.compare.report import compare

    summary = compare(arguments.evals, arguments.out, alpha=arguments.alpha, budget=arguments.sequential)
    if arguments.json:
        print(json.dumps(summary.as_json() | {"report": str(arguments.out)}))
        return
    print_table(*summary.sources(), text_columns=3)
    for section in summary.sections:
        print(f"\n{section.title}")
        print_table(*summary.rates(section), text_columns=2)
        if section.comparisons:
            print()
            print_table(*summary.tests(section), text_columns=3)
    print("", *summary.method(), *(f"Warning: {each}" for each in summary.warnings), sep="\n")
    print(f"Report: {arguments.out}")
