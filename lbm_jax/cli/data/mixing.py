"""Show each source's probability, frames and epochs in a mixture."""

import argparse
import json

from lbm_jax.cli import options
from lbm_jax.cli.tables import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("mixture", metavar="MIXTURE", help="a built-in mixture, or a YAML file")
    parser.add_argument("--steps", type=options.count, default=48_000, metavar="N", help="of the run (default: 48000)")
    parser.add_argument(
        "--batch-size", type=options.count, default=2560, metavar="N", help="of the run (default: 2560)"
    )
    options.add_access(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.data.mixture import open_mixture, preview

    report = preview(open_mixture(arguments.mixture, options.access(arguments)), arguments.steps, arguments.batch_size)
    if arguments.json:
        print(json.dumps(report))
        return
    sources = report["sources"]
    starts = list(next(iter(sources.values()))["schedule"])
    headings = [f"From step {start}" for start in starts] if starts[1:] else ["Probability"]
    rows = (
        (
            *(name, each["embodiment"], (each["checked"] or "").replace("_", " ")),
            *(f"{share:.2%}" for share in each["schedule"].values()),
            *(f"{each[key]:,}" for key in ("episodes", "frames", "held_out_frames")),
            f"{each['epochs']:,.2f}",
        )
        for name, each in sources.items()
    )
    print_table(
        ("Source", "Embodiment", "Checked on", *headings, "Episodes", "Frames", "Held out", "Epochs"),
        rows,
        text_columns=3,
    )
    print(f"\nEpochs are for {arguments.steps:,} steps of {arguments.batch_size:,} samples.")
    for name, each in sources.items():
        for cause, frames in each["filtered_frames"].items():
            print(f"{name}: '{cause}' removes {frames:,} frames.")
