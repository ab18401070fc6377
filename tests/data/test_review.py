import concurrent.futures
import json
import shutil

import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.sources import curation
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.curation import REVIEW_FILE, Decision, Span, change_decision
from lbm_jax.data.sources.source import open_source
from lbm_jax.training.config import load_config
from lbm_jax.training.train import train
from tests.support import toys

# The episodes start at frames 0, 7, 19, 22 and 31.
REJECTED, TRIMMED = {"episode": 2, "rejected": True}, {"episode": 1, "trim": [3, 9]}


def write_review(path, *entries):
    episodes = [{"steps": toys.LENGTHS[each["episode"] % 5]} | each for each in entries]
    path.write_text(json.dumps({"format_version": 1, "episodes": episodes}))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toys.write_source(tmp_path_factory.mktemp("à revoir"), toys.ARM, held_out=0).parent


def reviewed(folder, *entries, **keys):
    write_review(folder / "mes décisions.json", *entries)
    (folder / "other.yaml").write_text((folder / "arm.yaml").read_text())
    return toys.change_source(folder / "other.yaml", **{"review": "mes décisions.json"} | keys)


@pytest.mark.parametrize("keys", [{}, {"keep_frames": "words"}])
def test_rejected_and_trimmed_frames_are_never_drawn(folder, keys):
    source = reviewed(folder, REJECTED, TRIMMED, **keys)
    assert toys.kept_frames(source) == [*range(7), *range(10, 16), *range(22, 41)]
    assert source.selection.filtered_frames == {"review": 9}


@pytest.mark.parametrize("shift", [-1, 0, 2])
def test_a_trimmed_episode_is_like_one_that_was_recorded_so(tmp_path, shift):
    whole = toys.random_episodes(toys.ARM, [12])[0]
    whole["action"][:, 6] = [0, 0, 0, 0, 1, 0, 0, 0, 0, -1, 0, 0]
    grip = {"key": "action", "slice": [6, 7], "shift": shift, "relative": True, "open": 1, "closed": -1}
    keys = {"action": {"hand": {"key": "action", "slice": [0, 6], "shift": shift}, "grip": grip}}
    keys |= {"early_frames": {"count": 1, "share": 0.5}, "drop_idle": {}}
    found = []
    for name, episode, start in (("whole", whole, 3), ("cut", {key: each[3:9] for key, each in whole.items()}, 0)):
        source = toys.open_source(tmp_path / name, toys.ARM, [episode], **keys)
        if start:
            write_review(tmp_path / name / "arm data" / REVIEW_FILE, {"episode": 0, "steps": 12, "trim": [3, 9]})
            source = open_source(source.path)
        frames = np.array(toys.kept_frames(source))
        earlier, *history = source.history(frames, [1, 4])
        drawn = source.draw("training", 50, np.random.default_rng(0))
        found.append([drawn - start, earlier - start, history, source.chunks(frames, 8), source.last_command(frames)])
    np.testing.assert_equal(*found)


def test_an_added_instruction_joins_or_replaces_the_recorded_one_in_its_steps(folder):
    spans = [{"start": 1, "end": 4, "text": " <b>lift</b> "}, {"start": 3, "end": 5, "text": "42", "replace": True}]
    unheard = {"instructions": [{"start": 0, "end": 3, "text": "unheard"}]}
    source = reviewed(folder, {"episode": 0, "instructions": spans}, TRIMMED | unheard, REJECTED | unheard)
    heard = [set(toys.instructions(source, [frame] * 40)) for frame in range(6)]
    own, both = {"arm task"}, {"arm task", "<b>lift</b>"}
    assert heard == [own, both, both, {"<b>lift</b>", "42"}, {"42"}, own]
    assert "unheard" not in source.instructions().texts


def test_a_review_that_decides_nothing_changes_no_key_and_any_other_changes_the_digest(folder):
    plain, empty = open_source(folder / "arm.yaml"), reviewed(folder, {"episode": 1})
    assert (empty.digest(), empty.selection.key) == (plain.index.digest(), plain.selection.key)
    spoken = {"episode": 0, "instructions": [{"start": 0, "end": 1, "text": "go"}]}
    digests = [reviewed(folder, *each).digest() for each in ([], [REJECTED], [TRIMMED], [spoken], [TRIMMED, REJECTED])]
    assert len(set(digests)) == 5
    assert reviewed(folder, REJECTED, TRIMMED).digest() == digests[-1]


def test_the_dataset_s_own_review_applies_as_it_grows_unless_it_is_turned_off(tmp_path, capsys):
    path, data = toys.write_source(tmp_path, toys.ARM, held_out=0, expect={"kept_episodes": 7}), tmp_path / "arm data"
    write_review(data / REVIEW_FILE, REJECTED)
    toys.write_dataset(data, toys.random_episodes(toys.ARM, [4, 4]))
    assert toys.kept_frames(open_source(path)) == [*range(19), *range(22, 49)]
    assert toys.change_source(path, review=False).frame_count("training") == 49
    assert main(["data", "inspect", str(data)]) == 0
    printed = capsys.readouterr()
    assert "review: rejected 1, trimmed 0, instructions 0." in printed.out
    assert "Warning" not in printed.err


def test_rejecting_the_only_held_out_episode_is_warned_of(folder, capsys):
    reviewed(folder, REJECTED, held_out=0.05)
    assert "Warning" not in capsys.readouterr().err
    reviewed(folder, {"episode": 0, "rejected": True}, held_out=0.05)
    assert "leaves no held-out episode" in capsys.readouterr().err


def test_episodes_keep_their_numbers_in_a_partial_download(tmp_path):
    path, data = toys.write_source(tmp_path, toys.ARM, held_out=0), tmp_path / "arm data"
    write_review(data / REVIEW_FILE, REJECTED, TRIMMED)
    (data / "toy-train.tfrecord-00000").unlink()
    assert toys.kept_frames(open_source(path, Access(partial=True))) == list(range(3, 22))


def test_a_review_is_read_as_editors_save_it(folder):
    entry = {"episode": 0, "steps": 7, "instructions": [{"start": 0, "end": 7, "text": "là", "replace": True}]}
    text = json.dumps({"episodes": [entry]}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (folder / "saved.json").write_bytes(text.encode("utf-8-sig"))
    assert toys.instructions(reviewed(folder, review="saved.json"), [0]) == ["là"]


def span(**changes):
    return {"episode": 0, "instructions": [{"start": 0, "end": 2, "text": "go"} | changes]}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"episode": 5}], r"episodes\.0\.episode: 'train' of .* has 5 episodes"),
        ([REJECTED | {"steps": 4}], r"episodes\.0\.steps: .* had 4 steps .* and has 3"),
        ([REJECTED | {"split": "trian"}], r"episodes\.0\.split: .* Did you mean 'train'"),
        ([{"episode": 0, "reject": True}], r"episodes\.0\.reject: unknown key. Did you mean 'rejected'"),
        ([REJECTED, REJECTED], "episodes: episode 2 of 'train' is there twice"),
        ([{"episode": 0, "trim": [4, 4]}], r"episodes\.0\.trim: \[4, 4\] is no range"),
        ([span(end=8)], r"episodes\.0\.instructions: \[0, 8\] is no range of 7 steps"),
        ([span(text=" ")], r"episodes\.0\.instructions\.0\.text: .* at least 1"),
        ([span(text="a" * 1001)], r"episodes\.0\.instructions\.0\.text: .* at most 1000"),
        ([{"episode": 0, "instructions": span()["instructions"] * 101}], r"episodes\.0\.instructions: .* at most 100"),
    ],
)
def test_a_wrong_entry_is_named(folder, entries, message):
    with pytest.raises(LbmError, match=rf"mes décisions\.json: {message}"):
        reviewed(folder, *entries)


@pytest.mark.parametrize(
    ("review", "message"), [("absent.json", "review: there is no file"), (True, "review: give a file's path, or false")]
)
def test_a_wrong_key_is_named(folder, review, message):
    with pytest.raises(LbmError, match=rf"other\.yaml, line \d+: {message}"):
        reviewed(folder, review=review)


def test_rejecting_everything_is_named(folder):
    with pytest.raises(LbmError, match=r"no frame is left .* review"):
        reviewed(folder, *({"episode": number, "rejected": True} for number in range(5)))


def undecided(episode):
    return Decision(episode=episode, steps=toys.LENGTHS[episode])


def decide(folder, path, episode, **changes):
    before = undecided(episode)
    change_decision(path, read_dataset(folder / "arm data"), before, before.model_copy(update=changes))


def test_the_file_has_a_line_for_each_episode(folder, tmp_path):
    path = tmp_path / "new" / "review.json"
    decide(folder, path, 3, trim=(1, 5), instructions=(Span(start=1, end=2, text="là"),))
    decide(folder, path, 0, rejected=True)
    assert path.read_bytes().decode().splitlines() == [
        '{"format_version": 1, "episodes": [',
        '  {"split": "train", "episode": 0, "steps": 7, "rejected": true},',
        '  {"split": "train", "episode": 3, "steps": 9, "trim": [1, 5], '
        '"instructions": [{"start": 1, "end": 2, "text": "là"}]}',
        "]}",
    ]


def test_writers_keep_each_other_s_decisions(folder, tmp_path):
    path = tmp_path / "review.json"
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda episode: decide(folder, path, episode, rejected=True), range(5)))
    with pytest.raises(LbmError, match="Episode 1 was changed elsewhere"):
        decide(folder, path, 1, trim=(0, 2))
    assert [each["rejected"] for each in json.loads(path.read_text())["episodes"]] == [True] * 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"episodes": [', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"format_version": 2, "episodes": []}', "Upgrade"),
        ('{"episodes": []}', "would pass its limit"),
    ],
    ids=["cut", "deep", "newer", "full"],
)
def test_a_file_that_cannot_take_a_decision_stays_as_it_is(folder, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(curation, "MAX_JSON_BYTES", 50)
    (path := tmp_path / "review.json").write_text(content)
    with pytest.raises(LbmError, match=message):
        decide(folder, path, 0, rejected=True)
    assert path.read_text() == content


def test_a_resized_copy_follows_its_origin_s_review_until_it_has_its_own(tmp_path, capsys):
    path, origin, out = toys.write_source(tmp_path, toys.ARM, held_out=0), tmp_path / "arm data", tmp_path / "small"

    def removed_from_the_copy(*entries):
        write_review(origin / REVIEW_FILE, *entries)
        assert main(["data", "resize", str(origin), f"--out={out}", "--size=6"]) == 0
        return toys.change_source(path, dataset="./small").selection.filtered_frames.get("review")

    (origin / "lbm_teleop.json").write_text('{"embodiment": "arm", "rate_hz": 3}')
    assert [removed_from_the_copy(*each) for each in ([], [REJECTED], [], [TRIMMED])] == [None, 3, None, 6]
    assert json.loads((out / "lbm_teleop.json").read_text()) == {"embodiment": "arm", "rate_hz": 3}
    decide(tmp_path, out / REVIEW_FILE, 0, rejected=True)
    assert (removed_from_the_copy(TRIMMED), "Warning" in capsys.readouterr().err) == (13, False)
    assert (removed_from_the_copy(REJECTED), "decisions of its own" in capsys.readouterr().err) == (13, True)
    (out / REVIEW_FILE).unlink()
    assert removed_from_the_copy(REJECTED) == 3


def test_a_run_does_not_resume_on_another_review(toy_run, toy_mixture, toy_overrides, tmp_path):
    run, data = shutil.copytree(toy_run, tmp_path / "run"), shutil.copytree(toy_mixture.parent, tmp_path / "data")
    write_review(data / "arm data" / REVIEW_FILE, TRIMMED)
    with pytest.raises(LbmError, match=r"sources\.arm\.data=(\w+) \(now \1\+review\.\w+\)\.\n.*--allow-changes"):
        train(load_config("tiny", toy_overrides | {"mixture": str(data / toy_mixture.name)}), run)
