"""`lbm data review` as a process, and its page in Chromium."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import urllib.parse

import numpy as np
import pytest
from playwright.sync_api import expect

from lbm_jax.data.datasets.provenance import IMPORT_FILE, ImportNote
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.columns import save_values
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.tools.review import desk, server
from lbm_jax.web.server import listen
from tests.support import browser, toys

pytestmark = pytest.mark.slow

STORED, TYPED = '<img src=x onerror="alert(1)"><i>wave</i>', '<script>alert(2)</script><i>lift</i> & "tip" à gauche'


@contextlib.contextmanager
def reviewing(path):
    command = [sys.executable, "-m", "lbm_jax", "data", "review", str(path), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            browser.assert_only_its_own_page_may_ask(url, process.pid)
            yield url
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def trained_on(mixture):
    """For each frame that training draws: its instructions, and the recorded steps of its chunk."""
    mixture = open_mixture(str(mixture))
    batches = Batches(mixture, fit_codec(mixture, CodecSettings(horizon=5, image_size=16)), size=256, seed=0)
    texts, steps = {}, {}
    for batch in map(batches.training, range(3)):
        for frame, row, recorded in zip(batch.frame.tolist(), batch.instruction, batch.recorded, strict=True):
            texts.setdefault(frame, set()).add(batches.instructions[row])
            steps[frame] = int(recorded.sum())
    return texts, steps


def test_decisions_made_in_the_page_change_the_batches_and_html_stays_text(chromium, tmp_path):
    episodes = toys.random_episodes(toys.ARM)  # They start at frames 0, 7, 19, 22 and 31.
    episodes[0]["words"] = [STORED] * 7
    path = toys.write_source(tmp_path, toys.ARM, episodes, held_out=0)
    mixture = toys.write_yaml(tmp_path / "mixture.yaml", {"sources": [{"source": path.name}]})
    stored = {each: each.read_bytes() for each in (tmp_path / "arm data").iterdir()}
    texts, steps = trained_on(mixture)
    assert (sorted(texts), steps[14]) == (list(range(41)), 5)

    with reviewing(path) as url, browser.opened(chromium, url) as page:
        rows, decided = page.locator("#episodes button"), page.locator("#decided li")
        expect(page.locator("#spoken")).to_have_text(STORED)
        expect(rows.first).to_contain_text(STORED)
        expect(page.get_by_alt_text("front")).to_have_js_property("naturalWidth", 20)
        page.get_by_label("Speed").select_option("4")
        page.get_by_role("button", name="Play").click()
        expect(page.locator("#time")).to_contain_text("Step 6 ")

        rows.nth(2).click()
        page.get_by_role("button", name="Reject X").click()
        expect(rows.nth(2)).to_contain_text("rejected")
        assert sorted(trained_on(mixture)[0]) == [*range(19), *range(22, 41)]

        for key in ("p", *["ArrowRight"] * 3, "i", "End", *["ArrowLeft"] * 3, "o", "t"):
            page.keyboard.press(key)
        expect(decided).to_contain_text(["Trimmed to steps 3 to 8"])
        _, steps = trained_on(mixture)
        assert [steps.get(frame, 0) for frame in range(7, 19)] == [0, 0, 0, 5, 5, 4, 3, 2, 1, 0, 0, 0]

        rows.nth(3).click()
        expect(page.locator("#title")).to_have_text("Episode 3")
        page.get_by_label("First step").fill("0")
        page.get_by_label("Last step").fill("3")
        page.get_by_label("Instruction").fill(TYPED)
        page.get_by_label("In place of the recorded").check()
        page.get_by_role("button", name="Add").click()
        expect(decided).to_contain_text([TYPED])
        expect(page.locator("#spoken")).to_have_text(TYPED)
        assert page.locator("body i, body script, img[src=x]").count() == 0
        after, _ = trained_on(mixture)
        assert after == {frame: {TYPED} if 22 <= frame < 26 else texts[frame] for frame in steps}

        page.reload()
        page.get_by_label("Episodes to list").select_option("decided")
        expect(rows).to_contain_text(["trimmed", "rejected", "+1 text"])
        for number, button in enumerate(("Remove", "Restore", "Remove")):
            rows.nth(number).click()
            expect(page.locator("#title")).to_have_text(f"Episode {number + 1}")
            page.get_by_role("button", name=button).click()
        expect(decided).to_have_count(0)
        expect(page.locator("#problem")).to_be_empty()

    assert trained_on(mixture)[0] == texts
    assert {each: each.read_bytes() for each in stored} == stored


@contextlib.contextmanager
def serving(path, port=0):
    desks = server.open_desks(str(path), Access(), None)
    with listen(port) as listener, server.serving(listener, desks) as url:
        yield url


@pytest.fixture
def path(tmp_path):
    return toys.write_source(tmp_path, toys.ARM, toys.random_episodes(toys.ARM), held_out=0)


@pytest.fixture
def page(chromium, path):
    with serving(path) as url, browser.opened(chromium, url) as page:
        expect(page.locator("#title")).to_have_text("Episode 0")
        yield page


def saved(path):
    """The decisions in the file, by episode."""
    file = path.parent / "arm data" / "lbm_review.json"
    entries = json.loads(file.read_text())["episodes"] if file.exists() else []
    return {each["episode"]: each.keys() - {"split", "episode", "steps"} for each in entries}


def add(page, *texts):
    for text in texts:
        page.get_by_label("Instruction").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#decided li").last).to_contain_text(text)
        expect(page.get_by_label("Instruction")).to_have_value("")


def step_on(page, step):
    """Actions wait for each other, so all earlier keys have had their effect after this."""
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#time")).to_contain_text(f"Step {step} ")


def test_letters_typed_in_a_field_or_after_an_instruction_decide_nothing(page, path):
    step_on(page, 1)
    for label in ("Go to episode", "First step", "Last step"):
        page.get_by_label(label).click()
        page.keyboard.type("oxt")
    step_on(page, 2)
    assert saved(path) == {}

    page.keyboard.type("alift it\nnext to the box\n")
    expect(page.locator("#decided li")).to_contain_text(["lift it", "next to the box"])
    page.keyboard.type("wait")
    page.get_by_role("button", name="Add").click()
    expect(page.locator("#decided li")).to_have_count(3)
    page.keyboard.type("exit")
    step_on(page, 3)
    assert saved(path) == {0: {"instructions"}}


def test_an_episode_is_shown_with_its_origins_id(chromium, path):
    note = ImportNote(
        origin="logs",
        format="hdf5",
        images="jpeg",
        episodes={f"demo_{2 * n}": steps for n, steps in enumerate(toys.LENGTHS)},
    )
    (path.parent / "arm data" / IMPORT_FILE).write_text(note.model_dump_json())
    with reviewing(path) as url, browser.opened(chromium, url) as page:
        page.locator("#episodes button", has_text="1 (origin demo_2)").click()
        expect(page.locator("#title")).to_have_text("Episode 1 (origin demo_2)")


def test_remove_deletes_one_instruction(page):
    decided = page.locator("#decided li")
    add(page, "same", "other", "same", "last")
    decided.nth(2).get_by_role("button").click()
    expect(decided).to_have_text(list(map(re.compile, ["same", "other", "last"])))
    decided.first.get_by_role("button").dblclick(delay=150)
    step_on(page, 1)
    expect(decided).to_have_text(list(map(re.compile, ["other", "last"])))


def test_undo_takes_back_each_decision_on_whichever_episode(page, path):
    decided = page.locator("#decided li")
    add(page, "first", "second", "slip")
    page.keyboard.press("Control+z")
    expect(decided).to_have_count(2)
    decided.first.get_by_role("button").click()
    for key in ("Escape", "n", "ArrowRight", "i", "t", "n", "x"):
        page.keyboard.press(key)
    expect(page.locator("#badges")).to_contain_text("rejected")
    assert saved(path) == {0: {"instructions"}, 1: {"trim"}, 2: {"rejected"}}

    page.get_by_role("button", name="Undo").click()
    page.keyboard.press("Control+z")
    page.keyboard.press("Control+z")
    expect(decided).to_contain_text(["first", "second"])
    expect(page.locator("#title")).to_have_text("Episode 0")
    assert saved(path) == {0: {"instructions"}}


@pytest.mark.parametrize("button", ["#next", "#later"])
def test_no_episode_is_skipped_when_a_filtered_list_shrinks(page, monkeypatch, button):
    monkeypatch.setattr(desk, "PAGE_EPISODES", 2)
    page.keyboard.type("xnxnxnxnx")
    expect(page.locator("#episodes .rejected")).to_have_count(5)
    page.get_by_label("Episodes to list").select_option("decided")
    expect(page.locator("#pages")).to_contain_text("1 of 3")
    page.keyboard.type("xnx")
    page.click(button)
    expect(page.locator("#title")).to_have_text("Episode 2")


def test_arrows_step_and_leave_the_lists_alone(page):
    for number, label in enumerate(("Episodes to list", "Speed"), 1):
        before = page.get_by_label(label).input_value()
        page.get_by_label(label).focus()
        for key in ("ArrowDown", "PageDown", "w", "4", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator("#time")).to_contain_text(f"Step {number} ")
        expect(page.get_by_label(label)).to_have_value(before)


def test_the_keys_and_the_saved_decisions_are_in_view(page):
    page.get_by_label("Last step").fill("4")
    page.click("#trim")
    add(page, *(f"put the cup on shelf {number}, and then let go" for number in range(5)))
    browser.assert_in_view(page, "#decided li", "kbd", "#cameras img", "#timeline", "#pages")
    assert page.locator("#cameras img").first.bounding_box()["height"] > 200


def test_the_page_reconnects_and_keeps_its_place_also_after_a_reload(chromium, path):
    def assert_at_its_place(page):
        expect(page.locator("#title")).to_have_text("Episode 3")
        expect(page.locator("#time")).to_contain_text("Step 2 ")
        expect(page.get_by_label("First step")).to_have_value("2")
        expect(page.get_by_label("Episodes to list")).to_have_value("decided")

    with contextlib.ExitStack() as first:
        url = first.enter_context(serving(path))
        with browser.opened(chromium, url, breaks=True) as page:
            expect(page.locator("#title")).to_have_text("Episode 0")
            page.keyboard.type("xnnnx")
            expect(page.locator("#episodes .rejected")).to_have_count(2)
            page.get_by_label("Episodes to list").select_option("decided")
            for key in ("n", "ArrowRight", "ArrowRight", "i", "a"):
                page.keyboard.press(key)
            assert_at_its_place(page)
            first.close()
            expect(page.locator("#problem")).not_to_be_empty()
            page.keyboard.type("close the\n")

            with serving(path, urllib.parse.urlsplit(url).port):
                expect(page.locator("#problem")).to_be_empty(timeout=10_000)
                page.keyboard.type(" box\n")
                expect(page.locator("#decided")).to_contain_text("close the box")
                assert_at_its_place(page)
                page.reload()
                assert_at_its_place(page)
    assert saved(path) == {0: {"rejected"}, 3: {"rejected", "instructions"}}


def test_the_page_shows_its_ticket_to_no_other_server_on_its_port(chromium, path, tmp_path):
    (tmp_path / "other").mkdir()
    other = toys.write_source(tmp_path / "other", toys.ARM, toys.random_episodes(toys.ARM))
    with contextlib.ExitStack() as first:
        url = first.enter_context(serving(path))
        with browser.opened(chromium, url, breaks=True) as page:
            expect(page.get_by_alt_text("front")).to_be_visible()
            asked = []
            page.on("request", lambda sent: asked.append(urllib.parse.urlsplit(sent.url).path))
            page.on("websocket", lambda sent: asked.append(sent.url))
            first.close()
            with serving(other, urllib.parse.urlsplit(url).port):
                expect(page.locator("#problem")).to_contain_text("Another server", timeout=10_000)
    assert set(asked) == {"/"}


def test_a_learned_value_shows_as_progress(chromium, tmp_path):
    source = toys.open_source(tmp_path)
    frames = np.arange(41)
    save_values(tmp_path / "values.safetensors", source.index, frames, frames / 50, frames * 0)
    toys.change_source(source.path, values="values.safetensors")
    with reviewing(source.path) as url, browser.opened(chromium, url) as page:
        page.locator("#episodes button").nth(1).click()
        expect(page.locator("#value")).to_have_text("progress 0.14")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#value")).to_have_text("progress 0.16")
        expect(page.locator("#progress polyline")).to_have_attribute("points", re.compile(r"^0.5,0.86 .* 11.5,0.64$"))
