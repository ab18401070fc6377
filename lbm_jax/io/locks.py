"""A lock in a bucket, which has no way to know that its holder died.

The holder keeps rewriting one object. Whoever sees it unchanged for `EXPIRY_SECONDS` may take it over, by a write that
only one can win. No clocks are compared.
"""

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from lbm_jax.errors import LbmError
from lbm_jax.io import buckets
from lbm_jax.io.buckets import BucketPath
from lbm_jax.progress import notice

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0


class Held(Exception):
    """Signals that a living process holds the lease."""


@contextlib.contextmanager
def leased(path: BucketPath, *, wait: bool = False) -> Iterator[Callable[[], bool]]:
    """Holds the lease at `path`, and yields a function that tells whether this process still has it.

    A process that was frozen or cut off for too long has lost it. Without `wait`, a living holder raises `Held`.
    """
    token = f"{socket.gethostname()} {uuid.uuid4().hex}\n".encode()

    def write(version: Any) -> None:
        buckets.replace(path, token + uuid.uuid4().hex.encode(), version)

    def own_version() -> Any:
        found = buckets.read_versioned(path)
        return found[1] if found and found[0].startswith(token) else None

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(LbmError, FileNotFoundError):  # The next round tries again.
                if version := own_version():
                    write(version)

    while not own_version():  # Only reading tells: a write whose answer was lost is repeated, and then refused.
        write(_vacant_version(path, wait))
    released = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lambda: bool(own_version())
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(LbmError):  # It expires by itself.
            if own_version():
                buckets.delete([path])


def _vacant_version(path: BucketPath, wait: bool) -> Any:
    seen = buckets.read_versioned(path)
    since = time.monotonic()
    if seen:
        notice(f"{path} is held. Waiting to see whether its holder is alive.")
    while seen and time.monotonic() < since + EXPIRY_SECONDS:
        time.sleep(RENEWAL_SECONDS / 5)
        if (now := buckets.read_versioned(path)) != seen:
            if now and not wait:
                raise Held
            seen = now
            since = time.monotonic()
    return seen[1] if seen else None
