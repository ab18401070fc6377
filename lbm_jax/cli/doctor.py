"""Check a new machine or cluster in a few minutes, with no dataset or download, and write a report."""

import argparse
import json
from pathlib import Path
from typing import Any

from lbm_jax.cli import options, running
from lbm_jax.cli.tables import print_table
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="default: lbm_450m, or mini on a CPU")
    options.accept_overrides(parser)
    parser.add_argument(
        "--out", type=options.path, default=Path("lbm-doctor.json"), metavar="FILE", help="default: lbm-doctor.json"
    )
    options.add_json(parser)
    running.add_hosts(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.out.is_dir():
        raise LbmError(f"--out: {arguments.out} is a folder. Name a file.")
    with running.joined(arguments):
        import jax

        from lbm_jax.runtime import distributed
        from lbm_jax.tools.doctor.report import examine
        from lbm_jax.training.config import load_config
        from lbm_jax.training.planning.workload import Workload

        name = arguments.config or ("mini" if jax.default_backend() == "cpu" else "lbm_450m")
        config = load_config(name, arguments.overrides)
        Workload.of(
            config.model_copy(update={"batch_size": 1}), 1
        )  # A mistake in the config is no fault of the machine.

        def write(report: dict[str, Any]) -> None:
            if distributed.is_process_0():
                atomic.write_json(arguments.out, report)

        report = examine(name, config, write)
        if distributed.is_process_0():
            print(json.dumps(report)) if arguments.json else _print(report, arguments.out)
    if report["problems"]:
        raise LbmError("\n".join(report["problems"]))


def _print(report: dict[str, Any], out: Path) -> None:
    rows = []
    for title, result in report["checks"].items():
        values = {key: f"{each:,.4g}" if isinstance(each, float) else each for key, each in result.items()}
        shown = ", ".join(f"{key} {each}" for key, each in values.items() if key not in ("ok", "problem"))
        rows.append((title, "ok" if result["ok"] else "FAILED", shown))
    print_table((report["config"], "", report["devices"]), rows, text_columns=3)
    if (share := report["checks"]["loader"].get("share_of_need", 1)) < 1:
        print(f"The loader gives {share:.0%} of the images that the step needs. Give it more cores and workers.")
    print(f"Report: {out}")
