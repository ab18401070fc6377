"""Drives a real `lbm teleop` from its page in headless Chromium, on the same cores, and counts the recorded steps.

`rate_vs_robot` is the kept episode's steps over those that its time on the clock should have had: the target is 1.
`images_hz` is how often the page got new images. Other flags go to `lbm teleop`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from lbm_jax import open_dataset

FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"]
COUNT_FRAMES = """window.arrived = 0;
window.WebSocket = class extends WebSocket {
  constructor(...given) {
    super(...given);
    this.addEventListener("message", ({ data }) => data && arrived++);  // An empty message is a heartbeat.
  }
};"""
EMULATOR = """;
window.device = new IWER.XRDevice(IWER.metaQuest3, {stereoEnabled: true});
device.installRuntime({forceInstall: true});"""
WAVE = """() => {
  const {right} = device.controllers, height = right.position.y;
  right.updateButtonValue("squeeze", 1);
  setInterval(() => { right.position.y = height + 0.03 * (1 - Math.cos(performance.now() / 300)); }, 15);
}"""


def operate(url: str, seconds: float, emulator: Path | None, watch: bool) -> tuple[float, int]:
    """The time that the episode took, and the images that arrived in it."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1200, "height": 800})
        page.add_init_script(COUNT_FRAMES + (emulator.read_text() + EMULATOR if emulator else ""))
        page.goto(url)
        page.wait_for_selector("#start:enabled")
        if emulator:
            page.click("#headset")
            page.wait_for_function("() => device.activeSession?.renderState.baseLayer")
            page.evaluate(WAVE)
        page.keyboard.press("Enter")
        start, before, key = time.monotonic(), page.evaluate("arrived"), 0
        while time.monotonic() < start + seconds:
            if emulator or watch:
                time.sleep(0.05)
            else:
                page.keyboard.press(("KeyR", "KeyF")[key % 2], delay=300)
                key += 1
        page.keyboard.press("Enter")
        took, images = time.monotonic() - start, page.evaluate("arrived") - before
        page.wait_for_function("() => document.querySelector('#status').textContent.includes('1 kept')")
        browser.close()
    return took, images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--iwer", type=Path, help="iwer.js, to drive through an emulated headset")
    arguments, for_server = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "lbm_jax", "teleop", "--port=0", f"--out={out}", *for_server]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = (server.stdout.readline() or sys.exit(2)).split()[1]
                watch = any(each.startswith("--policy") for each in for_server)
                took, images = operate(url, arguments.seconds, arguments.iwer, watch)
            finally:
                server.terminate()
        steps = len(open_dataset(out)[0]["action"])
        rate = json.loads(Path(out, "lbm_teleop.json").read_text())["rate_hz"]
    print(json.dumps({"rate_vs_robot": round(steps / took / rate, 3), "images_hz": round(images / took, 1)}))


if __name__ == "__main__":
    main()
