"""An S3-compatible server on loopback, behind a proxy that adds delay and drops connections.

It is a process of its own, so that it shares no lock with the loader. Google's XML API has the same reads and listing.
"""

import asyncio
import collections
import contextlib
import json
import logging
import random
import subprocess
import sys
import urllib.request

BUCKET = "robots"


class BucketServer:
    def __init__(self, host, port):
        self._url = f"http://{host}:{port}"
        # With keys and endpoints given, no client looks for them anywhere else.
        self.environment = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self._url,
            "AWS_ENDPOINT_URL_S3": self._url,
            "GOOGLE_BASE_URL": self._url,
            "GOOGLE_SKIP_SIGNATURE": "true",
        }
        self._request("PUT", BUCKET)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def put(self, key, content):
        self._request("PUT", f"{BUCKET}/{urllib.parse.quote(key)}", content)

    def delete(self, key):
        self._request("DELETE", f"{BUCKET}/{urllib.parse.quote(key)}")

    def degrade(self, delay=0.0, drop=0.0):
        """`drop` is the share of requests that are cut off. Returns the counts since the last call."""
        return json.loads(self._request("GET", f"degrade/{delay}/{drop}"))

    def _request(self, method, path, content=None):
        headers = {"x-amz-acl": "public-read-write", "Content-Type": "application/octet-stream"}
        request = urllib.request.Request(f"{self._url}/{path}", content, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read()


@contextlib.contextmanager
def serving(host="127.0.0.1"):
    """Another `host` is only for a network namespace of the test's own."""
    with subprocess.Popen([sys.executable, __file__, host], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield BucketServer(host, int(process.stdout.readline()))


class Proxy:
    """moto answers one request a connection."""

    def __init__(self, port):
        self._port, self._delay, self._drop, self._random = port, 0, 0, random.Random(0)
        self._waiting, self._counts = 0, dict.fromkeys(("requests", "dropped", "most_in_flight"), 0)
        self._written, self._chunks_read = collections.Counter(), collections.Counter()
        self._turns = asyncio.Semaphore(4)  # moto's threads only get in each other's way.

    async def handle(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
            request = head + await reader.readexactly(int(length or 0))
            method, target = head.decode().split()[:2]
            if "/checkpoints/" in target and method == "PUT":
                self._written[writer.get_extra_info("peername")[0]] += int(length or 0)
            elif "/checkpoints/" in target and method == "GET" and target[-1].isdigit():
                self._chunks_read[target] += 1
            writer.write(self._configure(head) if head.startswith(b"GET /degrade/") else await self._forward(request))
            await writer.drain()

    def _configure(self, head):
        self._delay, self._drop = map(float, head.split()[1].split(b"/")[2:])
        counts, self._counts = self._counts, dict.fromkeys(self._counts, 0)
        counts |= {"checkpoint_bytes_by_host": dict(self._written), "reads_by_chunk": dict(self._chunks_read)}
        self._written.clear()
        self._chunks_read.clear()
        return b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(counts).encode()

    async def _forward(self, request):
        self._counts["requests"] += 1
        self._waiting += 1
        self._counts["most_in_flight"] = max(self._counts["most_in_flight"], self._waiting)
        await asyncio.sleep(self._delay)
        async with self._turns:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            writer.write(request)
            response = await reader.read()
            writer.close()
        self._waiting -= 1
        if self._random.random() < self._drop:
            self._counts["dropped"] += 1
            head, _, body = response.partition(b"\r\n\r\n")
            return self._random.choice([b"", head + b"\r\n\r\n" + body[: len(body) // 2]])
        return response


async def main():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    proxy = await asyncio.start_server(Proxy(moto.get_host_and_port()[1]).handle, sys.argv[1], 0, backlog=1024)
    print(proxy.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the parent closes it, or dies.
    moto.stop()


if __name__ == "__main__":
    asyncio.run(main())
