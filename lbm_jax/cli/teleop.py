"""Drive a robot from a headset or a keyboard, record demonstrations, and correct a policy."""

import argparse
import dataclasses

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--embodiment", required=True, metavar="E", help="atlas, atlas_mts, ramen or solo; with --rig, also a file"
    )
    robot = parser.add_mutually_exclusive_group(required=True)
    robot.add_argument("--task", metavar="T", help="a simulated one, such as pick_place, or FILE.py:CLASS")
    robot.add_argument("--rig", metavar="FILE.py:CLASS", help="a real robot, as a subclass of lbm_jax.Rig")
    parser.add_argument(
        "--out", type=options.path, required=True, metavar="DIR", help="a new folder, or one to continue"
    )
    parser.add_argument(
        "--policy", metavar="RUN", help=f"it drives until you take over: {options.RUN_HELP}, or ws://..."
    )
    parser.add_argument("--instruction", metavar="TEXT", help="default: the task's or the rig's own")
    parser.add_argument(
        "--grip", type=options.between(0.1, 1.5), default=1.0, metavar="SHARE", help="of a full press (default: 1)"
    )
    parser.add_argument(
        "--seed", type=options.whole_number, default=0, metavar="S", help="chooses the task's scenes (default: 0)"
    )
    parser.add_argument("--port", type=options.whole_number, default=8001, help="0 takes a free one (default: 8001)")


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.progress import notice
    from lbm_jax.tools.teleop import server
    from lbm_jax.web.server import listen, stop_on_signals

    setup = server.Setup(**{each.name: getattr(arguments, each.name) for each in dataclasses.fields(server.Setup)})
    with listen(arguments.port) as listener, server.open_session(setup) as session:
        stop = stop_on_signals()
        with server.serving(listener, session) as url:
            print(f"Open {url} in a browser. Ctrl-C ends.", flush=True)
            try:
                session.run(stop)
            finally:
                if session.take and session.take.seconds:
                    notice(f"The last {session.take.seconds:.0f} s were not kept.")
