"""Serves one page's static files and its websocket on loopback, to those who have the printed address.

The address has a token, which is new at each start. The page that it opens has a ticket, the first part of each path
that it asks for. A server of the same user, port and subject has the same ticket, so an open tab outlives a restart.
"""

import base64
import contextlib
import hmac
import json
import logging
import os
import re
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from lbm_jax.errors import LbmError, explain

MAX_MESSAGE_BYTES = 2**20

_BEAT_SECONDS = 1
_SECRET_BYTES = 32
_SHARED = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
# Any port, since a tunnel may change it. Another name would be that of a site which resolves to this machine.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Connection": "close",
}
UNHEARD = logging.Logger("websockets")  # It would print a traceback for every client that vanishes.
UNHEARD.disabled = True


class Link:
    """Connects to one browser tab. Messages are JSON objects, and `link.js` is the other end."""

    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection

    def send(self, message: Mapping[str, Any]) -> None:
        """Sends a message to the tab as JSON."""
        self._connection.send(json.dumps(message, allow_nan=False))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields the tab's messages until it closes."""
        for text in self._connection:
            try:
                message = json.loads(text)
            except (ValueError, RecursionError):
                message = None
            if not isinstance(message, dict):
                raise LbmError("The page sent something that is no JSON object. Reload it.")
            yield message


def image_url(jpeg: bytes) -> str:
    """Returns a JPEG image as a data URL."""
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def listen(port: int) -> socket.socket:
    """Opens a listening socket on loopback. Call it before slow work, so that a taken port is reported at once."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise LbmError(f"--port: cannot listen on {port} ({cause}). Name another, or 0 for a free one.") from None


@contextlib.contextmanager
def serving(listener: socket.socket, folder: Path, attend: Callable[[Link], None], subject: str) -> Iterator[str]:
    """Serves `folder`'s index.html, and yields its address. `attend` runs in a thread for each tab.

    If it raises, the tab gets `{"fatal": why}` and is disconnected. `subject` names the data that the page works on.
    """
    port = listener.getsockname()[1]
    token = secrets.token_hex(16)
    ticket = _signature(_users_secret(), json.dumps([port, folder.parent.name, subject]))
    files = {each.name: each for place in (_SHARED, folder) for each in place.iterdir() if each.suffix in _TYPES}
    files[""] = files["index.html"]

    def answer(_: ServerConnection, request: Request) -> Response | None:
        path, _mark, query = request.path.partition("?")
        prefix, _slash, name = path.rpartition("/")
        given = dict(parse_qsl(query))
        if not _is_own(request.headers, needs_origin=name == "socket"):
            return _response(403, "Forbidden", "Only this server's own page may ask. Open it as localhost.\n")
        if not (_matches(given.get("token", ""), token) or _matches(prefix, f"/{ticket}")):
            refusal = _response(403, "Forbidden", "Open the whole address that the command printed, with its token.\n")
            # A tab asks for this before it shows its ticket again, since anyone may have taken the port meanwhile.
            refusal.headers["Proof"] = _signature(ticket.encode(), given.get("challenge", ""))
            return refusal
        if name in files:
            text = files[name].read_text(encoding="utf-8").replace("%TICKET%", ticket)
            return _response(200, "OK", text, _TYPES[files[name].suffix])
        if name == "token":
            return _response(200, "OK", token)
        return None if name == "socket" else _response(404, "Not Found", "There is no such page.\n")

    def handle(connection: ServerConnection) -> None:
        if connection.request and connection.request.path.endswith("?beat"):
            threading.Thread(target=_beat, args=[connection], daemon=True).start()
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
        yield f"http://localhost:{port}/?token={token}"


def stop_on_signals() -> threading.Event:
    """Returns an event that Ctrl-C and SIGTERM set from now on, in place of interrupting the program."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def _beat(connection: ServerConnection) -> None:
    """Sends empty messages, by which a page tells a dead link from a slow answer. Scripts cannot see pings."""
    with contextlib.suppress(ConnectionClosed):
        while True:
            connection.send("")
            time.sleep(_BEAT_SECONDS)


def _users_secret() -> bytes:
    """Reads or makes the secret behind the tickets. It is not in the cache, which a team may share."""
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "lbm_jax", "page_secret")
    new = secrets.token_bytes(_SECRET_BYTES)
    with contextlib.suppress(OSError):  # With a read-only home, a tab needs the new address after a restart.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        if len(stored := path.read_bytes()) == _SECRET_BYTES:
            return stored
        path.write_bytes(new)
    return new


def _signature(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(errors="replace"), "sha256").hexdigest()


def _matches(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())


def _is_own(headers: Headers, needs_origin: bool) -> bool:
    host = ",".join(headers.get_all("Host"))
    origins = headers.get_all("Origin")
    return (
        bool(_OWN_HOST.fullmatch(host))
        and (origins == [f"http://{host}"] or not (origins or needs_origin))
        and set(headers.get_all("Sec-Fetch-Site")) <= {"same-origin", "none"}
    )


def _response(status: int, reason: str, text: str, kind: str = "text/plain") -> Response:
    body = text.encode()
    about = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
    return Response(status, reason, Headers(_HEADERS | about), body)
