"""A policy that `lbm serve` runs elsewhere."""

from __future__ import annotations

import contextlib
import os
import threading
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


class RemotePolicy:
    """It has `describe` and `infer`, as `Policy` does. After a failure, the next call connects again.

    `address` is `ws://HOST:PORT` or `wss://...`. `api_key` defaults to LBM_API_KEY. `timeout` is in seconds.
    """

    def __init__(self, address: str, *, api_key: str | None = None, timeout: float = 10.0) -> None:
        self._address, self._timeout, key = address, timeout, api_key or os.environ.get(KEY_VARIABLE)
        self._headers = {"Authorization": f"Api-Key {key}"} if key else {}
        self._connection: ClientConnection | None = None
        self._closing, self._lock = contextlib.ExitStack(), threading.Lock()
        self._description: dict[str, Any] = {}
        with self._explaining():
            self._connect()

    def describe(self, embodiment: str | None = None) -> dict[str, Any]:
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
        self.describe(embodiment)
        message = wire.pack({**observation, "seed": seed, "prefix": prefix})
        if len(message) > (most := self._description["max_message_bytes"]):
            raise LbmError(f"The observation has {len(message):,} bytes, and the server takes {most:,}. Resize it.")
        with self._lock, self._explaining():
            connection = self._connection or self._connect()
            connection.send(message)
            answer = connection.recv(self._timeout)
        if isinstance(answer, str):
            raise LbmError(f"{self._address}: {answer}")
        result = wire.unpack(answer)
        return result | {"actions": np.array(result["actions"])}

    def close(self) -> None:
        self._connection = None
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> ClientConnection:
        options: Any = {"compression": None, "max_size": None, "open_timeout": self._timeout, "close_timeout": 0.1}
        connection = self._closing.enter_context(
            connect(self._address, additional_headers=self._headers, proxy=None, **options)
        )
        first = connection.recv(self._timeout)
        description = wire.unpack(first) if isinstance(first, bytes) else None
        if not isinstance(description, dict) or "embodiment" not in description:
            raise LbmError(f"{self._address} does not describe a robot. Start the server with `lbm serve`.")
        if any(description[key] != self._description.get(key, description[key]) for key in _FIXED):
            raise LbmError(f"{self._address} now serves another robot than before. Start this program again.")
        self._connection, self._description = connection, description
        return connection

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """The connection goes with any failure: an answer that came late would be taken for the next one."""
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
                raise LbmError(f"{self._address} does not answer ({str(error)[:120]}). {remedy}") from None
            raise
