"""Serves one page's static files on loopback, and a websocket that only that page can open."""

import base64
import contextlib
import json
import logging
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from lbm_jax.errors import LbmError, explain

MAX_MESSAGE_BYTES = 2**20

_SHARED = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
# Any port, since a tunnel may change it. Another name would be that of a site which resolves to this machine.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Connection": "close",
}
UNHEARD = logging.Logger("websockets")  # It would print a traceback for every client that vanishes.
UNHEARD.disabled = True


class Link:
    """One tab. Messages are JSON objects, and `link.js` is the other end."""

    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection

    def send(self, message: Mapping[str, Any]) -> None:
        self._connection.send(json.dumps(message, allow_nan=False))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """It ends when the tab closes."""
        for text in self._connection:
            try:
                message = json.loads(text)
            except (ValueError, RecursionError):
                message = None
            if not isinstance(message, dict):
                raise LbmError("The page sent something that is no JSON object. Reload it.")
            yield message


def picture_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def listen(port: int) -> socket.socket:
    """Call it before slow work, so that a taken port is named at once."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise LbmError(f"--port: cannot listen on {port} ({cause}). Name another, or 0 for a free one.") from None


@contextlib.contextmanager
def serving(listener: socket.socket, folder: Path, attend: Callable[[Link], None]) -> Iterator[str]:
    """Yields the address of `folder`'s index.html. `attend` runs in a thread for each tab.

    If it raises, the tab gets `{"fatal": why}` and is disconnected.
    """
    files = {f"/{each.name}": each for place in (_SHARED, folder) for each in place.iterdir() if each.suffix in _TYPES}
    files["/"] = files["/index.html"]

    def answer(_: ServerConnection, request: Request) -> Response | None:
        path = request.path.partition("?")[0]
        if not _is_own(request.headers, needs_origin=path == "/socket"):
            return _response(403, "Forbidden", b"Only this server's own page may ask. Open it as localhost.\n")
        if path in files:
            return _response(200, "OK", files[path].read_bytes(), _TYPES[files[path].suffix])
        return None if path == "/socket" else _response(404, "Not Found", b"There is no such page.\n")

    def handle(connection: ServerConnection) -> None:
        link = Link(connection)
        with contextlib.suppress(ConnectionClosed):
            try:
                attend(link)
            except ConnectionClosed:
                raise
            except Exception as error:
                if not (explained := explain(error)):
                    logging.getLogger("lbm_jax").exception("A page's request failed.")
                link.send({"fatal": explained[1] if explained else f"{type(error).__name__}: {error}"})

    options: Any = {"compression": None, "max_size": MAX_MESSAGE_BYTES, "close_timeout": 1, "logger": UNHEARD}
    with serve(handle, sock=listener, process_request=answer, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://localhost:{listener.getsockname()[1]}/"


def stop_on_signals() -> threading.Event:
    """Ctrl-C and SIGTERM then set it, and interrupt nothing."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def _is_own(headers: Headers, needs_origin: bool) -> bool:
    host, origins = ",".join(headers.get_all("Host")), headers.get_all("Origin")
    return (
        bool(_OWN_HOST.fullmatch(host))
        and (origins == [f"http://{host}"] or not (origins or needs_origin))
        and set(headers.get_all("Sec-Fetch-Site")) <= {"same-origin", "none"}
    )


def _response(status: int, reason: str, body: bytes, kind: str = "text/plain") -> Response:
    about = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
    return Response(status, reason, Headers(_HEADERS | about), body)
