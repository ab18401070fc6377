import contextlib
import io
import json
import os
import time
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lbm_jax import open_dataset
from lbm_jax.cli.main import main
from lbm_jax.robot import geometry
from lbm_jax.tools.teleop import server
from lbm_jax.web.server import listen
from tests.support import browser, operators, toy_rig, toys
from tests.support.operators import commanded, rig_of, until

pytestmark = pytest.mark.slow

HTML = '<img src=x onerror="document.title=1"><b>lift</b> &amp; it'


@pytest.fixture
def emulator():
    if not os.environ.get("LBM_TEST_IWER"):
        pytest.skip("needs the npm package iwer: run `make test-slow`")
    return Path(os.environ["LBM_TEST_IWER"]).read_text() + operators.EMULATOR


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine a page drawn in software stalls, and the robot would rightly drop the inputs of that moment."""
    for module in ("session", "server"):
        monkeypatch.setattr(f"lbm_jax.tools.teleop.{module}.SILENCE_SECONDS", 60)


def turned(session, field, before):
    return geometry.from_matrix(geometry.to_matrix(commanded(session, field)[3:], "rows") @ before.T, "rotvec")


@pytest.mark.usefixtures("patient")
def test_pick_place_by_keyboard_and_by_headset_passes_the_audit_and_trains(
    chromium, served, emulator, t5_folder, tmp_path
):
    folder = tmp_path / "sim_atlas"
    session, url = served(out=folder)
    with browser.opened(chromium, url, emulator) as page:
        page.wait_for_selector("#start:enabled")
        page.keyboard.press("Enter")
        page.wait_for_selector("#status:has-text('Move to record')")
        keys = operators.Keyboard(page)
        operators.pick_and_place(session, keys.move_by, keys.set_grip)
        page.wait_for_selector("#status:has-text('Done')")
        page.keyboard.press("Enter")
        page.wait_for_selector("#status:has-text('1 kept')")

        headset = operators.Headset(page)
        headset.click("right", "a-button")
        headset.do("right.updateButtonValue('squeeze', 1)")
        operators.pick_and_place(session, headset.move_by, headset.set_grip)
        until(lambda: session.frame["phase"] == "succeeded")
        headset.do("right.updateButtonValue('squeeze', 0)")
        headset.click("right", "a-button")
        until(lambda: session.frame["kept"] == 2)

    episodes = open_dataset(folder)
    assert [bool(each.metadata["episode_metadata/success"]) for each in episodes] == [True, True]
    assert main(["data", "check", str(folder), "--strict", f"--out={tmp_path / 'audit.html'}"]) == 0
    overrides = toys.SMALL_MODEL | {
        "model.text.encoder": t5_folder,
        "mixture": toys.write_yaml(tmp_path / "mine.yaml", {"sources": [{"source": "sim_atlas"}]}),
        "steps": 40,
        "log_every": 1,
    }
    assert (
        main(["train", "tiny", f"--workdir={tmp_path / 'run'}", f"--data-root={tmp_path}", *toys.flags(overrides)]) == 0
    )
    rows = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if "loss" in row]
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])


@pytest.mark.usefixtures("patient")
def test_the_headset_drives_the_body_and_each_eye_sees_its_camera(chromium, served, emulator, monkeypatch):
    session, url = served()
    rest = {name: commanded(session, name) for name in ("right_hand", "left_hand", "torso", "left_foot")}

    def moved(field):
        return (commanded(session, field) - rest[field])[:3]

    def reaches(value, wanted):
        until(lambda: value() == pytest.approx(wanted, abs=0.005), 20)

    with browser.opened(chromium, url, emulator) as page:
        headset = operators.Headset(page)
        headset.do("left.position.y += 0.2")  # With the clutch open.
        headset.do("left.updateButtonValue('squeeze', 1)")
        headset.do("left.position.y += 0.03; left.position.x -= 0.02")
        reaches(lambda: moved("left_hand"), [0, 0.02, 0.03])
        headset.do("left.updateButtonValue('squeeze', 0)")

        headset.do("device.position.y -= 0.05; device.quaternion.set(0, Math.sin(0.2), 0, Math.cos(0.2))")
        reaches(lambda: [*commanded(session, "neck_yaw"), *moved("torso")], [0.4, 0, 0, -0.05])

        before = geometry.to_matrix(rest["right_hand"][3:], "rows")
        headset.do("right.quaternion.set(0, 0, 0, 1)")
        headset.do("right.updateButtonValue('squeeze', 1)")
        headset.do("right.quaternion.set(0, 0, -Math.sin(0.1), Math.cos(0.1))")  # About the forward axis.
        reaches(lambda: turned(session, "right_hand", before), [0.2, 0, 0])

        headset.do("right.inputSource.gamepad.hapticActuators[0].pulse = async (force) => { window.felt = force; }")
        assert page.evaluate("window.felt") is None
        headset.move_by(np.array([0, 0, -0.3]))
        page.wait_for_function("() => window.felt > 0.1")
        headset.move_by(np.array([0, 0, 0.3]))

        headset.do("left.updateAxes('thumbstick', -0.5, 0)")
        until(lambda: session._steering.is_stepping)
        headset.do("left.updateAxes('thumbstick', 0, 0)")
        reaches(lambda: moved("left_foot"), [0, 0.11, 0])

        eyes = {"head_left": (200, 0, 0), "head_right": (0, 0, 200)}
        monkeypatch.setattr(
            rig_of(session), "views", lambda _: {name: np.full((16, 16, 3), eyes[name], np.uint8) for name in eyes}
        )
        until(lambda: len(session.frame["views"][0][1]) < 1500)
        headset.do("", 10)
        screen = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
        seen = [screen.getpixel((x, 360)) for x in (320, 960)]
        assert np.array(seen) == pytest.approx(np.array([*eyes.values()]), abs=8)


@pytest.mark.usefixtures("patient")
def test_the_mouse_and_a_gamepad_drive_too(chromium, served):
    session, url = served("solo", "Obedient")
    pad = """window.pad = {mapping: "standard", axes: [0, 0, 0, 0], buttons: Array(16).fill({value: 0})};
        navigator.getGamepads = () => [null, pad];"""
    with browser.opened(chromium, url, pad) as page:
        page.get_by_alt_text("side").hover(force=True, position={"x": 100, "y": 100})
        left, top = (page.get_by_alt_text("side").bounding_box()[axis] + 100 for axis in "xy")
        page.mouse.down()
        page.mouse.move(left - 20, top - 30, steps=5)
        page.mouse.up()
        page.mouse.wheel(0, -100)
        page.mouse.click(left, top, button="right")
        wanted = [0.43, 0.02, 0.31, *toy_rig.REST[3:9], 0]
        until(lambda: rig_of(session).action == pytest.approx(wanted, abs=1e-3), 20)

        page.evaluate("pad.buttons[0] = {pressed: true}; pad.buttons[7] = {value: 1}; pad.axes[1] = 1")
        until(lambda: commanded(session, "right_hand")[0] < 0.35 and session.take)
        page.evaluate("pad.buttons[0] = {}; pad.buttons[7] = {value: 0.5}; pad.axes[1] = 0")
        until(lambda: commanded(session, "right_gripper") == pytest.approx(0.05))
        page.evaluate("pad.buttons[0] = {pressed: true}")
        page.wait_for_selector("#status:has-text('1 kept')")


def test_html_stays_text_one_tab_drives_and_closing_it_stops_the_robot(chromium, served, creeping):
    session, url = served("solo", "Obedient", policy="solo", instruction=HTML)
    with browser.opened(chromium, url) as page:
        page.click("#start")
        page.wait_for_selector("#status:has-text('The policy drives')")
        assert page.text_content("#instruction") == HTML
        assert (page.locator("#instruction *").count(), page.title()) == (0, "lbm teleop")

        with chromium.new_page() as other:
            other.goto(url)
            other.wait_for_selector("#problem:has-text('Another tab drives')")

        height = rig_of(session).action[2]
        until(lambda: page.keyboard.press("KeyP") or rig_of(session).action[2] > height + 0.005)
        page.close()
        until(lambda: session.is_silent)
        time.sleep(0.2)
        held = rig_of(session).action.copy()
        time.sleep(0.5)
        assert (rig_of(session).action == held).all()


def start_recording(page):
    page.click("#start")
    page.keyboard.down("KeyQ")
    page.wait_for_selector("#status:text-matches('^Recording')")


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_stalled_link_is_shown_and_stops_the_robot_and_the_recording(chromium, served, direction):
    session, url = served("solo", "Obedient")
    with browser.tunnel(url) as (far, flows), browser.opened(chromium, far, breaks=True) as page:
        start_recording(page)
        flows[direction].clear()
        page.wait_for_selector("#status:text-matches('Stalled|Disconnected')", timeout=4000)
        until(lambda: session.is_silent, 3)
        time.sleep(0.1)
        held = rig_of(session).action.copy()
        seconds = session.take.seconds
        if direction == "down":  # The page gives the connection up, although nothing has closed it.
            page.wait_for_selector("#status:has-text('Disconnected')", timeout=10_000)
        else:
            time.sleep(0.5)
        page.keyboard.up("KeyQ")
        assert (rig_of(session).action == held).all()
        assert session.take.seconds == seconds
        flows[direction].set()
        page.wait_for_selector("#status:has-text('Move to record')")
        page.click("#keep")
        page.wait_for_selector("#status:has-text('1 kept')")


def test_the_page_reconnects_to_a_new_server_and_can_be_reloaded(chromium, served):
    session, _ = served("solo", "Obedient")
    with contextlib.ExitStack() as first:
        old = first.enter_context(server.serving(first.enter_context(listen(0)), session))
        with browser.opened(chromium, old, breaks=True) as page:
            page.wait_for_selector("#start:enabled")
            first.close()
            page.wait_for_selector("#status:has-text('Disconnected')")
            with listen(urllib.parse.urlsplit(old).port) as listener, server.serving(listener, session) as new:
                page.wait_for_selector("#start:enabled", timeout=10_000)
                assert page.url == new != old
                start_recording(page)
                assert page.reload().ok
                assert page.goto(old).status == 403


@pytest.mark.usefixtures("patient")
def test_a_practice_run_is_not_offered_for_keeping(chromium, served, monkeypatch):
    session, url = served("solo", "Obedient")
    rig = rig_of(session)
    monkeypatch.setattr(rig, "outcome", lambda: rig.action[2] > 0.31 or None)
    with browser.opened(chromium, url) as page:
        page.wait_for_selector("#start:enabled")
        page.keyboard.down("KeyR")
        page.wait_for_selector("#status:not(:has-text('Not recording'))")
        page.keyboard.up("KeyR")
        assert "keep" not in page.inner_text("#status").lower()
        assert page.is_disabled("#keep")
        page.keyboard.press("Enter")
        page.wait_for_selector("#status:has-text('Move to record')")
        assert rig.action == pytest.approx(toy_rig.REST)


@pytest.mark.usefixtures("patient")
def test_an_episode_is_kept_after_an_error_in_the_rig_and_counted_in_a_moved_folder(chromium, served, tmp_path):
    def failing(chunk):
        raise ConnectionError("bus off")

    out = tmp_path / "démos 1"
    session, url = served("solo", "Obedient")
    with browser.opened(chromium, url) as page:
        start_recording(page)
        rig_of(session).step = failing
        page.wait_for_selector("#problem:has-text('bus off')", timeout=10_000)
        page.keyboard.up("KeyQ")
        del rig_of(session).step
        page.keyboard.press("Enter")
        page.wait_for_selector("#status:has-text('1 kept')")

        out.rename(tmp_path / "moved")
        start_recording(page)
        page.keyboard.press("Enter")
        page.wait_for_selector("#problem:has-text('was moved')", timeout=10_000)
        assert "1 kept" in page.inner_text("#status")
    assert len(open_dataset(out)) == len(open_dataset(tmp_path / "moved")) == 1


@pytest.mark.parametrize(
    ("setup", "listed"),
    [
        ({"embodiment": "solo", "toy": "Obedient"}, {"Space"}),
        ({"embodiment": "atlas", "policy": "atlas"}, {"Space", "H", "J", "K", "P", "Arrows"}),
    ],
)
@pytest.mark.usefixtures("patient")
def test_the_robot_s_own_controls_are_in_view(chromium, served, creeping, setup, listed):
    with browser.opened(chromium, served(**setup)[1]) as page:
        page.wait_for_selector("#start:enabled")
        assert set(page.inner_text("table").replace(",", " ").split()) & {"Space", *"HJKP", "Arrows"} == listed
        browser.assert_in_view(page, "#status", "img", "button", "tr")
        assert page.locator("img").first.bounding_box()["height"] > 300
