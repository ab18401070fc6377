"""Serves a folder as a read-only S3 bucket on loopback, with a delay. Unlike moto, it costs almost no CPU time."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path
from xml.sax.saxutils import escape

BUCKET = "robots"


@contextlib.contextmanager
def serving(folder, delay):
    """Yields the environment that points a client at the server, and a function that reads the server's counters."""
    command = [sys.executable, __file__, str(folder), str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        url = f"http://127.0.0.1:{int(process.stdout.readline())}"
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        yield keys | {"AWS_ENDPOINT_URL": url}, lambda: json.load(opener.open(f"{url}/counters"))


class Server:
    def __init__(self, folder, delay):
        self._folder = folder
        self._delay = delay
        self._counters = {"requests": 0, "bytes": 0}

    async def handle(self, reader, writer):
        with (
            contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError),
            contextlib.closing(writer),
        ):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
                method, target, _ = first.split()
                await self._answer(writer, method, target, dict(line.lower().split(": ", 1) for line in lines if line))
                await writer.drain()

    async def _answer(self, writer, method, target, headers):
        if target == "/counters":
            return _send(writer, "200 OK", json.dumps(self._counters | {"cpu_seconds": time.process_time()}))
        self._counters["requests"] += 1
        await asyncio.sleep(self._delay)
        url = urllib.parse.urlsplit(target)
        if url.query:
            return _send(writer, "200 OK", self._listing(dict(urllib.parse.parse_qsl(url.query)).get("prefix", "")))
        path = self._folder / urllib.parse.unquote(url.path).removeprefix(f"/{BUCKET}/")
        if not path.is_file():
            return _send(writer, "404 Not Found", "")
        size = path.stat().st_size
        start, last = map(int, headers.get("range", f"bytes=0-{size}").removeprefix("bytes=").split("-"))
        length = min(last + 1, size) - start
        writer.write(
            f"HTTP/1.1 {'206 Partial Content' if 'range' in headers else '200 OK'}\r\nContent-Length: {length}\r\n"
            f"Content-Range: bytes {start}-{start + length - 1}/{size}\r\n"
            'ETag: "1"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\r\n'.encode()
        )
        if method == "GET":
            self._counters["bytes"] += length
            with path.open("rb") as file:
                await asyncio.get_running_loop().sendfile(writer.transport, file, start, length)
        return None

    def _listing(self, prefix):
        entries = [
            f"<CommonPrefixes><Prefix>{escape(prefix + path.name)}/</Prefix></CommonPrefixes>"
            if path.is_dir()
            else f"<Contents><Key>{escape(prefix + path.name)}</Key><Size>{path.stat().st_size}</Size>"
            '<ETag>"1"</ETag><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>'
            for path in sorted((self._folder / prefix).glob("*"))
        ]
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"


def _send(writer, status, text):
    writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(text.encode())}\r\n\r\n{text}".encode())


async def main(folder, delay):
    server = await asyncio.start_server(Server(Path(folder), float(delay)).handle, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the parent closes it, or dies.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
