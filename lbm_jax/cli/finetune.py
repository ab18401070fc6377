"""Fine-tune a policy for the robot of one YAML file. The same command resumes an interrupted run."""

import argparse
import collections
import json
from typing import Any

from lbm_jax.cli import options, running
from lbm_jax.cli.tables import print_table
from lbm_jax.errors import LbmError

_CHOICES = "mode", "freeze", "lora_rank", "co_train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("robot", metavar="ROBOT", help="a file from `lbm init`, or any other source")
    parser.add_argument(
        "--from", dest="base", required=True, metavar="RUN", help=f"{options.RUN_HELP}; or LeRobot's SmolVLA"
    )
    options.add_step(parser)
    options.add_code(parser)
    group = parser.add_argument_group("what is trained", "These replace the keys of the file's `finetune`.")
    group.add_argument("--mode", choices=("full", "head", "lora"), help="default: full")
    group.add_argument("--freeze", action="append", metavar="PATTERN", help="such as words, or 'dit/*/modulate'")
    group.add_argument("--lora-rank", type=options.count, metavar="N", help="default: 16")
    group.add_argument("--co-train", type=float, metavar="SHARE", help="of the samples, from the pretraining mixture")
    group.add_argument("--scratch", action="store_true", help="take only the architecture from RUN, as a baseline")
    parser.add_argument("--dry-run", action="store_true", help="list the weights and the memory, and train nothing")
    options.add_json(parser)
    options.accept_overrides(parser)
    running.add_arguments(parser, needs_workdir=False)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.dry_run and not arguments.workdir:
        raise LbmError("--workdir is missing. Name a folder for the run, or pass --dry-run.")
    if not arguments.dry_run and arguments.json:
        raise LbmError("--json is for --dry-run. Remove it; the run's metrics.jsonl has its figures.")
    choices = {key: value for key in _CHOICES if (value := getattr(arguments, key)) is not None}
    choices |= {"freeze": tuple(arguments.freeze)} if arguments.freeze else {}
    with running.joined(arguments):
        from lbm_jax.training.finetuning.request import open_request

        base = _find_base(arguments)
        config, tuning = open_request(
            arguments.robot,
            base,
            arguments.workdir,
            choices,
            arguments.overrides,
            scratch=arguments.scratch,
            code=arguments.code,
        )
        if not arguments.dry_run:
            running.start_run(arguments, config, tuning)
            return
        from lbm_jax.training.finetuning.dry_run import dry_run

        report = dry_run(config, tuning, options.access(arguments))
    print(json.dumps(report)) if arguments.json else _print(report)


def _find_base(arguments: argparse.Namespace) -> str:
    """Returns the policy of --from and --step. A resume keeps its own, though that run may have dropped it since."""
    from lbm_jax.policy import loading
    from lbm_jax.training.run_folder import RunFolder
    from lbm_jax.training.run_record import read_record

    before = read_record(RunFolder(arguments.workdir)) if arguments.workdir and arguments.step else None
    if before and before.tuning and before.tuning.base_digest:
        run, _, step = before.tuning.base.rpartition(f"/{loading.KEPT_FOLDER}/")
        if run == loading.address(arguments.base).rstrip("/") and str(arguments.step) in ("best", step):
            return before.tuning.base
    return loading.at_step(arguments.base, arguments.step)


def _print(report: dict[str, Any]) -> None:
    layers: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for path, counts in report["weights"].items():
        layers[path.removesuffix("/kernel").removesuffix("/bias").removesuffix("/scale")].update(counts)
    kinds = list(report["totals"])
    config = report["config"]
    rows = (layers | {"All": report["totals"]}).items()
    print_table(("Weights", *map(str.title, kinds)), ((name, *(f"{each[k]:,}" for k in kinds)) for name, each in rows))
    print()
    reused = ((name, ", ".join(robots) or "none: it is new") for name, robots in report["reused"].items())
    print_table((report["embodiment"], "Starts with the weights of"), reused, text_columns=2)
    print(
        f"\nA chunk has {report['chunk_steps']} actions, which last {report['chunk_seconds']:.3g} s."
        f"\n{config['steps']:,} steps of {config['batch_size']:,} samples, at a learning rate of up to "
        f"{config['optimizer']['learning_rate']:g}.\nThe weights and the optimizer take "
        f"{report['state_bytes'] / 2**20:,.0f} MiB, and a step an estimated "
        f"{report['peak_bytes_per_device'] / 2**20:,.0f} MiB a device in all."
    )
