"""Headless Chromium that can reach loopback alone, and requests as another site's page would make them."""

import contextlib
import http.client
import shutil
import urllib.parse

import psutil
import pytest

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
def opened(url, before=None):
    """A Playwright page, which must raise no error and load nothing from elsewhere. The script `before` runs first."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    problems = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 800})
        page.on("pageerror", problems.append)
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("request", lambda sent: sent.url.startswith((url, "data:")) or problems.append(sent.url))
        if before:
            page.add_init_script(before)
        page.goto(url)
        yield page
    assert problems == []


def assert_only_its_own_page_may_ask(url, pid=None):
    """`pid` is the server's, if that is another process."""
    host = urllib.parse.urlsplit(url).netloc
    port = int(host.partition(":")[2])

    def status(path, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", path, headers={"Host": host} | (_UPGRADE if path == "/socket" else {}) | headers)
            return connection.getresponse().status

    sockets = psutil.Process(pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == port} == {"127.0.0.1"}
    assert (status("/"), status("/../site.py"), status("/socket", Origin=f"http://{host}")) == (200, 404, 101)
    assert status("/socket") == 403
    for path in ("/", "/socket"):
        for origin in ("http://example.test", f"http://localhost:{port + 1}", "null"):
            assert status(path, Origin=origin) == 403
        assert status(path, Host=f"example.test:{port}", Origin=f"http://example.test:{port}") == 403
    assert status("/", **{"Sec-Fetch-Site": "cross-site"}) == 403
