"""`lbm data review` as a process, and its page in Chromium."""

import contextlib
import re
import signal
import subprocess
import sys

import pytest

from lbm_jax.data.batches import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.normalisation import fit_codec
from lbm_jax.robot.codec import CodecSettings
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


def test_decisions_made_in_the_page_change_the_batches_and_html_stays_text(tmp_path):
    from playwright.sync_api import expect

    episodes = toys.random_episodes(toys.ARM)  # They start at frames 0, 7, 19, 22 and 31.
    episodes[0]["words"] = [STORED] * 7
    path = toys.write_source(tmp_path, toys.ARM, episodes, held_out=0)
    mixture = toys.write_yaml(tmp_path / "mixture.yaml", {"sources": [{"source": path.name}]})
    stored = {each: each.read_bytes() for each in (tmp_path / "arm data").iterdir()}
    texts, steps = trained_on(mixture)
    assert (sorted(texts), steps[14]) == (list(range(41)), 5)

    with reviewing(path) as url, browser.opened(url) as page:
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
