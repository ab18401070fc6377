"""A policy that `lbm serve` runs elsewhere."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from websockets import exceptions
from websockets.sync.client import ClientConnection, connect

from lbm_jax.client import wire
from lbm_jax.errors import LbmError

if TYPE_CHECKING:
    from jaxtyping import Float

KEY_VARIABLE = "LBM_API_KEY"
SCHEMES = "ws://", "wss://"

_FIXED = "embodiment", "rate_hz", "chunk_steps", "history_steps", "state", "action"
_CLOSE_SECONDS = 0.1


class RemotePolicy:
    """Calls a policy server, with `Policy`'s `describe` and `infer`. After a failure, the next call reconnects.

    `address` is `ws://HOST:PORT` or `wss://...`. `api_key` defaults to LBM_API_KEY. `timeout` is the seconds that a
    whole call may take: connecting, sending and receiving.
    """

    def __init__(self, address: str, *, api_key: str | None = None, timeout: float = 10.0) -> None:
        self._address = address
        self._timeout = timeout
        key = api_key or os.environ.get(KEY_VARIABLE)
        self._headers = {"Authorization": f"Api-Key {key}"} if key else {}
        self._connection: ClientConnection | None = None
        self._closing = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._description: dict[str, Any] = {}
        with self._explaining():
            self._connect(time.monotonic() + timeout)

    def describe(self, embodiment: str | None = None) -> dict[str, Any]:
        """Returns the server's description of its robot, which must be `embodiment` if that is given."""
        if embodiment not in (None, served := self._description["embodiment"]):
            raise LbmError(f"{self._address} serves '{served}', not '{embodiment}'. Start it with that --embodiment.")
        return self._description

    def infer(
        self,
        observation: Mapping[str, Any],
        embodiment: str | None = None,
        seed: int = 0,
        *,
        prefix: Float[np.ndarray, "committed action"] | None = None,
    ) -> dict[str, Any]:
        """Returns the server's action chunk under the key `actions`, as `Policy.infer` does, with no limits applied."""
        deadline = time.monotonic() + self._timeout
        self.describe(embodiment)
        # The chunk is `Policy.infer`'s own. The executor limits it, once it is at the robot's pace.
        message = wire.pack({**observation, "seed": seed, "prefix": prefix, "raw": True})
        if len(message) > (most := self._description["max_message_bytes"]):
            raise LbmError(f"The observation has {len(message):,} bytes, and the server takes {most:,}. Resize it.")
        if not self._lock.acquire(timeout=_seconds_until(deadline)):
            raise LbmError(f"{self._address} does not answer another thread's request. Give each its own RemotePolicy.")
        try:
            with self._explaining():
                connection = self._connection or self._connect(deadline)
                with _cut_off_at(deadline, connection):
                    connection.send(message)
                answer = connection.recv(_seconds_until(deadline))
        finally:
            self._lock.release()
        if isinstance(answer, str):
            raise LbmError(f"{self._address}: {answer}")
        result = wire.unpack(answer)
        return result | {"actions": np.array(result["actions"])}

    def close(self) -> None:
        """Closes the connection. A later `infer` opens a new one."""
        connection = self._connection
        self._connection = None
        if connection:  # Closing sends a frame, and waits for any send that another thread has under way.
            with contextlib.suppress(TimeoutError), _cut_off_at(time.monotonic() + _CLOSE_SECONDS, connection):
                self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, deadline: float) -> ClientConnection:
        opening = connect(
            self._address,
            additional_headers=self._headers,
            proxy=None,
            compression=None,
            max_size=None,
            open_timeout=_seconds_until(deadline),
            close_timeout=_CLOSE_SECONDS,
        )
        connection = self._connection = self._closing.enter_context(opening)
        first = connection.recv(_seconds_until(deadline))
        description = wire.unpack(first) if isinstance(first, bytes) else None
        if not isinstance(description, dict) or "embodiment" not in description:
            raise LbmError(f"{self._address} does not describe a robot. Start the server with `lbm serve`.")
        if any(description[key] != self._description.get(key, description[key]) for key in _FIXED):
            raise LbmError(f"{self._address} now serves another robot than before. Start this program again.")
        self._description = description
        return connection

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns network failures into `LbmError`.

        Any failure closes the connection, since an answer that came late would be taken for the next one.
        """
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, exceptions.InvalidStatus):
                raise LbmError(
                    f"{self._address}: {error.response.body[:200].decode(errors='replace').strip()}"
                ) from None
            if isinstance(error, OSError | exceptions.WebSocketException):
                remedy = "Check the address, as ws://HOST:PORT, and that `lbm serve` is ready."
                cause = f"within {self._timeout:g} s" if isinstance(error, TimeoutError) else f"({str(error)[:120]})"
                raise LbmError(f"{self._address} does not answer {cause}. {remedy}") from None
            raise


def _seconds_until(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


@contextlib.contextmanager
def _cut_off_at(deadline: float, connection: ClientConnection) -> Iterator[None]:
    """Raises TimeoutError at the deadline. A send has no timeout, and only shutting its socket down ends it."""
    expired = threading.Event()

    def cut_off() -> None:
        expired.set()
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(_seconds_until(deadline), cut_off)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if expired.is_set():
            raise TimeoutError
