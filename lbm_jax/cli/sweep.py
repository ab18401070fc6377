"""Search for a mixture's weights, and test the best on fresh seeds. The same command resumes, or joins, a sweep."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lbm_jax.cli import options, running
from lbm_jax.cli.tables import print_table
from lbm_jax.errors import LbmError

if TYPE_CHECKING:
    from lbm_jax.sweep.plan import Plan

_EXCLUSIVE = "dry_run", "report", "slurm", "coordinator"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a built-in sweep, such as planted, or a YAML file")
    parser.add_argument(
        "--workdir", type=options.path, metavar="DIR", help="the sweep: a folder that its workers share"
    )
    parser.add_argument("--workers", type=options.count, metavar="N", help="trials at once, one GPU each (default: 1)")
    parser.add_argument("--slurm", action="store_true", help="submit the workers as Slurm jobs, and return")
    parser.add_argument("--run-root", type=options.place, metavar="DIR", help="for the trials' runs: gs://... on a pod")
    parser.add_argument("--retry-failed", action="store_true", help="give the trials that failed another try")
    parser.add_argument("--report", action="store_true", help="show what has been found so far, and train nothing")
    options.add_json(parser)
    group = parser.add_argument_group("before it runs")
    group.add_argument("--dry-run", action="store_true", help="list the trials and their cost, and train nothing")
    group.add_argument("--target", metavar="NAME", help="as for `lbm plan` (default: this machine, by timing a step)")
    options.add_utilisation(group)
    options.accept_overrides(parser)
    options.add_access(parser)
    running.add_hosts(parser)


def run(arguments: argparse.Namespace) -> None:
    chosen = [key for key in _EXCLUSIVE if getattr(arguments, key)]
    if arguments.workers and not arguments.slurm:
        chosen.append("workers")
    if arguments.retry_failed and (arguments.dry_run or arguments.report):
        chosen.append("retry_failed")
    if len(chosen) > 1:
        raise LbmError(" does not go with ".join(f"--{key.replace('_', '-')}" for key in chosen[:2]) + ". Remove one.")
    if arguments.dry_run:
        _dry_run(arguments)
        return
    if not arguments.workdir:
        raise LbmError("--workdir is missing. Name a folder for the sweep, or pass --dry-run.")
    with running.joined(arguments):
        from lbm_jax.sweep.workers import run_sweep, submit

        plan = _plan(arguments, arguments.workdir)
        workers = arguments.workers or 1
        if arguments.slurm:
            jobs = submit(plan, workers, retry_failed=arguments.retry_failed)
            note = f"Submitted the Slurm jobs {', '.join(jobs)}. To see the results, put --report in place of --slurm."
            print(json.dumps({"jobs": jobs}) if arguments.json else note)
            return
        results = run_sweep(plan, 0 if arguments.report else workers, retry_failed=arguments.retry_failed)
    if results:
        print(json.dumps(results)) if arguments.json else _print(results)


def _plan(arguments: argparse.Namespace, workdir: Path) -> "Plan":
    from lbm_jax.sweep.plan import Request, make_plan

    return make_plan(
        Request(arguments.file, workdir, arguments.overrides, options.access(arguments), arguments.run_root)
    )


def _print(results: dict[str, Any]) -> None:
    from lbm_jax.sweep import report

    shown = [
        report.ranking(results),
        *([report.confirmation(results["confirmation"])] if results["confirmation"] else []),
    ]
    for table in shown:
        print_table(table.headings, table.rows, text_columns=table.text_columns)
        print()
    if results["failed"]:
        print(f"Failed trials: {results['failed']}. The report says why, and --retry-failed runs them again.")
    print(f"{report.noise(results)}\n{results['verdict']}\nReport: {results['report']}")
    if results["command"]:
        print(f"Next:   {results['command']}")


def _dry_run(arguments: argparse.Namespace) -> None:
    # It must not take an accelerator, or all of its memory, from a job on this machine.
    os.environ.update({"JAX_PLATFORMS": "cpu"} if arguments.target else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})

    from lbm_jax.sweep.cost import estimate
    from lbm_jax.training.planning.targets import Target

    target = Target.parse(arguments.target) if arguments.target else None
    with tempfile.TemporaryDirectory() as scratch:
        cost = estimate(_plan(arguments, Path(scratch)), target, arguments.utilisation)
    if arguments.json:
        print(json.dumps(cost))
        return
    planned = cost["planned"]
    groups = list(planned[0]["shares"])
    keys = list(dict.fromkeys(key for row in planned for key in row["config"] or ()))
    rows = [
        (
            *("" if row["trial"] is None else str(row["trial"]), row["label"]),
            *(f"{row['shares'][name]:.1%}" if row["shares"] else "?" for name in groups),
            *("?" if row["config"] is None else str(row["config"].get(key, "-")) for key in keys),
            *(f"{row['runs']:,}", f"{row['steps']:,}", f"{row['hours']:,.3g}"),
        )
        for row in planned
    ]
    where = f"{arguments.target}, if the chips reach {cost['utilisation']:.0%}" if target else "this machine"
    print_table(("Trial", "Label", *groups, *keys, "Runs", "Steps", "Hours"), rows, text_columns=2)
    print(
        f"\n{cost['runs']:,} runs, {cost['steps']:,} steps, {cost['samples']:,} samples and {cost['flops']:.2g} "
        f"operations.\nThat is an estimated {cost['hours']:,.3g} hours on {where}. Closed-loop evaluation "
        "comes on top."
    )
