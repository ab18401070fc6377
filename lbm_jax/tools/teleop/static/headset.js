// A WebXR session: the changes of the head's and the controllers' poses, in the robot's axes.
import { openEyes } from "./eyes.js";
import { edges, vibrate } from "./gamepads.js";

// The layout xr-standard.
const TRIGGER = 0, CLUTCH = 1, STICK = 2;
const BUTTONS = { right: { 4: "next", 5: "discard" }, left: { 4: "policy", 5: "stop" } };
const STICK_DEAD_ZONE = 0.3, AIM_MILLISECONDS = 150;

// Returns a function that says whether the headset drives.
export function offerHeadset(page, button) {
  let session = null;
  navigator.xr?.isSessionSupported("immersive-vr").then((is) => { button.hidden = !is; }, () => {});
  button.onclick = async () => {
    button.blur();
    if (session) return session.end();
    try {
      session = await navigator.xr.requestSession("immersive-vr");
      session.addEventListener("end", () => {
        session = null;
        button.textContent = "Enter VR";
        page.press("stop");
      });
      await drive(page, session);
      button.textContent = "Leave VR";
    } catch (error) {
      await session?.end();
      button.textContent = `Enter VR (${error.message})`;
    }
  };
  return () => session !== null;
}

async function drive(page, session) {
  const draw = await openEyes(page, session), space = await session.requestReferenceSpace("local");
  const newlyDown = edges(), triggers = {}, aimedSince = {}, wasTracked = {};
  let last = {}, heading = 0, attempt = null;
  space.addEventListener("reset", () => { attempt = null; });

  session.requestAnimationFrame(function each(time, frame) {
    session.requestAnimationFrame(each);
    const viewer = frame.getViewerPose(space);
    if (viewer) draw(viewer);
    if (!viewer || session.visibilityState !== "visible") {
      last = {};
      return; // The silence stops the robot.
    }
    if (attempt !== page.frame?.attempt) { // Where the operator now looks is the robot's forward.
      [attempt, heading, last] = [page.frame?.attempt, yawOf(viewer.transform.orientation), {}];
    }
    const now = { head: viewer.transform }, inputs = { hands: {}, feet: {}, headset: true };
    const turned = yawOf(now.head.orientation) - yawOf((last.head ?? now.head).orientation);
    inputs.head = { ...change(last.head, now.head, heading), turn: [0, 0, Math.atan2(Math.sin(turned), Math.cos(turned))] };

    for (const { handedness: side, gamepad: pad, gripSpace } of session.inputSources) {
      if (!pad || !(side in BUTTONS)) continue;
      const pose = pad.buttons[CLUTCH]?.pressed && gripSpace && frame.getPose(gripSpace, space);
      wasTracked[side] ||= pose && !pose.emulatedPosition; // An emulator's positions are all guesses.
      if (pose && !(pose.emulatedPosition && wasTracked[side])) now[side] = pose.transform;
      inputs.hands[side] = now[side] ? change(last[side], now[side], heading) : {};
      const trigger = pad.buttons[TRIGGER].value;
      if (trigger !== (triggers[side] ?? trigger)) inputs.hands[side].trigger = trigger;
      triggers[side] = trigger;

      const stick = [-(pad.axes[STICK + 1] ?? 0), -(pad.axes[STICK] ?? 0)];
      aimedSince[side] = Math.hypot(...stick) > STICK_DEAD_ZONE ? aimedSince[side] ?? time : null;
      if (time - (aimedSince[side] ?? time) > AIM_MILLISECONDS) inputs.feet[side] = stick;
      for (const name of newlyDown(pad, BUTTONS[side])) page.press(name);
      vibrate(pad, page.frame?.contact[side]);
    }
    last = now;
    page.send(inputs);
  });
}

// WebXR has x to the right, y up and z backward.
function toRobot([x, y, z], heading) {
  const cos = Math.cos(heading), sin = Math.sin(heading);
  return [-z * cos - x * sin, z * sin - x * cos, y];
}

// From the axis through the ears, which stays level when the operator looks down.
function yawOf({ x, y, z, w }) {
  return Math.atan2(2 * (w * y - x * z), 1 - 2 * (y * y + z * z));
}

function change(before, after, heading) {
  if (!before) return { tracked: true };
  const move = ["x", "y", "z"].map((axis) => after.position[axis] - before.position[axis]);
  const a = after.orientation, b = before.orientation;
  const real = a.w * b.w + a.x * b.x + a.y * b.y + a.z * b.z; // Of a times the inverse of b.
  const axis = [
    a.x * b.w - a.w * b.x - a.y * b.z + a.z * b.y,
    a.y * b.w - a.w * b.y - a.z * b.x + a.x * b.z,
    a.z * b.w - a.w * b.z - a.x * b.y + a.y * b.x,
  ];
  const sine = Math.hypot(...axis), scale = sine && (real < 0 ? -2 : 2) * Math.atan2(sine, Math.abs(real)) / sine;
  return { move: toRobot(move, heading), turn: toRobot(axis.map((each) => each * scale), heading), tracked: true };
}
