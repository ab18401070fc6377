"""Record scripted demonstrations on a simulated robot, as RLDS."""

import argparse
import dataclasses
import json

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--embodiment", required=True, metavar="E", help="atlas, atlas_mts, ramen or solo")
    parser.add_argument(
        "--task", required=True, metavar="T", help="a built-in one, such as pick_place, or FILE.py:CLASS"
    )
    parser.add_argument(
        "--episodes", type=options.count, required=True, metavar="N", help="successful episodes to keep"
    )
    parser.add_argument(
        "--out", type=options.path, required=True, metavar="DIR", help="a new folder, or one to continue"
    )
    parser.add_argument(
        "--seed", type=options.whole_number, default=0, metavar="S", help="chooses the scenes (default: 0)"
    )
    options.add_disturb(parser)
    late = "the expert notices a knock up to this late, as a policy does (default: 0)"
    parser.add_argument("--reaction", type=options.between(0, 5), default=0, metavar="SECONDS", help=late)
    noise = "the hands and torso stray about this far from the expert's commands (default: 0)"
    parser.add_argument("--jostle", type=options.between(0, 0.05), default=0, metavar="METRES", help=noise)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.sim.recording import record

    how = {key: getattr(arguments, key) for key in ("seed", "disturb", "reaction", "jostle")}
    recorded = record(arguments.embodiment, arguments.task, arguments.episodes, arguments.out, **how)
    summary = f"{arguments.out} holds {recorded.episodes} episodes, from {recorded.attempts} attempts."
    print(json.dumps(dataclasses.asdict(recorded)) if arguments.json else summary)
