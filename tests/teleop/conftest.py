import contextlib
import threading

import pytest

from lbm_jax.tools.teleop import server
from lbm_jax.web.server import listen
from tests.support import operators, toy_rig


@pytest.fixture
def opened_session(tmp_path):
    """Opens a session on the folder `démos 1`. Nothing runs its loop."""
    with contextlib.ExitStack() as stack:

        def open_one(embodiment="atlas", toy=None, **setup):
            robot = {"rig": f"{toy_rig.__file__}:{toy}"} if toy else {"task": "pick_place"}
            setup = {"out": tmp_path / "démos 1"} | robot | setup
            return stack.enter_context(server.open_session(server.Setup(embodiment, **setup)))

        yield open_one


@pytest.fixture
def creeping(monkeypatch):
    """`policy=NAME` then gives a scripted policy for that embodiment."""
    monkeypatch.setattr(server, "open_policy", operators.Creeping)


@pytest.fixture
def served(opened_session):
    """Returns a running session and its page's address."""
    with contextlib.ExitStack() as stack:

        def serve(*arguments, **setup):
            session, stop = opened_session(*arguments, **setup), threading.Event()
            url = stack.enter_context(server.serving(stack.enter_context(listen(0)), session))
            loop = threading.Thread(target=session.run, args=[stop])
            loop.start()
            stack.callback(loop.join)
            stack.callback(stop.set)
            return session, url

        yield serve
