"""Copy a policy with its text encoder into one folder, which runs with no network."""

import argparse

from lbm_jax.cli import options
from lbm_jax.errors import LbmError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=options.RUN_HELP)
    options.add_step(parser)
    options.add_code(parser)
    parser.add_argument("--out", type=options.path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--format", choices=("jax", "onnx"), default="jax", help="onnx runs without JAX (default: jax)")
    parser.add_argument("--int8", action="store_true", help="give an ONNX export 8-bit weights")
    parser.add_argument("--euler-steps", type=options.count, metavar="N", help="of an ONNX export (default: its own)")


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.policy.export import export, export_onnx
    from lbm_jax.policy.loading import at_step

    policy = at_step(arguments.run, arguments.step)
    if arguments.format == "onnx":
        size = export_onnx(
            policy, arguments.out, arguments.code, quantise=arguments.int8, euler_steps=arguments.euler_steps
        )
    elif arguments.int8 or arguments.euler_steps:
        raise LbmError("--int8 and --euler-steps are only for ONNX. Add --format onnx.")
    else:
        size = export(policy, arguments.out, arguments.code)
    print(f"{arguments.out} holds the policy and its text encoder, {size / 1e6:,.0f} MB.")
