import itertools
import re

import numpy as np
import pytest

from benchmarks import tasks as measured
from lbm_jax import LbmError, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.sim.demonstration import demonstrate, perform, world_of
from lbm_jax.sim.episode import Episode, Progress, check_disturbances
from lbm_jax.sim.recording import record
from lbm_jax.sim.robots import STAND_INS
from lbm_jax.sim.script import Script
from lbm_jax.sim.tasks import TASKS, cubes
from lbm_jax.sim.tasks.task import Stage
from lbm_jax.sim.world import World


@pytest.mark.parametrize(("task", "robot"), measured.PAIRS)
def test_an_expert_succeeds_and_needs_longer_to_recover(task, robot):
    scene = int(task == "fetch_and_pack")  # Its expert drops a knocked cube in about one scene of five, as in scene 0.
    calm = measured.expert(task, robot, 7, scene)
    assert (calm.progress.done, calm.broke_off, calm.disturbed) == (True, False, [])
    troubled = measured.expert(task, robot, 7, scene, ("all",))
    assert (troubled.progress.done, troubled.broke_off) == (True, False)
    assert set(troubled.disturbed) == {
        "knock",
        *["push"] * (robot == "atlas"),
        *["lid"] * (task in ("lid", "fetch_and_pack")),
    }
    assert troubled.steps > calm.steps + 10
    np.testing.assert_array_equal(troubled.start, calm.start)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_scene_left_alone_reaches_no_stage_and_has_unseen_wordings(task):
    episode = Episode(world_of("atlas", task.name), task, 0, np.random.default_rng(0))
    for _ in range(45):
        episode.step(episode.start)
    assert (episode.progress.reached, episode.broke_off, episode.world.model.neq) == (0, False, task.name == "cloth")
    seen, unseen = ({each for goal in task.goals for each in task.wordings(goal, 0, flag)} for flag in (False, True))
    assert seen
    assert unseen
    assert not seen & unseen


def test_a_cube_that_was_never_lifted_out_of_the_box_is_not_placed():
    episode = Episode(world_of("ramen", "lid"), TASKS["lid"], 0, np.random.default_rng(0))
    episode.world.data.joint("red").qpos[:2] = mat = 0.36, -0.34
    for _ in range(15):
        episode.step(episode.start)
    assert cubes.lies_alone_on(episode.world, "red", mat, colours=["red"])
    assert episode.progress.reached == 0


def test_the_long_job_names_its_disturbances_before_any_scene_is_laid_out():
    task = TASKS["fetch_and_pack"]
    with pytest.raises(LbmError, match="knock"):
        check_disturbances(["knok"], [(World(STAND_INS["atlas"], task.add_scene), task)])


def test_the_long_job_takes_a_minute_and_the_wrong_cube_on_the_mat_does_not_do_it():
    task, world, rng = TASKS["fetch_and_pack"], world_of("atlas", "fetch_and_pack"), np.random.default_rng(0)
    episode = Episode(world, task, 0, rng)
    other = Progress(task.stages(world, "green"), 30)
    reached = {episode.progress.reached}
    for _ in perform(episode, Script(world, episode.start, rng)):
        other.update()
        reached.add(episode.progress.reached)
    assert (episode.goal, reached, other.done) == ("red", set(range(8)), False)
    assert episode.steps > 60 * 30
    assert all(task.wordings("red", stage, False) == task.wordings("red", 0, False) for stage in range(7))


@pytest.mark.parametrize("attempt", range(3))
def test_the_expert_looks_at_the_ropes_end_before_it_reaches_for_it(attempt):
    world, rng = world_of("atlas", "rope"), np.random.default_rng(attempt)
    episode = Episode(world, TASKS["rope"], 0, rng)
    list(itertools.islice(perform(episode, Script(world, episode.start, rng)), 23))
    red, green, _ = world.images()["head_left"].astype(int).T
    assert (red > 4 * green).sum() >= 5


def test_a_stage_has_to_hold_and_a_later_one_counts_the_earlier():
    holds = [False]
    progress, reached = Progress([Stage("skipped", lambda: False), Stage("held", lambda: holds[0], 2)], 1), []
    for holds[0] in (True, True, False, True, True, True, False):
        progress.update()
        reached.append(progress.reached)
    assert reached == [0, 0, 0, 0, 0, 2, 2]


def test_the_instruction_goes_back_to_a_lasting_stage_that_is_undone():
    holds = [True]
    progress = Progress([Stage("first", lambda: holds[0], lasting=True), Stage("second", lambda: False)], 1)
    progress.update()
    assert [(progress.reached, progress.working_on) for holds[0] in (True, False)] == [(1, 1), (1, 0)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["lift the cube", "raise the block"]', '"lift it"', "wordings: return a list"),
        ("> TABLE + 0.1", "> 0", "the last one holds at the start"),
        ("        return world.home_action\n", "", "reset: return the action"),
        ("yield from script.move(15)", "yield script.move(15)", "with `yield from`"),
        ("20, right_hand=", "20, righthand=", "line \\d+: KeyError: 'righthand'"),
        ("[HALF] * 3", "[0] * 3", "size"),
    ],
)
def test_a_mistake_in_a_users_task_is_named(old, new, message, tmp_path, pytestconfig):
    code = re.search(r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/own-task.md").read_text(), re.DOTALL)[1]
    (tmp_path / "mine.py").write_text(code.replace(old, new))
    with pytest.raises(LbmError, match=message):
        record("ramen", f"{tmp_path}/mine.py:Raise", 1, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_recording_of_sort_has_an_instruction_for_each_stage():
    done = demonstrate("ramen", "sort", 0, (), 3)
    instructions = list(dict.fromkeys(done.steps["language_instruction"]))
    assert done.succeeded
    for text, colour, mat in zip(instructions, done.goal.split(), ("far", "middle", "near"), strict=True):
        assert {colour, mat} <= set(re.findall(r"\w+", text))


def test_disturbances_are_part_of_a_recording(tmp_path, sim_root):
    record("ramen", "pick_place", 1, tmp_path, disturb=("knock",))
    assert len(open_dataset(tmp_path)[0]["action"]) > len(open_dataset(sim_root / "sim_ramen")[0]["action"])
    with pytest.raises(LbmError, match="seed 0 and --disturb knock"):
        record("ramen", "pick_place", 2, tmp_path)


def test_a_late_expert_closes_on_nothing_and_its_mistake_is_marked(tmp_path):
    record("ramen", "pick_place", 4, tmp_path, disturb=("knock",), reaction=1.6)
    gripper, empty_grasps = world_of("ramen", "pick_place").embodiment.action_columns["right_gripper"], 0
    for episode in open_dataset(tmp_path):
        mistaken, is_closed = episode["mistake"], episode["action"][:, gripper][:, 0] < 0.01
        noticed = mistaken.argmin()
        assert noticed > 0
        assert not mistaken[noticed:].any()
        empty_grasps += is_closed[noticed - 1] and not is_closed[noticed + 7] and is_closed[noticed + 7 :].any()
    assert empty_grasps > 0
    with pytest.raises(LbmError, match=r"knock --reaction 1\.6"):
        record("ramen", "pick_place", 5, tmp_path, disturb=("knock",))


def test_a_jostled_hand_strays_while_the_recorded_actions_do_not(tmp_path):
    command = ["record", "--embodiment=solo", "--task=pick_place", "--episodes=1"]
    assert main([*command, f"--out={tmp_path}/calm"]) == main([*command, f"--out={tmp_path}/not", "--jostle=7e-3"]) == 0
    (calm,), (jostled,) = (open_dataset(tmp_path / name) for name in ("calm", "not"))
    approach = slice(20), slice(3)
    np.testing.assert_allclose(jostled["action"][approach], calm["action"][approach], atol=1e-5)
    assert 0.004 < np.abs(jostled["observation/state"][approach] - calm["observation/state"][approach]).max() < 0.03
    with pytest.raises(LbmError, match=r"--jostle 0\.007"):
        record("solo", "pick_place", 2, tmp_path / "not")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task=tire", "ramen cannot do tire. Choose from: atlas"),
        ("--task=lid --disturb=push", "have no 'push'"),
        ("--task=lid --reaction=1", "Add --disturb"),
        ("--task=absent.py:Mine", "absent.py"),
        ("--task=mine.py:Min", "Did you mean 'Mine'"),
        ("--task=mine.py:Mine", "abstract"),
        ("--task=broken.py:Mine", "broken.py, line 2: ZeroDivisionError"),
    ],
)
def test_a_task_that_does_not_fit_is_refused_before_anything_is_written(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("import lbm_jax\nclass Mine(lbm_jax.Task): ...")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    assert main(["record", "--embodiment=ramen", "--episodes=1", "--out=out", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
