"""Count a dataset's episodes and frames, list its features, and verify every checksum."""

import argparse
import json

from lbm_jax.cli import options
from lbm_jax.cli.tables import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    parser.add_argument("--quick", action="store_true", help="read the metadata only: no frame counts or checksums")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.tools.inspect import inspect_dataset

    report = inspect_dataset(arguments.dataset, partial=arguments.partial, quick=arguments.quick)
    if arguments.json:
        print(json.dumps(report))
        return
    print(f"{report['folder']}, version {report['version']}\n")
    print_table(
        ("Split", "Episodes", "Frames", "Shards", "Missing shards", "Bytes"),
        ((name, *("?" if n is None else f"{n:,}" for n in each.values())) for name, each in report["splits"].items()),
    )
    for heading, key in (("Step feature", "features"), ("Episode feature", "episode_features")):
        print()
        rows = (
            (
                name,
                each["kind"],
                each["dtype"],
                str(list(each["shape"]) or "").replace("None", "any"),
                "" if each["usable"] else "not for sources",
            )
            for name, each in report[key].items()
        )
        print_table((heading, "Label", "Type", "Shape", ""), rows, text_columns=5)
    if any(report["review"].values()):
        counts = ", ".join(f"{name} {count:,}" for name, count in report["review"].items())
        print(f"\nThe counts are as stored. Sources apply the folder's review: {counts}.")
    print("\nEvery record passes its checksum." if report["verified"] else "\nNo shard was read.")
