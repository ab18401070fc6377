import pytest

from lbm_jax import LbmError
from lbm_jax.io.schema import validate
from lbm_jax.robot.embodiment import Embodiment, load_embodiment
from lbm_jax.robot.layout import Layout
from tests.support import toys


def joints(name, **changes):
    return Embodiment(name=name, rate_hz=10, action=[{"name": "arm", "kind": "joints", "size": 2} | changes])


def test_hands_share_slots_and_unlike_grippers_do_not():
    atlas, ramen = Layout.of([load_embodiment("atlas"), load_embodiment("ramen")]).index_map("action")
    assert ramen[:18] == atlas[:18]
    assert not set(ramen[18:20]) & set(atlas)
    assert ramen[20:] == (-1,) * 40


def test_joints_share_only_through_a_named_slot():
    robots = [joints("a"), joints("b"), joints("c", slot="same"), joints("d", slot="same")]
    assert Layout.of(robots).index_map("action") == ((0, 1), (2, 3), (4, 5), (4, 5))
    with pytest.raises(LbmError, match="c/arm and e/arm"):
        Layout.of([*robots, joints("e", slot="same", size=3)])


@pytest.mark.parametrize("part", ["state", "action"])
def test_adding_a_robot_moves_nothing(part):
    before, after = (Layout.of(list(map(load_embodiment, names))) for names in (["ramen"], ["ramen", "atlas"]))
    assert after.index_map(part)[0][: before.width(part)] == before.index_map(part)[0]
    assert after.cameras[: len(before.cameras)] == before.cameras


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"kind": "joints"}, "Add 'size'"),
        ({"kind": "gripper"}, "Set 'open' and 'closed'"),
        ({"kind": "pose", "size": 7}, "make 9 values"),
        ({"kind": "pose", "relative_to": "hnad"}, "Did you mean 'hand'"),
        ({"kind": "pose", "hold": "zero"}, "cannot hold it still"),
        (
            {"kind": "vector", "size": 1, "relative_to": "hand"},
            "'hand' is pose of 6 values, and this field vector of 1",
        ),
        ({"kind": "wrench", "relative_to": "hand"}, "only a pose, joints or a vector can be relative"),
    ],
)
def test_a_contradictory_field_is_refused(field, message):
    with pytest.raises(LbmError, match=f"robot.yaml: action.*{message}"):
        validate("robot.yaml", Embodiment, toys.ARM | {"action": [{"name": "x"} | field]})
