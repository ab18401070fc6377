"""Excerpts of `fetch_and_pack`, as tasks to record. Its grasps need many scenes, and its walks only a few.

They have the whole job's instructions. A chunk is not trained past an episode's end, so an excerpt may stop anywhere.
"""

import numpy as np

from lbm_jax.robot.geometry import STRIDE
from lbm_jax.sim.robots.parts import TABLE_HEIGHT
from lbm_jax.sim.script import HOVER
from lbm_jax.sim.tasks import box, cubes, pallet, scenery
from lbm_jax.sim.tasks import fetch_and_pack as job
from lbm_jax.sim.tasks.task import Stage

LAST_STRIDE = job.AT_THE_PALLET / 4
assert np.linalg.norm(LAST_STRIDE) < STRIDE


class Opening(job.FetchAndPack):
    """From the start until the robot has begun to walk."""

    name = "opening"
    time_limit = 15.0

    def stages(self, world, goal):
        return [Stage("opened", lambda: box.is_open(world) and _has_set_off(world))]

    def expert(self, script, goal):
        yield from script.unless(self.stages(script.world, goal)[0].test, super().expert(script, goal))


class FirstTrip(job.FetchAndPack):
    """From the last stride towards the pallet until the robot stands with two cubes."""

    name = "first_trip"
    time_limit = 20.0
    left_behind = 1

    def reset(self, world, rng):
        return _standing_at(job.AT_THE_PALLET - LAST_STRIDE, super().reset(world, rng), world, rng)

    def stages(self, world, goal):
        def is_loaded():
            low = _below_the_table(world)
            return len(low) == self.left_behind and all(world.position(each)[2] > 0.3 for each in low)

        return [Stage("loaded", is_loaded)]

    def expert(self, script, goal):
        yield from script.walk(*LAST_STRIDE)
        yield from job.take(script, job.next_loads(script.world, goal))


class SecondTrip(FirstTrip):
    """The same for the last cube. Its expert lays out the others, since a reset is not told the goal."""

    name = "second_trip"
    left_behind = 0

    def expert(self, script, goal):
        world = script.world
        packed = next(each for each in cubes.COLOURS if each != goal)
        _lay_out(world, {goal: job.MAT, packed: world.position("box")[:2]})
        (last,) = _below_the_table(world)
        yield from script.walk(*LAST_STRIDE)
        yield from job.take(script, {"right_hand": last})


class AfterAMiss(job.FetchAndPack):
    """From a hand that closes beside its cube until it is above the cube again.

    The hand first goes back, as it does with a cube. If it stopped at once, a policy would learn to try again only
    when its hand is at rest.
    """

    name = "after_a_miss"
    time_limit = 8.0

    def reset(self, world, rng):
        return _standing_at(job.AT_THE_PALLET, super().reset(world, rng), world, rng)

    def stages(self, world, goal):
        def is_over_a_cube(hand):
            at = world.data.site(hand).xpos
            is_open = world.state()[hand.replace("hand", "gripper")][1] < 0.1
            return is_open and any(np.linalg.norm(at - world.position(each) - HOVER) < 0.05 for each in cubes.COLOURS)

        return [Stage("back", lambda: any(map(is_over_a_cube, job.CARRYING)), 0.2)]

    def expert(self, script, goal):
        """Plays the way to the miss before its first action, so that it is not recorded."""
        world = script.world
        rng = script.rng
        loads = job.next_loads(world, goal)
        hand = rng.choice(list(loads), p=[0.7, 0.3])
        colour = loads[hand]
        _, crouched = pallet.postures(script)
        _unrecorded(world, script.move(42, **crouched))
        if hand == "left_hand":
            _unrecorded(world, cubes.pick(script, loads["right_hand"]))
            _unrecorded(world, script.move(27, right_hand=crouched["right_hand"]))
        elif rng.random() < 0.2:  # It is the second trip.
            _lay_out(world, {goal: job.MAT, colour: world.position("box")[:2]})
            (colour,) = _below_the_table(world)
        angle = rng.uniform(0, 2 * np.pi)
        beside = world.position(colour) + rng.uniform(0.04, 0.09) * np.array([np.cos(angle), np.sin(angle), 0])
        beside[2] += rng.uniform(0, 0.04)
        _unrecorded(world, script.move(24, **{hand: beside + HOVER}))
        _unrecorded(world, script.move(18, **{hand: beside}))
        yield from script.grip(9, 1, hand)
        yield from script.lift(9, HOVER[2], hand)
        if any(hand in world.touching(each) for each in cubes.COLOURS):
            return  # It did not miss them all.
        yield from script.move(27, **{hand: crouched[hand]})
        yield from script.grip(7, 0, hand)
        yield from script.move(30, **{hand: world.position(colour) + 1.5 * HOVER})
        yield from script.move(21, **{hand: world.position(colour) + HOVER})


class AfterAKnock(AfterAMiss):
    """From a hand that closes where its cube was until both hands hold one, among cubes that the miss has pushed."""

    name = "after_a_knock"
    time_limit = 12.0

    def stages(self, world, goal):
        return [Stage("two lifted", lambda: sum(cubes.is_held(world, each) for each in cubes.COLOURS) == 2, 0.3)]

    def expert(self, script, goal):
        world = script.world
        loads = job.next_loads(world, goal)
        _, crouched = pallet.postures(script)
        knock = self.disturbances(world, goal, script.rng)["knock"]
        seen = world.position(loads["right_hand"]) + script.rng.uniform(-0.008, 0.008, 3)
        _unrecorded(world, script.move(42, **crouched))
        for steps, place in (30, seen + 1.5 * HOVER), (21, seen + HOVER), (18, seen):
            for chunk in script.move(steps, right_hand=place):
                next(knock, None)
                world.step(chunk)
        yield from script.grip(9, 1, "right_hand")
        yield from script.lift(9, HOVER[2], "right_hand")
        if any("right_hand" in world.touching(each) for each in cubes.COLOURS):
            return
        yield from script.move(27, right_hand=crouched["right_hand"])
        yield from script.grip(7, 0, "right_hand")
        for hand, colour in loads.items():
            yield from script.move(30, **{hand: world.position(colour) + 1.5 * HOVER})
            yield from cubes.pick(script, colour, hand=hand)
            yield from script.move(27, **{hand: crouched[hand]})


class AfterATrip(job.FetchAndPack):
    """With empty hands at the table, where only the images tell whether to set off again or to shut the box."""

    name = "after_a_trip"
    time_limit = 10.0

    def reset(self, world, rng):
        return _standing_at(np.zeros(2), super().reset(world, rng), world, rng, hands_stay=True)

    def stages(self, world, goal):
        return [Stage("decided", lambda: box.is_shut(world) or _has_set_off(world))]

    def expert(self, script, goal):
        world = script.world
        rng = script.rng
        packed = [each for each in cubes.COLOURS if each != goal][: rng.integers(1, 3)]
        places = {goal: job.MAT} | dict(
            zip(packed, world.position("box")[:2] + np.array(job.IN_BOX[::-1]), strict=False)
        )
        _lay_out(world, {colour: place + rng.uniform(-0.018, 0.018, 2) for colour, place in places.items()})
        _unrecorded(world, script.move(1))  # The cubes touch the table.
        yield from script.unless(lambda: _has_set_off(world), super().expert(script, goal))


def _unrecorded(world, moves) -> None:
    for chunk in moves:
        world.step(chunk)


def _has_set_off(world) -> bool:
    return world.position("left_foot")[1] > 0.2


def _below_the_table(world) -> list[str]:
    return [each for each in cubes.COLOURS if world.position(each)[2] < TABLE_HEIGHT]


def _standing_at(place, start, world, rng, hands_stay=False):
    """Opens the box, and moves the robot to about `place`, ready to carry. Returns the action that it rests at."""
    columns = world.embodiment.action_columns
    for hand, carrying in job.CARRYING.items():
        start[columns[hand]][:3] = carrying
    shift = place + 1.3 * rng.uniform(-job.STANCE_SPREAD, job.STANCE_SPREAD)
    for name in ("torso", "right_foot", "left_foot", *(() if hands_stay else job.CARRYING)):
        start[columns[name]][:2] += shift
    joints = {name: world.data.joint(name).qpos.copy() for name in (*cubes.COLOURS, "box")}
    world.reset(start, joints | {"lid": 1.8})
    return start


def _lay_out(world, places) -> None:
    for colour, place in places.items():
        world.data.joint(colour).qpos = scenery.upright(place, TABLE_HEIGHT + cubes.HALF_CUBE, 0)
    world.update_poses()
