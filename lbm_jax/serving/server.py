"""A websocket server that speaks openpi's protocol. One thread computes, so the rest stays responsive."""

import asyncio
import contextlib
import dataclasses
import hmac
import ipaddress
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from lbm_jax.client import wire
from lbm_jax.client.remote import KEY_VARIABLE
from lbm_jax.errors import LbmError
from lbm_jax.progress import notice
from lbm_jax.serving.service import Record, Service
from lbm_jax.web.server import UNHEARD

MAX_CLIENTS = 64

_MESSAGE_CHARACTERS = 500


@dataclasses.dataclass(frozen=True)
class Settings:
    host: str
    port: int
    api_key: str
    open_to_all: bool
    max_message_bytes: int
    max_queue: int  # Requests that wait or run.


def listen(settings: Settings) -> socket.socket:
    """Opens the listening socket. It refuses an address that others can reach, unless it has a key or `open_to_all`."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host or "0.0.0.0", settings.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_key or settings.open_to_all):
            raise LbmError(f"--host: others can reach {settings.host}. Set {KEY_VARIABLE}, or pass --no-key.")
        return socket.create_server(address, family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LbmError(
            f"Cannot listen on {settings.host}:{settings.port} ({cause}). Change --host or --port."
        ) from None


class Server:
    """Serves one `Service` to many clients. `log` gives each connection a function that records its requests."""

    def __init__(
        self,
        service: Service,
        settings: Settings,
        log: Callable[[], contextlib.AbstractContextManager[Record | None]],
    ) -> None:
        self._service = service
        self._settings = settings
        self._log = log
        self._greeting = wire.pack(service.description | {"max_message_bytes": settings.max_message_bytes})
        self._thread = ThreadPoolExecutor(1)
        self._ready = asyncio.Event()
        self._queued = 0
        self._clients = 0

    async def run(self, listener: socket.socket, on_ready: Callable[[], None], stop: asyncio.Event) -> None:
        """Warms the policy up, calls `on_ready`, and serves until `stop` is set.

        Clients that connect while it compiles wait for their first message.
        """
        with self._thread:
            async with serve(
                self._attend,
                sock=listener,
                process_request=self._admit,
                compression=None,
                max_size=self._settings.max_message_bytes,
                max_queue=1,
                close_timeout=1,
                logger=UNHEARD,
            ):
                try:
                    await asyncio.wrap_future(self._thread.submit(self._service.warm_up))
                finally:
                    self._ready.set()
                on_ready()
                await stop.wait()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            ready = self._ready.is_set()
            return connection.respond(*((HTTPStatus.OK, "OK\n") if ready else (503, "Compiling\n")))
        given = "".join(request.headers.get_all("Authorization"))
        key = self._settings.api_key
        if key and not hmac.compare_digest(given.encode(errors="surrogateescape"), f"Api-Key {key}".encode()):
            return connection.respond(401, f"The API key is missing or wrong. Give the server's {KEY_VARIABLE}.\n")
        if not key and "Origin" in request.headers:  # Any web page could otherwise reach a port on loopback.
            return connection.respond(403, f"A client that sends an Origin needs a key. Set {KEY_VARIABLE}.\n")
        if self._clients >= MAX_CLIENTS:
            return connection.respond(503, f"The server has {MAX_CLIENTS} clients already. Try again later.\n")
        return None

    async def _attend(self, connection: ServerConnection) -> None:
        self._clients += 1
        try:
            with contextlib.suppress(ConnectionClosed), self._log() as record:
                await self._ready.wait()
                await connection.send(self._greeting)
                async for message in connection:
                    await connection.send(await self._answer(message, record))
        finally:
            self._clients -= 1

    async def _answer(self, message: bytes | str, record: Record | None) -> bytes | str:
        """Returns the packed answer to a request, or text for a refusal. The connection stays open either way."""
        if isinstance(message, str):
            return "The message is text. Send msgpack in a binary frame."
        if self._queued >= self._settings.max_queue:
            return f"The server is busy with {self._queued} requests. Try again, or raise its --max-queue."
        self._queued += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(self._service.answer, message, record))
        except LbmError as error:
            return str(error)[:_MESSAGE_CHARACTERS]
        except Exception as error:  # One request must not end the others' service.
            notice(text := f"The request failed: {type(error).__name__}: {error}"[:_MESSAGE_CHARACTERS])
            return text
        finally:
            self._queued -= 1
