import json
import shutil
import time

import numpy as np
import pytest

from lbm_jax import LbmError, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.rlds.writer import DatasetWriter
from lbm_jax.data.sources.source import open_source
from lbm_jax.sim.recording import record
from lbm_jax.tools.teleop import recorder, server
from lbm_jax.tools.teleop import session as session_module
from tests.support import browser, toy_rig
from tests.support.operators import commanded, drive, rig_of, until

FORWARD = {"right": {"move": (0.01, 0, 0)}}


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(session_module, "SILENCE_SECONDS", 60)


def record_one(session, steps):
    drive(session, presses=["start"])
    drive(session, steps, hands=FORWARD)
    drive(session, presses=["keep"])


def test_a_kept_episode_is_stored_at_once_with_each_action_after_its_observation(opened_session, tmp_path):
    session = opened_session("solo", "Obedient")
    drive(session, 3, hands=FORWARD, presses=["start"])
    drive(session, presses=["discard"])
    drive(session, presses=["start"])
    drive(session, 5)  # The recording waits for the first motion.
    drive(session, 7, hands=FORWARD)
    drive(session, presses=["keep"])

    (episode,) = open_dataset(tmp_path / "démos 1")
    actions, states = episode["action"], episode["observation/state"]
    assert len(actions) == 7
    assert states[0, :10] == pytest.approx(toy_rig.REST)
    assert states[1:, :10] == pytest.approx(actions[:-1])
    assert (np.diff(actions[:, 0]) > 0.005).all()
    assert episode["observation/side"][:, 0, 0, 0] == pytest.approx(100 * states[:, 0], abs=0.51)
    assert [episode[key][0] for key in ("language_instruction", "language_instruction_2")] == ["wave", "say hello"]
    assert episode.metadata["episode_metadata/attempt"] == 1


def test_the_frames_of_a_takeover_are_marked_and_the_gripper_stays_closed(opened_session, creeping, tmp_path):
    session = opened_session("solo", "Obedient", policy="solo")
    drive(session, presses=["start"])
    drive(session, 11, head={"move": (0, 0.01, 0), "tracked": True}, hands={"right": {"trigger": 0.1}})
    drive(session, 5, hands={"right": FORWARD["right"] | {"trigger": 0}})
    drive(session, 4, presses=["policy"])
    drive(session, presses=["keep"])

    (episode,) = open_dataset(tmp_path / "démos 1")
    assert episode["intervention"].tolist() == [False] * 12 + [True] * 5 + [False] * 4
    steps = np.diff(episode["action"], axis=0)
    assert (steps[3:11, 2] > 0).all()
    assert (steps[11:16, 0] > 0.005).all()
    assert abs(steps[:, :3]).max() < 0.011
    assert episode["action"][11:17, 9].max() < 0.005


def test_a_rollout_that_the_rig_has_not_judged_is_no_success(opened_session, creeping, tmp_path, monkeypatch):
    session = opened_session("solo", "Obedient", policy="solo")
    monkeypatch.setattr(type(rig_of(session)), "outcome", lambda rig: None)
    drive(session, presses=["start"])
    drive(session, 5)
    drive(session, presses=["keep"])
    (episode,) = open_dataset(tmp_path / "démos 1")
    assert not episode.metadata["episode_metadata/success"]


def test_silence_stops_the_policy_and_the_recording_and_keeps_the_take(opened_session, creeping):
    session = opened_session("solo", "Obedient", policy="solo")
    drive(session, 8, presses=["start"])
    session.hang_up()
    session.tick()
    held = commanded(session, "right_hand")
    for _ in range(5):
        session.tick()
    drive(session, 5)  # Another tab does not start it again by itself.
    assert held[2] > toy_rig.REST[2]
    assert rig_of(session).action[:9] == pytest.approx(held)
    assert (session.show()["driver"], session.take.seconds) == ("operator", 8 / 20)


def test_a_page_that_says_nothing_more_leaves_no_motion_owed(opened_session, monkeypatch):
    session = opened_session("solo", "Obedient")
    drive(session, hands={"right": {"move": (0.15, 0, 0)}})
    monkeypatch.setattr(session_module, "SILENCE_SECONDS", 0.01)
    time.sleep(0.02)
    for _ in range(10):
        session.tick()
    assert commanded(session, "right_hand")[0] == pytest.approx(0.45)


def test_stop_holds_until_the_operator_has_let_go(opened_session):
    session = opened_session("solo", "Obedient")
    drive(session, 3, hands=FORWARD)
    held = commanded(session, "right_hand")
    drive(session, hands=FORWARD, presses=["stop"])
    drive(session, 5, hands=FORWARD)
    assert (commanded(session, "right_hand") == held).all()
    drive(session)
    drive(session, hands=FORWARD)
    assert commanded(session, "right_hand")[0] > held[0]


@pytest.mark.parametrize(
    ("press", "then", "driver"),
    [
        ("policy", {}, "policy"),
        ("policy", {"presses": ["stop"]}, "operator"),
        ("policy", {"hands": FORWARD}, "operator"),
        ("start", {"presses": ["stop"]}, "operator"),
    ],
)
def test_a_policy_that_waits_for_a_step_to_end_can_be_called_off(opened_session, creeping, press, then, driver):
    session = opened_session(policy="atlas")
    drive(session, feet={"left": (0, 0.3)})
    drive(session, presses=[press])
    drive(session, **then)
    drive(session, 45)
    assert session.show()["driver"] == driver


@pytest.mark.parametrize("pause", ["stop", "silence"])
def test_a_head_that_turns_in_a_pause_leaves_no_jump(opened_session, pause):
    session, turning = opened_session("atlas_mts"), {"turn": (0, 0, 0.03), "tracked": True}
    drive(session, presses=["start"])
    drive(session, 3, hands=FORWARD, head=turning)
    if pause == "stop":
        drive(session, presses=["stop"])
    else:
        session.hang_up()
        session.tick()
    drive(session, 10, head=turning)
    drive(session, 3, hands=FORWARD, head=turning)
    neck = np.array(session.take.columns["action"])[:, session._rig.embodiment.action_columns["neck_yaw"].start]
    assert np.diff(neck) == pytest.approx([0.02] * 5, abs=0.011)


def test_motion_that_waited_in_a_stalled_link_is_dropped(served, monkeypatch):
    monkeypatch.setattr(server, "SILENCE_SECONDS", 0.05)
    session, url = served("solo", "Obedient")
    with browser.socket_to(url) as socket:
        socket.send("{}")
        until(lambda: session.frame)
        time.sleep(0.3)
        socket.send(json.dumps({"hands": FORWARD, "presses": ["start"]}))
        until(lambda: session.take)
        socket.send(json.dumps({"hands": {"right": {"move": (0, 0.01, 0)}}, "frames": 100}))
        until(lambda: commanded(session, "right_hand")[1] > 0)
    assert commanded(session, "right_hand")[0] == toy_rig.REST[0]


def test_a_faulty_observation_stops_the_robot_and_costs_no_episode(opened_session, monkeypatch, tmp_path):
    session = opened_session("solo", "Obedient")
    drive(session, 4, hands=FORWARD, presses=["start"])
    held = commanded(session, "right_hand")
    with monkeypatch.context() as patch:
        patch.setattr(rig_of(session), "floor", np.inf)
        drive(session, 3, hands=FORWARD)
    assert (commanded(session, "right_hand") == held).all()
    assert "right_hand" in session.show()["problem"]
    drive(session, presses=["keep"])
    assert [len(each["action"]) for each in open_dataset(tmp_path / "démos 1")] == [3]


def failing(*_):
    raise ConnectionError("bus off")


@pytest.mark.parametrize(("method", "steps"), [("step", 3), ("outcome", 4), ("views", 6)])
def test_an_error_in_a_rig_costs_no_episode(opened_session, monkeypatch, tmp_path, method, steps):
    session = opened_session("solo", "Obedient")
    drive(session, 4, hands=FORWARD, presses=["start"])
    monkeypatch.setattr(rig_of(session), method, failing)
    drive(session, 3, hands=FORWARD)
    assert "bus off" in session.show()["problem"]
    reached = rig_of(session).action
    drive(session, presses=["keep"])
    (episode,) = open_dataset(tmp_path / "démos 1")
    assert len(episode["action"]) == steps
    assert episode["action"][-1] == pytest.approx(reached)


def test_after_an_error_the_rig_gets_no_action_and_then_goes_on_from_where_it_is(opened_session, monkeypatch):
    session = opened_session("solo", "Obedient")
    drive(session, 4, hands=FORWARD, presses=["start"])
    with monkeypatch.context() as patch:
        patch.setattr(rig_of(session), "step", failing)
        drive(session, hands=FORWARD)
    rig_of(session).action[:3] = 0.2, 0.1, 0.5  # Someone frees the arm by hand.
    drive(session, 3, hands=FORWARD)
    drive(session, 3)
    assert rig_of(session).action[:3] == pytest.approx([0.2, 0.1, 0.5])
    drive(session, hands=FORWARD)
    assert rig_of(session).action[:3] == pytest.approx([0.206, 0.1, 0.5])
    assert session.take.seconds == 4 / 20


def test_after_a_failed_reset_the_rig_gets_no_action_until_one_succeeds(opened_session, monkeypatch):
    session = opened_session("solo", "Obedient")
    with monkeypatch.context() as patch:
        patch.setattr(rig_of(session), "reset", failing)
        record_one(session, 3)
        rig_of(session).action[0] = 0.2
        drive(session)
        drive(session, 2, hands=FORWARD, presses=["keep"])
    assert (session.show()["phase"], session.show()["kept"], rig_of(session).action[0]) == ("unready", 1, 0.2)
    drive(session)
    record_one(session, 3)
    assert session.show()["kept"] == 2


@pytest.mark.parametrize("replacement", ["nothing", "an empty folder", "an older copy"])
def test_the_count_is_that_of_a_folder_that_was_moved(opened_session, tmp_path, replacement):
    out = tmp_path / "démos 1"
    session = opened_session("solo", "Obedient")
    record_one(session, 2)
    shutil.copytree(out, tmp_path / "copy")
    record_one(session, 2)
    out.rename(tmp_path / "moved")
    if replacement == "an empty folder":
        out.mkdir()
    elif replacement == "an older copy":
        (tmp_path / "copy").rename(out)
    record_one(session, 3)
    assert session.show()["kept"] == len(open_dataset(out)) == 1 + (replacement == "an older copy")
    assert "was moved" in session.show()["problem"]
    assert (read_dataset(out).split("train").rate_hz, len(open_dataset(tmp_path / "moved"))) == (20, 2)
    with pytest.raises(LbmError, match="open in another writer"):
        opened_session("solo", "Obedient")


def test_an_episode_is_not_added_to_other_data_that_took_the_folder_s_place(opened_session, tmp_path):
    out = tmp_path / "démos 1"
    session = opened_session("solo", "Obedient")
    record_one(opened_session("solo", "Wide", out=tmp_path / "wide"), 2)
    out.rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "wide", out)
    record_one(session, 3)
    assert "Move that folder away" in session.show()["problem"]
    assert len(open_dataset(out)) == 1
    shutil.rmtree(out)
    drive(session, presses=["keep"])
    assert open_dataset(out)[0]["observation/side"].shape == (4, 8, 12, 3)


def test_a_draft_does_not_favour_the_frames_before_a_takeover(opened_session, tmp_path):
    record_one(opened_session("solo"), 3)
    assert main(["init", str(tmp_path / "démos 1"), f"--out={tmp_path / 'mine.yaml'}"]) == 0
    assert open_source(tmp_path / "mine.yaml").spec.early_frames is None


def test_a_draft_has_the_rate_at_which_a_rig_was_recorded(opened_session, tmp_path):
    record_one(opened_session("solo", "Obedient"), 3)
    assert main(["init", str(tmp_path / "démos 1"), f"--out={tmp_path / 'mine.yaml'}"]) == 0
    assert open_source(tmp_path / "mine.yaml").embodiment.rate_hz == 20


def test_an_episode_that_could_not_be_written_can_be_kept_again(opened_session, monkeypatch, tmp_path):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    session = opened_session("solo", "Obedient")
    with monkeypatch.context() as patch:
        patch.setattr(DatasetWriter, "add", full_disk)
        record_one(session, 4)
    assert "No space left" in session.show()["problem"]
    drive(session, presses=["keep"])
    assert [len(each["action"]) for each in open_dataset(tmp_path / "démos 1")] == [5]
    assert session.show()["problem"] == ""


def test_an_episode_ends_at_the_limit(opened_session, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SECONDS", 0.25)
    session = opened_session("solo", "Obedient")
    drive(session, 9, hands=FORWARD, presses=["start"])
    assert (session.show()["phase"], session.take.seconds) == ("full", 0.25)


def test_a_folder_is_continued_only_with_the_same_robot_and_by_one_process(opened_session, tmp_path):
    out = tmp_path / "démos 1"
    for steps in (2, 3):
        with server.open_session(server.Setup("solo", out, rig=f"{toy_rig.__file__}:Obedient")) as session:
            record_one(session, steps)
            with pytest.raises(LbmError, match="démos 1"):
                opened_session("solo", "Obedient")
        assert rig_of(session).is_closed
    with pytest.raises(LbmError, match="holds a --rig on solo at 20 Hz"):
        opened_session("solo")
    with pytest.raises(LbmError, match=r"'observation/side' in .* is not as this robot gives it"):
        opened_session("solo", "Wide")
    with pytest.raises(LbmError, match="démos 1"):
        record("solo", "pick_place", 1, out)
    assert [(len(each["action"]), each.metadata["episode_metadata/attempt"]) for each in open_dataset(out)] == [
        (2, 0),
        (3, 1),
    ]


def test_scripted_recordings_are_not_added_to(opened_session, sim_root):
    with pytest.raises(LbmError, match="sim_ramen"):
        opened_session("ramen", out=sim_root / "sim_ramen")


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"toy": "Blind"}, r"Blind: observe\(\)\['images'\] is empty"),
        ({"toy": "Mute"}, "no 'prompt'. Give one there, or pass --instruction"),
        ({"toy": "Short"}, "what reset returns is not 10 finite numbers"),
        ({"toy": "Unplugged"}, r"toy_rig.py.*no cable"),
        ({"toy": "Obedient", "policy": "ramen"}, "--policy: the robot of ramen differs from solo"),
        ({"toy": "Obedient", "embodiment": "widowx"}, "no pose named right_hand"),
    ],
)
def test_a_mistake_in_a_rig_is_named(opened_session, creeping, setup, message):
    with pytest.raises(LbmError, match=message):
        opened_session(**{"embodiment": "solo"} | setup)


def test_the_server_is_on_loopback_and_refuses_other_origins(served):
    browser.assert_only_its_own_page_may_ask(served("solo", "Obedient")[1])


def test_the_manuals_rig_records(opened_session, pytestconfig, tmp_path):
    page = (pytestconfig.rootpath / "docs/teleoperation.md").read_text()
    (tmp_path / "my_rig.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    session = opened_session("solo", task=None, rig=f"{tmp_path / 'my_rig.py'}:MyRig")
    drive(session, presses=["start"])
    drive(session, 5, hands={"right": {"move": (0.01, 0, 0)}})
    drive(session, presses=["keep"])
    (episode,) = open_dataset(tmp_path / "démos 1")
    assert (np.diff(episode["action"][:, 0]) > 0).tolist() == [True] * 4
