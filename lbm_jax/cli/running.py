"""What the commands that train share: the options of a run, and starting it on one host or many."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lbm_jax.cli import options
from lbm_jax.errors import LbmError

if TYPE_CHECKING:
    from lbm_jax.training.config import TrainConfig
    from lbm_jax.training.finetuning.tuning import Tuning


def add_arguments(parser: argparse.ArgumentParser, *, needs_workdir: bool = True) -> None:
    """Adds the options of a run: its folder, profiling, resuming, data and hosts."""
    parser.add_argument(
        "--workdir",
        type=options.place,
        required=needs_workdir,
        metavar="DIR",
        help="the run: a folder, gs://... or s3://...",
    )
    parser.add_argument("--profile", action="store_true", help="write a profiler trace of three steps into the run")
    parser.add_argument(
        "--allow-changes", action="store_true", help="resume although the config, the mixture or the data has changed"
    )
    options.add_access(parser)
    add_hosts(parser)


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """Adds the options for a job on several hosts."""
    group = parser.add_argument_group("several hosts", "Run the command once in each process. launch/ does that.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="process 0 listens there. On a TPU pod: auto")
    group.add_argument("--processes", type=options.count, metavar="N", help="in the whole job")
    group.add_argument("--process", type=options.whole_number, metavar="I", help="this one's number, from 0")


@contextlib.contextmanager
def joined(arguments: argparse.Namespace) -> Iterator[None]:
    """Joins the job's other processes while the context is open. Nothing may use JAX's devices before it."""
    _check_hosts(arguments.coordinator, arguments.processes, arguments.process)

    from lbm_jax.runtime import distributed

    with distributed.joined(arguments.coordinator, arguments.processes, arguments.process):
        yield


def start_run(
    arguments: argparse.Namespace, config: "TrainConfig", tuning: "Tuning | None" = None, recipe: str = ""
) -> None:
    """Trains or fine-tunes with the command's options, and prints the policy's location on process 0."""
    from lbm_jax.runtime import distributed
    from lbm_jax.training.train import train

    flags = {"profile": arguments.profile, "allow_changes": arguments.allow_changes, "recipe": recipe}
    policy = train(config, arguments.workdir, options.access(arguments), tuning=tuning, **flags)
    if distributed.is_process_0():
        print(f"Policy: {policy}")


def _check_hosts(coordinator: str | None, processes: int | None, process: int | None) -> None:
    if coordinator in (None, "auto"):
        if (processes, process) != (None, None):
            raise LbmError("--processes and --process need --coordinator HOST:PORT. Add it, or leave them out.")
    elif not (address := re.fullmatch(r"[^/\s]+:(\d{1,5})", coordinator or "")) or not 0 < int(address[1]) < 2**16:
        raise LbmError(f"--coordinator: '{coordinator}' is no address. Give HOST:PORT, such as 10.0.0.1:8476, or auto.")
    elif processes is None or process is None or process >= processes:
        raise LbmError("--coordinator needs --processes N, and --process with a number from 0 to N - 1. Give both.")
