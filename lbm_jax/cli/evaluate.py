"""Run a policy in closed loop on simulated scenes that no recording holds, or offline on held-out episodes."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from lbm_jax.cli import options
from lbm_jax.cli.tables import print_table
from lbm_jax.errors import LbmError

_PROTOCOL = "swap_instruction", "unseen_wording", "speed", "latency", "naive", "execute_steps", "disturb", "shift"
_CLOSED_LOOP_ONLY = "task", "robot", "episodes", "video", "no_videos", "workers", "batch_size", *_PROTOCOL
_OFFLINE_ONLY = "source", "samples", "draws", "data_root", "dataset", "drop", "drop_missing", "partial"
_MAX_DRAWS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=f"{options.RUN_HELP}. Or a server: ws://HOST:PORT")
    options.add_step(parser)
    options.add_code(parser)
    parser.add_argument("--embodiment", metavar="E", help="default: every robot in the run's own data")
    parser.add_argument(
        "--seed", type=options.whole_number, default=0, metavar="S", help="of scenes and noise (default: 0)"
    )
    parser.add_argument("--euler-steps", type=options.count, metavar="N", help="default: the policy's own")
    where = "the log's folder (default: a new one in RUN/evals), or the offline report (default: offline.html)"
    parser.add_argument("--out", type=options.path, metavar="PATH", help=where)
    options.add_json(parser)
    group = parser.add_argument_group("in closed loop")
    group.add_argument("--task", metavar="T", help="a name or FILE.py:CLASS (default: every one that it trained on)")
    group.add_argument("--robot", metavar="FILE", help="evaluate in the Gymnasium environments that this file maps")
    group.add_argument("--episodes", type=options.count, metavar="N", help="for each (default: 50)")
    group.add_argument(
        "--swap-instruction", action="store_true", help="name another object, and still score the original one"
    )
    group.add_argument("--unseen-wording", action="store_true", help="word the instructions as no recording does")
    group.add_argument("--video", type=options.path, metavar="FILE.mp4", help="film the first episode of each")
    group.add_argument("--no-videos", action="store_true", help="film no success or failure for the log")
    group.add_argument("--execute-steps", type=options.count, metavar="N", help="of each chunk (default: half)")
    group.add_argument("--speed", type=options.between(0.1, 10), metavar="X", help="a factor on the recorded pace")
    group.add_argument("--latency", type=options.between(0, 5), metavar="SECONDS", help="that each request takes")
    group.add_argument("--naive", action="store_true", help="switch chunks with no prefix or smoothing, to compare")
    options.add_disturb(group)
    shifts: Any = {"nargs": "?", "const": "camera,colours,distractors", "metavar": "NAME,..."}
    group.add_argument("--shift", type=options.names, help="colours, distractors or camera (default: all)", **shifts)
    group.add_argument("--workers", type=options.count, metavar="N", help="processes that simulate (default: by cores)")
    group.add_argument("--batch-size", type=options.count, metavar="N", help="rollouts side by side (default: 8)")
    group = parser.add_argument_group("offline")
    group.add_argument("--offline", action="store_true", help="compare predicted with recorded actions")
    group.add_argument("--source", metavar="SOURCE", help="a source or a mixture (default: the run's own)")
    group.add_argument("--samples", type=options.count, metavar="N", help="frames of each source (default: 200)")
    group.add_argument("--draws", type=options.count, metavar="N", help="chunks to take the median of (default: 16)")
    options.add_access(parser)


def run(arguments: argparse.Namespace) -> None:
    for key in _CLOSED_LOOP_ONLY if arguments.offline else _OFFLINE_ONLY:
        if getattr(arguments, key):
            remedy = "does not go with --offline. Remove one" if arguments.offline else "needs --offline. Add that"
            raise LbmError(f"--{key.replace('_', '-')} {remedy}.")
    from lbm_jax.policy.loading import at_step

    (_offline if arguments.offline else _closed_loop)(at_step(arguments.run, arguments.step), arguments)


def _closed_loop(policy: str, arguments: argparse.Namespace) -> None:
    from lbm_jax.evaluation.closed_loop import Effort, evaluate
    from lbm_jax.evaluation.log import Protocol, usual_folder
    from lbm_jax.evaluation.results import results_table

    protocol = Protocol(**{key: getattr(arguments, key) for key in ("seed", *_PROTOCOL)})
    if protocol.execute_steps and protocol.in_real_time:
        raise LbmError(
            "--execute-steps does not go with --latency, --speed or --naive: the executor decides. Remove it."
        )
    out = arguments.out or usual_folder(arguments.run)
    results = evaluate(
        policy,
        protocol,
        Effort(arguments.episodes or 50, arguments.batch_size or Effort.batch_size, arguments.workers),
        embodiment=arguments.embodiment,
        task=arguments.task,
        robot_file=arguments.robot,
        out=out,
        film=arguments.video,
        videos=not arguments.no_videos,
        euler_steps=arguments.euler_steps,
        code=arguments.code,
    )
    if arguments.json:
        print(json.dumps({"results": list(map(dataclasses.asdict, results)), "log": out and str(out.absolute())}))
    else:
        print_table(*results_table(results, swapped=protocol.swap_instruction), text_columns=2)
        print(f"Log: {out or 'none, since no folder here may be written to. Name one with --out'}")


def _offline(policy: str, arguments: argparse.Namespace) -> None:
    from lbm_jax.evaluation.offline.report import evaluate_offline

    if arguments.draws and not 2 <= arguments.draws <= _MAX_DRAWS:
        raise LbmError(f"--draws is {arguments.draws}. Give 2 to {_MAX_DRAWS}: they are sampled in one batch.")
    out = arguments.out or Path("offline.html")
    scores = evaluate_offline(
        policy,
        options.access(arguments),
        out,
        target=arguments.source,
        embodiment=arguments.embodiment,
        samples=arguments.samples or 200,
        draws=arguments.draws or 16,
        seed=arguments.seed,
        euler_steps=arguments.euler_steps,
        code=arguments.code,
    )
    if arguments.json:
        print(json.dumps({"results": list(map(dataclasses.asdict, scores)), "report": str(out)}))
        return
    for score in scores:
        for title, headings, rows in score.tables():
            print(f"{score.source}: {title}")
            print_table(headings, rows, text_columns=2)
            print()
    print(f"Report: {out}")
