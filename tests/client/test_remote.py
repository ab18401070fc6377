"""A server that stops reading or answering cannot hold the robot's program beyond its timeout."""

import concurrent.futures
import contextlib
import socket
import threading

import numpy as np
import pytest
from websockets.server import ServerProtocol

from lbm_jax import LbmError, RemotePolicy
from lbm_jax.client import wire
from tests.support.clients import description

LARGE = {"images": {"front": np.zeros((3000, 3000, 3), np.uint8)}}  # More than the sockets' buffers hold.
PATIENCE = 10  # Seconds. A call that heeds no timeout lasts until the server goes.


@contextlib.contextmanager
def frozen_server():
    """Greets its first client, and then reads nothing and accepts no other."""
    thaw = threading.Event()

    def serve():
        connection, _ = listener.accept()
        with connection:
            protocol = ServerProtocol()
            protocol.receive_data(connection.recv(2**16))
            protocol.send_response(protocol.accept(*protocol.events_received()))
            protocol.send_binary(wire.pack(description({"kind": "vector", "size": 1}, max_message_bytes=2**30)))
            connection.sendall(b"".join(protocol.data_to_send()))
            thaw.wait()

    with concurrent.futures.ThreadPoolExecutor() as threads, socket.create_server(("127.0.0.1", 0)) as listener:
        threads.submit(serve)
        try:
            yield f"ws://127.0.0.1:{listener.getsockname()[1]}", threads
        finally:
            thaw.set()


@pytest.mark.parametrize("observation", [LARGE, {}], ids=["sending", "receiving"])
def test_a_call_gives_up_and_so_does_the_one_that_connects_again(observation):
    with frozen_server() as (address, threads):
        policy = RemotePolicy(address, timeout=1)
        for _ in range(2):
            with pytest.raises(LbmError, match="does not answer within 1 s"):
                threads.submit(policy.infer, observation).result(PATIENCE)


def test_closing_ends_a_send_that_is_stuck():
    with frozen_server() as (address, threads):
        policy = RemotePolicy(address, timeout=600)
        call = threads.submit(policy.infer, LARGE)
        while not policy._connection.protocol_mutex.locked():
            assert not concurrent.futures.wait([call], 0.01).done
        threads.submit(policy.close).result(PATIENCE)
        with pytest.raises(LbmError, match="does not answer"):
            call.result(PATIENCE)
