"""Serve a policy over a websocket, to this project's client or to openpi's."""

import argparse
import contextlib
import os
import signal
from typing import Any

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=options.RUN_HELP)
    options.add_step(parser)
    options.add_code(parser)
    parser.add_argument("--embodiment", metavar="E", help="default: the policy's own, if it has one")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs LBM_API_KEY (default: 127.0.0.1)")
    parser.add_argument("--port", type=options.whole_number, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--no-key", action="store_true", help="let anyone who can reach --host connect")
    parser.add_argument("--robot", metavar="FILE", help="take the limits and the client's keys from this file")
    parser.add_argument("--prompt", metavar="TEXT", help="the instruction for requests that have none")
    parser.add_argument("--euler-steps", type=options.count, metavar="N", help="default: the policy's own")
    parser.add_argument("--log", type=options.path, metavar="DIR", help="record every request there, as RLDS")
    parser.add_argument("--max-message-mb", type=options.count, default=32, metavar="N", help="default: 32")
    parser.add_argument("--max-queue", type=options.count, default=16, metavar="N", help="of requests (default: 16)")


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from lbm_jax.client.remote import KEY_VARIABLE
    from lbm_jax.policy.loading import at_step
    from lbm_jax.policy.opening import open_policy
    from lbm_jax.serving import server
    from lbm_jax.serving.service import Service

    key = os.environ.get(KEY_VARIABLE, "")
    limits = (arguments.max_message_mb * 2**20, arguments.max_queue)
    settings = server.Settings(arguments.host, arguments.port, key, arguments.no_key, *limits)
    with server.listen(settings) as listener, contextlib.ExitStack() as stack:
        policy = open_policy(at_step(arguments.run, arguments.step), arguments.euler_steps, arguments.code)
        service = Service(policy, arguments.embodiment, robot_file=arguments.robot, prompt=arguments.prompt)
        codec = policy.manifest.codec
        log: Any = contextlib.nullcontext
        if arguments.log:
            from lbm_jax.serving.request_log import RequestLog

            log = stack.enter_context(contextlib.closing(RequestLog(arguments.log, service.robot, codec))).connection
        host, port = listener.getsockname()[:2]
        ready = f"Serving {service.robot.name} on ws://{f'[{host}]' if ':' in host else host}:{port}"

        stop = asyncio.Event()

        def on_ready() -> None:  # Until now a signal just ends the process, which has nothing to save.
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            print(ready, flush=True)

        asyncio.run(server.Server(service, settings, log).run(listener, on_ready, stop))
