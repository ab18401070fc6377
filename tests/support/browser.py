"""Headless Chromium that can reach loopback alone, and requests as another site's page would make them."""

import contextlib
import http.client
import shutil
import socket
import socketserver
import threading
import urllib.parse

import psutil
import pytest
from websockets.sync.client import connect

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]
_UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, url, before=None, *, breaks=False):
    """A Playwright page, which must raise no error and load nothing from elsewhere. The script `before` runs first.

    With `breaks`, the test cuts the link, and Chromium may report failed requests.
    """
    problems = []
    own = url.partition("?")[0]

    def hear(said):
        if said.type == "error" and not (breaks and said.text.startswith(("Failed to load", "WebSocket"))):
            problems.append(said.text)

    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", hear)
        page.on("request", lambda sent: sent.url.startswith((own, "data:")) or problems.append(sent.url))
        if before:
            page.add_init_script(before)
        page.goto(url)
        yield page
    assert problems == []


def assert_in_view(page, *selectors):
    """Each selector has elements on show, and all of them lie wholly in the window."""
    for selector in selectors:
        boxes = [each.bounding_box() for each in page.locator(f"{selector}:visible").all()]
        assert boxes, selector
        for box in boxes:
            assert 0 <= box["x"] <= 1280 - box["width"], selector
            assert 0 <= box["y"] <= 720 - box["height"], selector


def socket_to(url):
    """Opens the page's websocket with no browser."""
    parts = urllib.parse.urlsplit(url)
    return connect(f"ws://{parts.netloc}/socket?{parts.query}", origin=f"http://{parts.netloc}", proxy=None)


@contextlib.contextmanager
def tunnel(url):
    """Yields another address of the server, and an event for each direction, "up" and "down". Clear one to stall it."""
    port = urllib.parse.urlsplit(url).port
    flows = {"up": threading.Event(), "down": threading.Event()}

    def copy(source, target, flow):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**16)) and flow.wait():
                target.sendall(data)
        with contextlib.suppress(OSError):
            flow.wait()
            target.shutdown(socket.SHUT_RDWR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                threading.Thread(target=copy, args=[far, self.request, flows["down"]], daemon=True).start()
                copy(self.request, far, flows["up"])

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            for flow in flows.values():
                flow.set()
            yield url.replace(f":{port}/", f":{server.server_address[1]}/"), flows
        finally:
            for flow in flows.values():
                flow.set()
            server.shutdown()


def assert_only_its_own_page_may_ask(url, pid=None):
    """`pid` is the server's, if that is another process."""
    _, host, _, token, _ = urllib.parse.urlsplit(url)
    port = int(host.partition(":")[2])

    def status(path, query=token, **headers):
        headers = {"Host": host} | (_UPGRADE if path.endswith("/socket") else {}) | headers
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", f"{path}?{query}", headers=headers)
            return connection.getresponse().status

    for path in ("/", "/link.js", "/token", "/socket", "/guess/socket", "//socket"):
        for query in ("", "token=", "token=%C3%A9", token[:-1], token + "0"):
            assert status(path, query, Origin=f"http://{host}") == 403
    sockets = psutil.Process(pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == port} == {"127.0.0.1"}
    assert (status("/"), status("/../site.py"), status("/socket", Origin=f"http://{host}")) == (200, 404, 101)
    assert status("/socket") == 403
    for path in ("/", "/socket"):
        for origin in ("http://example.test", f"http://localhost:{port + 1}", "null"):
            assert status(path, Origin=origin) == 403
        assert status(path, Host=f"example.test:{port}", Origin=f"http://example.test:{port}") == 403
    assert status("/", **{"Sec-Fetch-Site": "cross-site"}) == 403
