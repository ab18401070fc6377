"""Convert a LeRobot, robomimic, ALOHA or TRI dataset to RLDS."""

import argparse
import dataclasses
import json
import sys

from lbm_jax.cli import options

_SKIPS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=options.path, metavar="PATH", help="the dataset's folder, or an HDF5 file")
    parser.add_argument(
        "--out", type=options.path, required=True, metavar="DIR", help="a new folder, or an earlier import"
    )
    parser.add_argument(
        "--skip-missing", "--partial", action="store_true", help="import the whole episodes of a partial download"
    )
    parser.add_argument("--format", choices=("lerobot", "robomimic", "aloha", "tri"), help="where PATH holds several")
    parser.add_argument(
        "--images",
        choices=("auto", "jpeg", "png"),
        default="auto",
        help="auto keeps stored PNG and JPEG, and otherwise uses PNG up to 128x128 pixels and JPEG above",
    )
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="KEY", help="leave out a feature, such as observation/wrist"
    )
    parser.add_argument("--workers", type=options.count, metavar="N", help="processes (default: the cores, up to 8)")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.data.importers.importing import import_dataset

    chosen = {name: getattr(arguments, name) for name in ("format", "images", "exclude", "skip_missing", "workers")}
    result = import_dataset(arguments.path, arguments.out, **chosen)
    for key, reason in result.left_out.items():
        print(f"Left out '{key}': {reason}.", file=sys.stderr)
    for episode, file in list(result.skipped.items())[:_SKIPS_SHOWN]:
        print(f"Skipped episode {episode}: {file} is missing.", file=sys.stderr)
    if len(result.skipped) > _SKIPS_SHOWN:
        print(f"Skipped {len(result.skipped) - _SKIPS_SHOWN} more, which --json lists.", file=sys.stderr)
    summary = f"{arguments.out} holds {result.episodes} episodes ({result.added} new) and {result.frames} frames."
    print(json.dumps(dataclasses.asdict(result)) if arguments.json else summary)
