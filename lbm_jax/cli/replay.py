"""Do one rollout of an evaluation again from its logged actions, and film it."""

import argparse
import json

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=options.path, metavar="EVAL", help="a folder that `lbm eval` wrote")
    parser.add_argument("--episode", type=options.whole_number, required=True, metavar="N", help="counted from 0")
    parser.add_argument("--embodiment", metavar="E", help="where the log has several")
    parser.add_argument("--task", metavar="T", help="where the log has several, or FILE.py:CLASS for your own")
    parser.add_argument("--robot", metavar="FILE", help="for a Gymnasium environment")
    parser.add_argument("--video", type=options.path, metavar="FILE.mp4", help="film it")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.evaluation.replay import replay

    chosen = {"embodiment": arguments.embodiment, "task": arguments.task, "robot_file": arguments.robot}
    result = replay(arguments.log, arguments.episode, film=arguments.video, **chosen)
    rollout = result.rollout
    stages = result.case.stages[: result.rollout.stages]
    if arguments.json:
        report = {"succeeded": rollout.succeeded, "stages": stages, "failure": rollout.failure}
        print(json.dumps(report | {"reproduced": result.reproduced, "difference": result.difference}))
        return
    ending = "Success" if rollout.succeeded else f"Failure ({rollout.failure})"
    print(f"{ending} after {rollout.seconds:.1f} s. Stages reached: {', '.join(stages) or 'none'}.")
    differs = f"It differs from the log, by up to {result.difference:.2g}. Another CPU or version can do that."
    print("It is the logged rollout, bit for bit." if result.reproduced else differs)
