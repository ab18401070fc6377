"""Opens a target for review, and answers its page."""

import contextlib
import dataclasses
import functools
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt

from lbm_jax.data.opening import open_target
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.curation import MAX_CHARACTERS, Decision
from lbm_jax.errors import LbmError, explain
from lbm_jax.io import storage
from lbm_jax.io.schema import Schema, validate
from lbm_jax.progress import progress_bar
from lbm_jax.tools.review.desk import Cursor, Desk, Show
from lbm_jax.web import server


class _Request(Schema):
    ask: Literal["page", "episode", "images", "decide"]
    source: NonNegativeInt
    show: Show = "all"
    at: Cursor | None = None
    place: NonNegativeInt = 0
    step: NonNegativeInt = 0
    before: Decision | None = None
    after: Decision | None = None


def open_desks(target: str, access: Access, decisions: Path | None) -> list[Desk]:
    """Opens and audits each source of `target`. `decisions` is a file to use instead of the source's review."""
    sources = open_target(target, dataclasses.replace(access, unreviewed=True, every_frame=True))
    if decisions and len({storage.absolute(source.index.split.folder) for source in sources}) > 1:
        raise LbmError(f"--decisions: a file is for one dataset, and {target} has several. Name one of its sources.")
    desks = [Desk(source, decisions) for source in sources]
    with progress_bar("Checking", len(desks)) as update:
        for done, desk in enumerate(desks, 1):
            desk.audit()
            update(done)
    return desks


def serving(listener: socket.socket, desks: Sequence[Desk]) -> contextlib.AbstractContextManager[str]:
    """Serves the review page while the context is open, and yields its address."""
    subject = "\n".join(str(desk.path) for desk in desks)
    return server.serving(listener, Path(__file__).with_name("static"), functools.partial(_attend, desks), subject)


def _attend(desks: Sequence[Desk], link: server.Link) -> None:
    """Sends a page the sources' descriptions, and then answers its requests in order."""
    link.send({"sources": [desk.describe() for desk in desks], "characters": MAX_CHARACTERS})
    for message in link:
        try:
            reply = {"answer": _answer(desks, validate("Refused", _Request, message))}
        except (LbmError, OSError) as error:
            reply = {"error": (explain(error) or (0, ""))[1]}
        link.send(reply)


def _answer(desks: Sequence[Desk], request: _Request) -> Any:
    if request.source >= len(desks):
        raise LbmError("The page asks for a source that the server does not have. Reload it.")
    desk = desks[request.source]
    if request.ask == "page":
        return desk.page(request.show, request.at)
    if request.ask == "episode":
        return desk.episode(request.place)
    if request.ask == "images":
        return desk.images(request.place, request.step)
    if not (request.before and request.after):
        raise LbmError("A decision needs 'before' and 'after'. Reload the page.")
    return desk.decide(request.before, request.after)
