"""Play episodes in a browser, and reject them, trim them or add instructions. The shards stay as they are."""

import argparse

from lbm_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a source or mixture, by name or file, or a dataset's folder")
    parser.add_argument(
        "--decisions",
        type=options.path,
        metavar="FILE",
        help="default: the source's `review`, or else lbm_review.json in the dataset's folder",
    )
    parser.add_argument("--port", type=options.whole_number, default=8002, help="0 takes a free one (default: 8002)")
    options.add_access(parser)


def run(arguments: argparse.Namespace) -> None:
    from lbm_jax.progress import notice
    from lbm_jax.tools.review import server
    from lbm_jax.web.server import listen, stop_on_signals

    with listen(arguments.port) as listener:
        desks = server.open_desks(arguments.target, options.access(arguments), arguments.decisions)
        for desk in desks:
            notice(" ".join([f"Decisions are saved in {desk.path}.", *desk.notes]))
        stop = stop_on_signals()
        with server.serving(listener, desks) as url:
            print(f"Open {url} in a browser. Ctrl-C ends.", flush=True)
            stop.wait()
