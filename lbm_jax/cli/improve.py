"""Improve a run's policy by practice, in simulation or from recordings. The same command resumes."""

import argparse
import json
import os

from lbm_jax.cli import options
from lbm_jax.cli.tables import print_table
from lbm_jax.errors import LbmError

_SIMULATION_ONLY = "robot", "embodiment", "task", "rounds", "episodes", "execute_steps", "disturb", "workers"
_REQUEST = "step", "embodiment", "task", "success", "episodes", "execute_steps", "disturb", "demonstrations", "seed"
_ROUNDS = 3
_MAX_SEED = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the --workdir of `lbm train` or `lbm finetune`")
    parser.add_argument("--workdir", type=options.path, required=True, metavar="DIR", help="for the rounds and policy")
    options.add_step(parser)
    options.add_code(parser)
    share = "their share of the training samples (default: 0.25)"
    parser.add_argument("--demonstrations", type=options.between(0.01, 0.99), metavar="SHARE", help=share)
    parser.add_argument("--seed", type=options.whole_number, metavar="S", help="of starts and training (default: 0)")
    options.add_json(parser)
    options.accept_overrides(parser)
    group = parser.add_argument_group("in simulation")
    group.add_argument("--rounds", type=options.count, metavar="N", help=f"default: {_ROUNDS}")
    group.add_argument("--episodes", type=options.count, metavar="N", help="a policy, task and round (default: 200)")
    group.add_argument("--embodiment", metavar="E", help="default: every robot in the run's own data")
    group.add_argument("--task", metavar="T", help="a name or FILE.py:CLASS (default: every one that it trained on)")
    group.add_argument("--robot", metavar="FILE", help="practise in the Gymnasium environments that this file maps")
    group.add_argument("--execute-steps", type=options.count, metavar="N", help="of each chunk (default: half)")
    options.add_disturb(group)
    group.add_argument("--workers", type=options.count, metavar="N", help="processes that simulate (default: by cores)")
    group = parser.add_argument_group("from recordings")
    sources = "a source of rollouts with a success mark, in place of a simulator"
    group.add_argument("--recordings", action="append", default=[], metavar="SOURCE", help=sources)
    group.add_argument("--success", metavar="KEY", help="the mark's feature (default: episode_metadata/success)")
    options.add_access(parser)


def run(arguments: argparse.Namespace) -> None:
    for key in _SIMULATION_ONLY if arguments.recordings else ():
        if getattr(arguments, key):
            raise LbmError(f"--{key.replace('_', '-')} does not go with --recordings. Remove one.")
    if arguments.success and not arguments.recordings:
        raise LbmError("--success needs --recordings. Add that.")
    from lbm_jax.evaluation.closed_loop import Effort
    from lbm_jax.practice import rounds
    from lbm_jax.practice.record import HEADINGS, Request

    for key, most in (("rounds", rounds.MAX_ROUNDS), ("seed", _MAX_SEED)):
        if (getattr(arguments, key) or 0) > most:
            raise LbmError(f"--{key} is too large. Give at most {most:,}.")
    given = {key: value for key in _REQUEST if (value := getattr(arguments, key)) is not None}
    robot = arguments.robot and _absolute(arguments.robot)
    recordings = tuple(map(_absolute, arguments.recordings))
    request = Request(robot=robot, recordings=recordings, config=arguments.overrides, **given)
    workdir = arguments.workdir.absolute()
    effort = Effort(request.episodes, min(request.episodes, 32), arguments.workers)
    access = options.access(arguments)
    record = rounds.improve(
        arguments.run, workdir, request, arguments.rounds or _ROUNDS, effort, access, arguments.code
    )

    last = rounds.round_folder(workdir, record.rounds[-1].number)
    places = {"policy": workdir / "policy", "last_policy": last / "policy", "experience": last / rounds.EXPERIENCE_FILE}
    if arguments.json:
        results = [each.model_dump(mode="json") for each in record.rounds]
        print(json.dumps({"rounds": results} | {name: str(path) for name, path in places.items()}))
        return
    if recordings:
        result = record.rounds[-1]
        print(f"The recordings succeed in {result.kept}. The value explains {result.value_explains:.0%} of that.")
        print(f"New policy, untested: {places['last_policy']}")
        print(f"Try it against {places['policy']} on the robot with `lbm compare`, before you use it.")
    else:
        print_table(HEADINGS, (each.cells() for each in record.rounds))
        print(f"Policy: {places['policy']}, from round {record.best_round}")
    print(f"Rollouts with their progress, for `lbm data review`: {places['experience']}")


def _absolute(name: str) -> str:
    """Returns a file's absolute path, so that a resume from another folder matches. A built-in name stays."""
    return os.path.abspath(name) if os.path.isfile(name) else name
