"""Work spread over processes, with results in order and few of them in memory."""

import collections
import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_numbers() -> list[int]:
    """Returns the CPU cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Returns the number of CPU cores that this process may run on."""
    return len(core_numbers())


def keep_to_cores(part: int, parts: int) -> None:
    """Pins this process to the share `part` of `parts` equal shares of its cores.

    Call it before any thread starts, since libraries size their pools by the cores that they find.
    """
    if hasattr(os, "sched_getaffinity") and len(cores := core_numbers()) >= parts:
        os.sched_setaffinity(0, cores[part * len(cores) // parts : (part + 1) * len(cores) // parts])


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Maps `function` over `items` in worker processes, in order and at most two items a worker ahead.

    With fewer than two workers it runs in this process. Close the generator when done.
    """
    if workers < 2:
        yield from map(function, items)
        return
    context = multiprocessing.get_context("spawn")  # Forking a process that has started JAX can deadlock.
    pool = concurrent.futures.ProcessPoolExecutor(workers, context, follow_parent)
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    try:
        for item in items:
            if len(pending) == 2 * workers:
                yield pending.popleft().result()
            pending.append(pool.submit(function, item))
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def without_main_script() -> Iterator[None]:
    """Keeps workers that start meanwhile from running the user's script again, which need not have a main guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def follow_parent() -> None:
    """Makes a worker leave Ctrl-C to its parent, and end with it even if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
