"""Audit a source, a mixture or a dataset for silent faults, and write an HTML report."""

import argparse
import json
from pathlib import Path

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a source or mixture, by name or file, or a dataset's folder")
    parser.add_argument(
        "--out", type=options.path, default=Path("audit.html"), metavar="FILE", help="default: audit.html"
    )
    parser.add_argument("--config", default="tiny", help="whose image size and crop are shown (default: tiny)")
    parser.add_argument("--strict", action="store_true", help="exit with status 1 if there is a finding")
    options.add_access(parser)
    options.add_json(parser)
    options.accept_overrides(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.tools.audit.report import check
    from lbm_jax.training.config import load_config

    settings = load_config(arguments.config, arguments.overrides).model.codec_settings
    found = check(arguments.target, options.access(arguments), arguments.out, settings)
    if arguments.json:
        print(json.dumps({"report": str(arguments.out), "findings": [each.as_json() for each in found]}))
    else:
        for each in found:
            print(f"{each}\n")
        print(f"{len(found) or 'No'} finding{'s' * (len(found) != 1)}. Report: {arguments.out}")
    if found and arguments.strict:
        raise SystemExit(1)
