"""See whether a run fits a TPU pod or some GPUs, and how long it takes, before you rent them."""

import argparse
import json
import os
from pathlib import Path

from lbm_jax.cli import options
from lbm_jax.cli.tables import print_table

_BOUNDS = {
    "matmuls": "the matmuls, as it should be",
    "optimizer": "the optimizer. Raise --config.fsdp or batch_size",
    "collectives": "the collectives. Raise --config.microbatch or batch_size, or lower fsdp",
    "loader": "the loader. Raise --config.workers, if the hosts have the cores",
    "bucket": "the bucket, until it has scaled up. Raise --config.block_frames",
    "dispatch": "the host's time to start a step. Use fewer chips",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--target", required=True, metavar="NAME", help="such as v5e-256, v5p-128, v6e-256 or h100-8")
    parser.add_argument("--slices", type=options.count, default=1, metavar="N", help="of that TPU (default: 1)")
    options.add_utilisation(parser)
    parser.add_argument(
        "--data-root",
        type=options.place,
        metavar="DIR",
        help="it is not read. Unless it is a folder, a bucket is assumed",
    )
    options.add_drop(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # It must not take an accelerator from a job on this machine.

    from lbm_jax.training.config import load_config
    from lbm_jax.training.planning.targets import Target

    target = Target.parse(arguments.target, arguments.slices)
    config = load_config(arguments.config, arguments.overrides)

    from lbm_jax.training.planning.plan import plan

    in_bucket = not isinstance(arguments.data_root, Path)
    report = plan(config, target, arguments.utilisation, options.dropped(arguments), in_bucket)
    if arguments.json:
        print(json.dumps(report))
        return
    method = "from the TPU's compiler" if report["memory_method"] == "compiled" else "an estimate: nothing was compiled"
    memory = f"{report['peak_bytes_per_chip'] / 2**30:,.1f} of {report['bytes_per_chip'] / 2**30:,.1f} GiB"
    share = "{passes:,} x {samples_per_pass:,} samples, with capacity for {images_per_pass:,} images a microbatch"
    time = "{seconds_per_step:,.3g} s a step and {hours:,.1f} hours in all, if the chips reach {utilisation:.0%}"
    remedy = "no. Lower --config.microbatch or batch_size, set --config.model.remat=full, or raise --config.fsdp"
    parts = report["seconds_by_part"]
    rows = [
        ("Trainable weights", f"{report['trainable_params']:,}"),
        ("Each chip computes", share.format_map(report)),
        ("Memory per chip", f"{memory}, {method}"),
        ("Fits", "yes" if report["fits"] else remedy),
        ("Time, estimated", time.format_map(report)),
        ("A step's parts", ", ".join(f"{name} {1e3 * each:,.1f} ms" for name, each in parts.items() if each)),
        ("Bound by", _BOUNDS[report["bound"]]),
        (
            "The loaders must give",
            "{images_per_second:,.0f} images a second, on {loader_cores:,.0f} cores".format_map(report),
        ),
    ]
    if in_bucket:
        requests = "{requests_per_second:,.0f} requests a second, which cost ${requests_dollars:,.2f} in all"
        rows.append(("A bucket must serve", requests.format_map(report)))
    print_table((arguments.config, f"{report['chips']:,} x {target.chip.kind}"), rows, text_columns=2)
