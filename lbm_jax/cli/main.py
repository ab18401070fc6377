"""The entry point: finds the command, and turns a user's mistake into a short message."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType

import lbm_jax
from lbm_jax.cli import (
    compare,
    data,
    demo,
    doctor,
    evaluate,
    export,
    finetune,
    improve,
    init,
    plan,
    prepare,
    record,
    replay,
    serve,
    sweep,
    teleop,
    train,
)
from lbm_jax.cli.options import split_overrides
from lbm_jax.errors import LbmError, explain

_COMMANDS = {
    "demo": demo,
    "record": record,
    "teleop": teleop,
    "plan": plan,
    "doctor": doctor,
    "prepare": prepare,
    "train": train,
    "init": init,
    "finetune": finetune,
    "improve": improve,
    "sweep": sweep,
    "eval": evaluate,
    "replay": replay,
    "compare": compare,
    "export": export,
    "serve": serve,
    "data": data,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("lbm", description="One flow-matching policy for many robots.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=lbm_jax.__version__)
    _add_commands(parser, _COMMANDS)
    try:
        rest, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        arguments = parser.parse_args(rest)
        if overrides and "overrides" not in arguments:
            raise LbmError(f"--config.{next(iter(overrides))}: `{arguments.command}` takes no config. Remove it.")
        arguments.overrides = overrides
        arguments.handler(arguments)
    except (Exception, KeyboardInterrupt) as error:
        if not (explained := explain(error)):
            raise
        print(f"lbm: {explained[1]}", file=sys.stderr)
        return explained[0]
    return 0


def _add_commands(parser: argparse.ArgumentParser, modules: Mapping[str, ModuleType]) -> None:
    """A module has either `add_arguments` and `run`, or `COMMANDS` of its own."""
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        if hasattr(module, "COMMANDS"):
            _add_commands(command, module.COMMANDS)
        else:
            module.add_arguments(command)
            command.set_defaults(handler=module.run, command=command.prog)
