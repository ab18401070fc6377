"""Scripted operators. They look at the simulator as a person looks at the images, and act through a page's inputs."""

import time

import numpy as np

from lbm_jax.policy.loading import load_robot
from lbm_jax.sim.tasks.pick_place import _MAT
from lbm_jax.tools.teleop.limbs import Inputs

EMULATOR = """;
window.device = new IWER.XRDevice(IWER.metaQuest3, {stereoEnabled: true});
device.installRuntime({forceInstall: true});"""


def rig_of(session):
    return session._rig._rig


def commanded(session, field):
    return session._steering.action[session._rig.embodiment.action_columns[field]].copy()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def pick_and_place(session, move_by, set_grip):
    """`move_by(xyz)` need not be exact."""
    rig = rig_of(session)

    def go(target):
        for _ in range(40):
            if abs(error := target - commanded(session, "right_hand")[:3]).max() < 0.004:
                return
            move_by(error)
            until(lambda: abs(session._steering.hands["right"]._move).max() < 0.001)
        raise AssertionError(f"the hand is {error} away")

    def grip(share):
        set_grip(share)
        until(lambda: abs(session.frame["grips"]["right"] - share) < 0.01)

    cube, up = rig.world.position(rig._episode.goal), np.array([0, 0, 0.09])
    mat = np.array([*_MAT, cube[2] + 0.004])
    go(cube + up)
    go(cube)
    grip(1)
    for target in (cube + up, mat + up, mat):
        go(target)
    grip(0)
    go(mat + up)


class Keyboard:
    KEYS = ("KeyW", "KeyS"), ("KeyA", "KeyD"), ("KeyR", "KeyF")

    def __init__(self, page):
        self._keys, self._page = page.keyboard, page

    def move_by(self, error):
        is_near = abs(error).max() < 0.03
        seconds = 0.85 * abs(error) / (0.05 if is_near else 0.2)
        axes = [axis for axis in np.argsort(seconds) if abs(error[axis]) > (0.003 if is_near else 0.015)]
        keys = {axis: self.KEYS[axis][int(error[axis] < 0)] for axis in axes}
        for key in ["Shift"] * int(is_near) + list(keys.values())[::-1]:
            self._keys.down(key)
        start = time.monotonic()
        for axis, key in keys.items():
            time.sleep(max(0, start + seconds[axis] - time.monotonic()))
            self._keys.up(key)
        self._keys.up("Shift")
        self._page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done, 70)))")

    def set_grip(self, share):
        if ("closed" in self._page.inner_text("#details").partition("·")[0]) != bool(share):
            self._keys.press("Space")


class Headset:
    def __init__(self, page):
        self._page = page
        page.click("#headset")
        page.wait_for_function("() => device.activeSession?.renderState.baseLayer")

    def do(self, script, frames=3):
        self._page.evaluate(
            f"""async () => {{
              const {{left, right}} = device.controllers;
              const frame = () => new Promise((done) => device.activeSession.requestAnimationFrame(done));
              {script};
              for (let count = 0; count < {frames}; count++) await frame();
            }}"""
        )

    def click(self, side, button):
        for value in (1, 0):
            self.do(f"{side}.updateButtonValue('{button}', {value})")

    def move_by(self, error):
        steps = int(np.linalg.norm(error) / 0.015) + 1
        forward, left, up = error / steps
        self.do(
            f"""for (let step = 0; step < {steps}; step++) {{
              right.position.set(right.position.x - {left}, right.position.y + {up}, right.position.z - {forward});
              await frame();
            }}"""
        )
        time.sleep(0.07)

    def set_grip(self, share):
        for value in (0.5, 0.95 if share else 0.05, share):
            self.do(f"right.updateButtonValue('trigger', {value})", 2)


def drive(session, steps=1, **inputs):
    """Sends the same inputs before each step, with no page."""
    for _ in range(steps):
        session.hear(Inputs(**inputs))
        session.tick()


class Creeping:
    """A policy that moves the right hand up by 1 mm a step, with its gripper closed."""

    embodiments = ()

    def __init__(self, name):
        self._embodiment = load_robot(name, None)

    def describe(self, name=None):
        return self._embodiment.describe() | {"chunk_steps": 32, "history_steps": ()}

    def infer(self, observation, name, seed, prefix=None):
        start = np.concatenate([observation["state"][field.name] for field in self._embodiment.action])
        actions, columns = np.tile(start, (32, 1)), self._embodiment.action_columns
        actions[:, columns["right_hand"].start + 2] += 0.001 * np.arange(1, 33)
        actions[:, columns["right_gripper"]] = 0
        return {"actions": actions}
