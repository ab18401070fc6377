"""Ends a job that has stopped making steps. A hung collective cannot be interrupted, and would hold its devices."""

import contextlib
import faulthandler
import sys
import threading
from collections.abc import Callable, Iterator

from lbm_jax.errors import JobError
from lbm_jax.training import hosts

_STARTING_SECONDS = 1800  # The least that restoring, compiling and the first step may take.


@contextlib.contextmanager
def watchdog(seconds: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call after each step. 0 seconds is no limit."""
    last: int | None = None
    finished = threading.Event()

    def beat(step: int) -> None:
        nonlocal last
        last = step

    def watch() -> None:
        seen, waited = None, 0
        while not finished.wait(1):  # Counting the rounds leaves out any time for which this process was suspended.
            seen, waited = last, waited + 1 if last == seen else 0
            if waited >= (max(seconds, _STARTING_SECONDS) if seen is None else seconds):
                with contextlib.suppress(OSError):
                    faulthandler.dump_traceback(sys.__stderr__ or sys.stderr)
                where = "before its first step" if seen is None else f"after step {seen}"
                hosts.abort(
                    JobError(
                        f"Training stalled for {waited} s {where}; the stacks above show where. A host, a device or "
                        "the data may be out of reach. Run the same command again, or raise --config.stall_seconds."
                    )
                )

    if seconds:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield beat
    finally:
        finished.set()
