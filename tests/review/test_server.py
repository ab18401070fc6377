import contextlib
import json

import numpy as np
import pytest

from lbm_jax import EpisodeWriter
from lbm_jax.cli.main import main
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from lbm_jax.tools.review import desk, server
from lbm_jax.web.server import listen
from tests.support import browser, toys


@contextlib.contextmanager
def serving(target, decisions=None):
    desks = server.open_desks(str(target), Access(), decisions)
    with listen(0) as listener, server.serving(listener, desks) as url:
        yield url


def at(episode, by=0):
    return {"split": "train", "episode": episode, "by": by}


class Tab:
    def __init__(self, connection):
        self._connection = connection
        self.sources = json.loads(connection.recv(30))["sources"]

    def ask(self, what, **request):
        self._connection.send(json.dumps({"ask": what, "source": 0} | request))
        reply = json.loads(self._connection.recv(30))
        return reply.get("answer") or reply["error"]

    def listed(self, **request):
        return [(row["decision"]["split"], row["decision"]["episode"]) for row in self.ask("page", **request)["rows"]]

    def decide(self, place, before=None, **changes):
        before = before or self.ask("episode", place=place)["decision"]
        return self.ask("decide", before=before, after=before | changes)


@contextlib.contextmanager
def tab_on(url):
    with browser.socket_to(url) as connection:
        yield Tab(connection)


@pytest.fixture
def path(tmp_path):
    """Episode 3 has a NaN, and the operator took over in episode 1."""
    episodes = toys.random_episodes(toys.ARM)
    episodes[3]["action"][2, 0] = np.nan
    for number, episode in enumerate(episodes):
        episode["intervention"] = (np.arange(toys.LENGTHS[number]) >= 5) & (number == 1)
    return toys.write_source(tmp_path, toys.ARM, episodes, held_out=0)


def test_only_its_own_page_may_ask(path, monkeypatch, tmp_path):
    monkeypatch.setenv("LBM_API_KEY", "sesame")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with serving(path) as url:
        browser.assert_only_its_own_page_may_ask(url)
    assert "sesame" not in url
    assert (tmp_path / "state/lbm_jax/page_secret").stat().st_mode & 0o777 == 0o600


def test_the_page_gets_findings_takeovers_and_pages_and_a_rejection_clears_a_finding(path, monkeypatch, capsys):
    monkeypatch.setattr(desk, "PAGE_EPISODES", 2)
    with serving(path) as url, tab_on(url) as tab:
        kinds = [each["kind"] for each in tab.sources[0]["findings"]]
        assert tab.listed(show=kinds.index("non_finite")) == [("train", 3)]
        assert tab.listed(at=at(3)) == tab.listed(at=at(1, by=1)) == [("train", 2), ("train", 3)]
        assert [tab.ask("page", at=at(*each))["chosen"] for each in ((0, -1), (2, -1), (4, 1))] == [None, 1, None]
        assert {"name": "intervention", "runs": [[5, 12]]} in tab.ask("episode", place=1)["lanes"]
        tab.decide(3, rejected=True)
        assert tab.listed(show="decided") == [("train", 3)]
        tab.decide(1, trim=[2, 9])
    assert main(["data", "check", str(path), f"--out={path.with_suffix('.html')}", "--json"]) == 0
    assert "non_finite" not in [each["kind"] for each in json.loads(capsys.readouterr().out)["findings"]]
    assert "<code>review</code> removes 14 frames" in path.with_suffix(".html").read_text()


def test_a_tab_cannot_overwrite_what_it_has_not_seen(path):
    with serving(path) as url, tab_on(url) as first, tab_on(url) as second:
        stale = second.ask("episode", place=1)["decision"]
        first.decide(1, trim=[2, 5])
        assert "changed elsewhere" in second.decide(1, stale, rejected=True)
        assert second.decide(1, rejected=True) == stale | {"trim": [2, 5], "rejected": True}


def test_a_server_keeps_decisions_on_episodes_that_were_appended_since_its_start(path):
    with serving(path) as url, tab_on(url) as tab:
        episode = toys.random_episodes(toys.ARM, [4])[0] | {"intervention": np.zeros(4, bool)}
        toys.write_dataset(path.parent / "arm data", [episode])
        with serving(path) as newer, tab_on(newer) as other:
            other.decide(5, rejected=True)
        tab.decide(2, rejected=True)
    assert open_source(path).selection.filtered_frames == {"review": 4 + 3}


def test_failed_episodes_are_marked(tmp_path):
    with EpisodeWriter(tmp_path / "data") as writer:
        for episode, success in zip(toys.random_episodes(toys.ARM, [4, 5]), (True, False), strict=True):
            writer.add(episode, {"episode_metadata/success": success})
    with serving(toys.write_source(tmp_path, toys.ARM, dataset="./data")) as url, tab_on(url) as tab:
        assert [row["failed"] for row in tab.ask("page")["rows"]] == [False, True]


def test_a_wrong_request_is_refused_and_the_next_is_answered(path):
    with serving(path) as url, tab_on(url) as tab:
        assert "no range of 7 steps" in tab.decide(0, trim=[3, 8])
        assert "another episode" in tab.decide(0, episode=1)
        assert "does not have" in tab.ask("images", place=0, step=7)
        assert "does not have" in tab.ask("page", source=1)
        assert "no episode 5" in tab.ask("page", at=at(5))
        assert tab.ask("images", place=0, step=6)["front"].startswith("data:image/jpeg")
    assert open_source(path).frame_count("training") == sum(toys.LENGTHS)


def test_a_held_out_split_is_reviewed_into_the_file_that_the_source_names(tmp_path):
    episodes = toys.random_episodes(toys.ARM, [4, 5, 4, 5])
    for split, own in (("train", episodes[:2]), ("val", episodes[2:])):
        with EpisodeWriter(tmp_path / "data", split=split) as writer:
            for episode in own:
                writer.add(episode)
    path = toys.write_source(tmp_path, toys.ARM, dataset="./data", held_out_split="val", review="notes/à moi.json")
    with serving(path) as url, tab_on(url) as tab:
        assert (tab.listed()[2:], tab.sources[0]["notes"]) == ([("val", 0), ("val", 1)], [])
        tab.decide(2, rejected=True)
    source = open_source(path)
    assert (source.frame_count("training"), source.frame_count("held_out")) == (9, 5)
    assert (tmp_path / "notes/à moi.json").exists()


def test_a_bucket_s_decisions_go_to_a_local_file(bucket, path, capsys):
    bucket.upload(path.parent / "arm data", "reviewed")
    toys.change_source(path, dataset="s3://robots/reviewed")
    assert main(["data", "review", str(path), "--port=0"]) == 2
    assert "Pass --decisions" in capsys.readouterr().err
    with serving(path, decisions := path.parent / "review.json") as url, tab_on(url) as tab:
        assert f"review: {decisions}" in tab.sources[0]["notes"][0]
        tab.decide(2, rejected=True)
    assert open_source(path).selection.filtered_frames == {}
    bucket.put("reviewed/lbm_review.json", decisions.read_bytes())
    assert open_source(path).selection.filtered_frames == {"review": 3}


def test_decisions_need_one_dataset_and_a_review_s_file(toy_mixture, path, capsys):
    for target, decisions, message in (
        (toy_mixture, path.parent / "review.json", "a file is for one dataset"),
        (path, path.parent, "is a folder"),
        (path, path / "review.json", "Cannot write"),
        (path, path.parent / "arm data/features.json", "unknown key"),
    ):
        assert main(["data", "review", str(target), "--port=0", f"--decisions={decisions}"]) == 2
        assert message in capsys.readouterr().err
