"""Convert a LeRobot, zarr, robomimic, ALOHA, TRI or ROS 2 dataset to RLDS."""

import argparse
import dataclasses
import json
import re
import sys

from lbm_jax.cli import options

_SKIPS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=options.path, metavar="PATH", help="the dataset's folder, or an HDF5 or zip file")
    parser.add_argument(
        "--out", type=options.path, required=True, metavar="DIR", help="a new folder, or an earlier import"
    )
    parser.add_argument(
        "--skip-missing", "--partial", action="store_true", help="import the whole episodes of a partial download"
    )
    parser.add_argument(
        "--episodes", type=_episode_range, metavar="A:B", help="only episodes A to B - 1, from 0; either may be omitted"
    )
    parser.add_argument("--size", type=options.count, metavar="N", help="shrink each image's shorter side to N pixels")
    parser.add_argument(
        "--format", choices=("lerobot", "zarr", "robomimic", "aloha", "tri", "rosbag"), help="where PATH holds several"
    )
    parser.add_argument(
        "--images",
        choices=("auto", "jpeg", "png"),
        default="auto",
        help="auto keeps stored PNG and JPEG, and otherwise uses PNG up to 128x128 pixels and JPEG above",
    )
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="KEY", help="leave out a feature, such as observation/wrist"
    )
    parser.add_argument("--topics", type=options.path, metavar="FILE", help="chooses the topics of ROS 2 bags")
    parser.add_argument("--workers", type=options.count, metavar="N", help="processes (default: the cores, up to 8)")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.tools.importers.importing import import_dataset

    names = ("format", "images", "size", "episodes", "exclude", "skip_missing", "workers", "topics")
    chosen = {name: getattr(arguments, name) for name in names}
    result = import_dataset(arguments.path, arguments.out, **chosen)
    for key, reason in result.left_out.items():
        print(f"Left out '{key}': {reason}.", file=sys.stderr)
    for episode, file in list(result.skipped.items())[:_SKIPS_SHOWN]:
        print(f"Skipped episode {episode}: {file} is missing or incomplete.", file=sys.stderr)
    if len(result.skipped) > _SKIPS_SHOWN:
        print(f"Skipped {len(result.skipped) - _SKIPS_SHOWN} more, which --json lists.", file=sys.stderr)
    summary = f"{arguments.out} holds {result.episodes} episodes ({result.added} new) and {result.frames} frames."
    print(json.dumps(dataclasses.asdict(result)) if arguments.json else summary)


def _episode_range(text: str) -> slice:
    found = re.fullmatch(r"\s*([0-9]{0,9})\s*:\s*([0-9]{0,9})\s*", text)
    if not found or (found[2] and int(found[2]) <= int(found[1] or 0)):
        raise argparse.ArgumentTypeError(f"give A:B with A below B, such as 0:10 for the first ten, not '{text}'")
    return slice(int(found[1] or 0), int(found[2]) if found[2] else None)
