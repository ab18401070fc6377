"""Copy a dataset with small JPEG images, which load faster. The same command resumes."""

import argparse
import json

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument(
        "--out", type=options.path, required=True, metavar="DIR", help="a new folder, or one to continue"
    )
    parser.add_argument(
        "--size", type=options.count, default=256, metavar="PIXELS", help="of the shorter side (default: 256)"
    )
    parser.add_argument("--quality", type=_quality, default=90, metavar="Q", help="of the JPEGs, to 100 (default: 90)")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.tools.resize import resize_dataset

    report = resize_dataset(
        arguments.dataset, arguments.out, arguments.size, arguments.quality, partial=arguments.partial
    )
    summary = f"{report['episodes']} episodes in {report['bytes_after']:,} bytes, from {report['bytes_before']:,}."
    print(json.dumps(report) if arguments.json else f"{arguments.out} holds {summary}")


def _quality(text: str) -> int:
    if options.count(text) > 100:
        raise argparse.ArgumentTypeError(f"give 1 to 100, not '{text}'")
    return int(text)
