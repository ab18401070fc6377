"""Faults are planted in made-up recordings that have none. Each must be found alone, and its fix must clear it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from lbm_jax.cli.main import main
from lbm_jax.data.sources.source import open_source
from lbm_jax.tools.audit.faults import Survey
from lbm_jax.tools.audit.report import find_faults
from lbm_jax.tools.audit.sample import sampled_steps
from lbm_jax.web import reports
from tests.support import toys

STEPS = 60
STATE, ACTION = "observation/state", "action"
ROBOT = """name: arm
rate_hz: 10
cameras: [front, wrist]
state:
  - {name: hand, kind: pose, rotation: euler_xyz}
  - {name: grip, kind: gripper, open: 1, closed: 0}
  - {name: turntable, kind: joints, size: 1, units: rad}
action:
  - {name: hand, kind: %s, rotation: euler_xyz}
  - {name: grip, kind: gripper, open: 1, closed: 0}
"""
SOURCE = """embodiment: robot.yaml
dataset: ./data
cameras: {front: front, wrist: wrist}
state: observation/state
action:
  hand: {key: action, slice: [0, 6]}
  grip: {key: action, slice: [6, 7]}
language: [words]
"""


def clean_episodes():
    rng, time, episodes = np.random.default_rng(0), np.arange(STEPS + 1)[:, None], []
    for _ in range(6):
        hand = 0.2 * np.sin(time / rng.uniform(5, 9, 6) + rng.uniform(0, 6, 6)) + [0.5, 0, 0.3, 3.1, 0, 0]
        grip = (time < 20) | (time > 45)
        state = np.concatenate([hand, np.roll(grip, 3), np.sin(time / 9)], axis=1)
        state[:, 3] = np.angle(np.exp(1j * state[:, 3]))  # A pose's angles may wrap.
        episodes.append(
            {
                STATE: state[:-1].astype("f"),
                ACTION: np.concatenate([np.diff(state[:, :6], axis=0), grip[:-1]], axis=1).astype("f"),
                "words": ["lift it"] * STEPS,
                **{name: rng.integers(256, size=(STEPS, 4, 4, 3), dtype=np.uint8) for name in ("front", "wrist")},
            }
        )
    return episodes


def write(folder, episodes, kind="delta_pose"):
    toys.write_dataset(folder / "data", episodes)
    (folder / "robot.yaml").write_text(ROBOT % kind)
    (folder / "source.yaml").write_text(SOURCE)
    return folder / "source.yaml"


def faults(path):
    source = open_source(path)
    return find_faults(source, Survey(source), sampled_steps(source))


def apply(fix):
    lines = Path(fix.file).read_text().splitlines()
    if fix.line:
        lines[fix.line - 1] = re.match(" *", lines[fix.line - 1])[0] + fix.yaml
    Path(fix.file).write_text("\n".join(lines if fix.line else [*lines, fix.yaml]))


def put(key, place, value, episodes=slice(None)):
    def plant(all_episodes):
        for episode in all_episodes[episodes]:
            episode[key][place] = value(episode) if callable(value) else value

    return plant


def repeat(episodes):
    episodes[4] = episodes[1] | {"front": episodes[4]["front"]}


def with_codec_noise(episode):
    return 100 + episode["front"] % 2


ALL, ONE = slice(None), slice(2, 3)
PLANTED = {
    "a dead step": ("dead_dimension", put(ACTION, (ALL, 1), 0), ()),
    "a dead gripper command": ("dead_dimension", put(ACTION, (ALL, 6), 1), ()),
    "a dead sensor": ("dead_dimension", put(STATE, (ALL, 7), 0.3), ()),
    "a wrapping joint": ("angle_wrap", put(STATE, (ALL, 7), lambda e: e[STATE][:, 7] % (2 * np.pi) - np.pi), ()),
    "poses as steps": (
        "absolute_as_delta",
        put(ACTION, (ALL, slice(6)), lambda e: e[STATE][:, :6] + e[ACTION][:, :6]),
        (),
    ),
    "a swapped gripper": ("inverted_gripper", put(ACTION, (ALL, 6), lambda e: 1 - e[ACTION][:, 6]), ()),
    "NaN": ("non_finite", put(ACTION, (7, 4), np.nan, ONE), (2,)),
    "infinity": ("non_finite", put(STATE, (7, 0), np.inf, ONE), (2,)),
    "a long wait": ("idle", put(ACTION, (slice(21, 44), slice(6)), 0, ONE), (2,)),
    "a camera that stalls": ("frozen_camera", put("front", slice(30, 50), lambda e: e["front"][30], ONE), (2,)),
    "a still image from a video": ("frozen_camera", put("front", ALL, with_codec_noise, ONE), (2,)),
    "a black camera": ("black_camera", put("wrist", ALL, lambda e: e["wrist"] % 5), (0, 1, 2, 3, 4, 5)),
    "a black episode": ("black_camera", put("wrist", ALL, 0, ONE), (2,)),
    "no words": ("missing_language", put("words", ALL, [" "] * STEPS, ONE), (2,)),
    "a copy": ("duplicate_episodes", repeat, (4,)),
}


def test_the_made_up_recordings_are_clean(tmp_path):
    assert faults(write(tmp_path, clean_episodes())) == []


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_and_its_fix_clears_it(tmp_path, name):
    (kind, plant, where), episodes = PLANTED[name], clean_episodes()
    plant(episodes)
    found = faults(path := write(tmp_path, episodes))
    assert [(each.kind, each.episodes) for each in found] == [(kind, where)]
    apply(found[0].fix)
    assert faults(path) == []


@pytest.mark.parametrize("millimetres", [False, True])
def test_a_pose_that_is_a_step_or_in_other_units_is_found(tmp_path, millimetres):
    episodes = clean_episodes()
    if millimetres:
        put(ACTION, (ALL, slice(3)), lambda e: 1000 * e[STATE][:, :3])(episodes)
    (found,) = faults(path := write(tmp_path, episodes, "pose"))
    assert (found.kind, Path(found.fix.file).stem) == ("far_from_state", "source" if millimetres else "robot")
    apply(found.fix)
    assert faults(path) == []


def test_poses_as_steps_are_found_without_a_state(tmp_path):
    episodes = clean_episodes()
    PLANTED["poses as steps"][1](episodes)
    path = write(tmp_path, episodes)
    toys.write_yaml(tmp_path / "robot.yaml", yaml.safe_load(ROBOT % "delta_pose") | {"state": []})
    toys.change_source(path, state={})
    assert [each.kind for each in faults(path)] == ["absolute_as_delta"]


def test_fixes_of_one_entry_do_not_undo_each_other(tmp_path):
    episodes = clean_episodes()
    for name in ("a swapped gripper", "NaN", "a copy"):
        PLANTED[name][1](episodes)
    put(ACTION, (ALL, slice(3)), lambda e: 1000 * e[STATE][:, :3])(episodes)
    toys.change_source(path := write(tmp_path, episodes, "pose"), action="action", exclude=[])
    found = faults(path)
    assert len(found) == 4
    for finding in found:
        apply(finding.fix)
    assert faults(path) == []


def test_fixes_of_one_field_and_of_two_cameras_do_not_undo_each_other(tmp_path):
    episodes = clean_episodes()
    for name in ("a dead sensor", "a black camera"):
        PLANTED[name][1](episodes)
    put("front", ALL, 0)(episodes)
    put(STATE, (ALL, 5), np.linspace(5, 8, STEPS) % (2 * np.pi) - np.pi)(episodes)
    put(ACTION, (ALL, slice(3)), lambda e: e[STATE][:, [0, 6, 1]])(episodes)  # They command the dead joint to move.
    path, robot = write(tmp_path, episodes), yaml.safe_load(ROBOT % "delta_pose")
    joints = [{"name": "joints", "kind": "joints", "size": 3, "units": "rad"}]
    toys.write_yaml(tmp_path / "robot.yaml", robot | {"state": joints, "action": joints})
    state, action = (f"joints: {{key: {key}, slice: [{at}, {at + 3}]}}" for key, at in ((STATE, 5), (ACTION, 0)))
    path.write_text(re.sub(r"(?s)state: .*(?=language)", f"state:\n  {state}\naction:\n  {action}\n", SOURCE))
    found = faults(path)
    assert sorted(each.kind for each in found) == ["angle_wrap", "black_camera", "black_camera", "dead_dimension"]
    for finding in found:
        apply(finding.fix)
    assert faults(path) == []


def test_steps_in_a_controllers_units_are_not_taken_for_poses(tmp_path):
    episodes = clean_episodes()
    put(ACTION, (ALL, slice(6)), lambda e: 30 * e[ACTION][:, :6])(episodes)
    (found,) = faults(path := write(tmp_path, episodes))
    assert found.kind == "too_fast"
    apply(found.fix)
    assert faults(path) == []


def check(capsys, *arguments):
    assert main(["data", "check", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["findings"]


def test_simulated_recordings_are_clean(sim_root, tmp_path, capsys):
    assert check(capsys, "sim", "--data-root", sim_root, "--strict", "--out", tmp_path / "all.html") == []
    assert check(capsys, sim_root / "sim_ramen", "--out", tmp_path / "one.html") == []
    assert (tmp_path / "all.html").read_text().count("data:image/png") == 3 * (8 * 2 + 1)


def test_the_bridge_samples_splits_overlap(rlds_root, tmp_path, capsys):
    (found,) = check(capsys, "bridge", "--data-root", rlds_root, "--out", tmp_path / "audit.html")
    assert (found["kind"], found["episodes"]) == ("split_overlap", list(range(25)))
    bare = check(capsys, rlds_root / "bridge_dataset", "--out", tmp_path / "audit.html")
    assert [each["kind"] for each in bare] == ["black_camera", "split_overlap"]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("lerobot/gr1_pick_place", ["dead_dimension"] * 2),  # Its legs are all zeros, in the state and the action.
        ("hdf5/lift_image.hdf5", ["missing_language"]),
    ],
)
def test_other_real_recordings_have_no_false_findings(rlds_root, tmp_path, capsys, sample, expected):
    assert main(["data", "import", str(rlds_root.parent / sample), "--out", str(tmp_path / "data")]) == 0
    capsys.readouterr()
    assert [each["kind"] for each in check(capsys, tmp_path / "data", "--out", tmp_path / "audit.html")] == expected


def test_the_page_shows_text_as_text_and_strict_fails(tmp_path, capsys):
    episodes = clean_episodes()
    put("words", ALL, ["<script>alert(1)</script>"] * STEPS)(episodes)
    repeat(episodes)
    with pytest.raises(SystemExit, match="1"):
        main(["data", "check", str(write(tmp_path, episodes)), "--strict", "--out", str(tmp_path / "audit.html")])
    assert "source.yaml:  exclude: [4]" in capsys.readouterr().out
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page


def test_the_plots_name_every_column(tmp_path, capsys, monkeypatch):
    """The wide field has names in the origin. The others follow from their kinds."""
    joints = [f"$joint_{number}$" for number in range(20)]
    episodes = [each | {"wide": np.tile(each[STATE][:, :4], 5)} for each in clean_episodes()]
    path = write(tmp_path, episodes)
    note = {"format": "lerobot", "origin": "", "images": "auto", "column_names": {"wide": joints}}
    (tmp_path / "data/lbm_import.json").write_text(json.dumps(note))
    with (tmp_path / "robot.yaml").open("a") as file:
        file.write("  - {name: wide, kind: joints, size: 19}\n")
    path.write_text(SOURCE.replace("language:", "  wide: {key: wide, slice: [1, 20]}\nlanguage:"))
    drawn = []
    monkeypatch.setattr(reports, "png", lambda figure: drawn.extend(figure.axes) or b"")
    check(capsys, path, "--out", tmp_path / "audit.html")
    names = [text.get_text() for axes in drawn if axes.get_legend() for text in axes.get_legend().get_texts()]
    assert names == ["x", "y", "z", "roll", "pitch", "yaw", "grip", *(each.replace("$", r"\$") for each in joints[1:])]
    assert "$joint_19$: " in (tmp_path / "audit.html").read_text()


def test_a_stride_hides_no_fault(tmp_path, capsys):
    episodes = clean_episodes()
    PLANTED["a camera that stalls"][1](episodes)
    toys.change_source(path := write(tmp_path, episodes), stride=8)
    assert [each["kind"] for each in check(capsys, path, "--out", tmp_path / "audit.html")] == ["frozen_camera"]
