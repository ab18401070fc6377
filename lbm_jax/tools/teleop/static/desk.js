// The keyboard, the mouse and a gamepad. Each adds to the same amounts, in seconds at full speed.
import { edges, vibrate } from "./gamepads.js";

const SPEEDS = { // Metres or radians a second.
  forward: 0.2, left: 0.2, up: 0.2, roll: 1, pitch: 1, yaw: 1, neck: 1, rise: 0.25, lean: 0.2,
};
const AXES = {
  forward: ["KeyW", "KeyS"], left: ["KeyA", "KeyD"], up: ["KeyR", "KeyF"],
  yaw: ["KeyQ", "KeyE"], pitch: ["KeyZ", "KeyX"], roll: ["KeyV", "KeyC"],
  neck: ["KeyJ", "KeyL"], rise: ["KeyI", "KeyK"], lean: ["KeyO", "KeyU"],
  walk: ["ArrowUp", "ArrowDown"], sidestep: ["ArrowLeft", "ArrowRight"],
};
const KEYS = { Enter: "next", Backspace: "discard", KeyP: "policy", Escape: "stop", Space: "toggle", KeyH: "hands" };
const BUTTONS = { 0: "next", 1: "discard", 2: "policy", 3: "stop", 4: "hands" }; // The standard layout.
const SLOW = 0.25, DEAD_ZONE = 0.15, SECONDS_A_PIXEL = 0.005, LONGEST_FRAME = 0.25;

const held = new Set(), padEdges = edges();
let amounts = {}, toggle = false, choice = 0, slow = false, counted = 0, polled = 0, trigger = 0;

const add = (name, amount) => { amounts[name] = (amounts[name] ?? 0) + amount; };

function act(page, name) {
  if (name === "toggle") toggle = !toggle;
  else if (name === "hands") choice += 1;
  else page.press(name);
}

// By the clock, so that a tap between two frames counts.
function countKeys(now) {
  const seconds = Math.min(Math.max(now - counted, 0) / 1000, LONGEST_FRAME) * (slow ? SLOW : 1);
  counted = Math.max(counted, now);
  for (const [name, [more, less]] of Object.entries(AXES)) add(name, seconds * (held.has(more) - held.has(less)));
}

export function watchDesk(page, images) {
  const known = new Set([...Object.values(AXES).flat(), ...Object.keys(KEYS)]);
  onkeydown = onkeyup = (event) => {
    countKeys(event.timeStamp);
    slow = event.shiftKey;
    held.delete(event.code);
    const isButtons = event.target instanceof HTMLButtonElement && ["Enter", "Space"].includes(event.code);
    if (event.ctrlKey || event.metaKey || event.altKey) held.clear(); // macOS would not report the keys' release.
    else if (event.type === "keydown" && known.has(event.code) && !isButtons) {
      event.preventDefault();
      held.add(event.code);
      if (event.code in KEYS && !event.repeat) act(page, KEYS[event.code]);
    }
  };
  onblur = () => held.clear();
  images.onpointerdown = (event) => images.setPointerCapture(event.pointerId);
  images.onpointermove = (event) => {
    if (!(event.buttons & 1) || !images.hasPointerCapture(event.pointerId)) return;
    add(event.shiftKey ? "pitch" : "forward", -event.movementY * SECONDS_A_PIXEL);
    add(event.shiftKey ? "yaw" : "left", -event.movementX * SECONDS_A_PIXEL);
  };
  images.onwheel = (event) => {
    event.preventDefault();
    add("up", -(event.deltaMode ? 30 : 1) * event.deltaY * SECONDS_A_PIXEL / 10);
  };
  images.oncontextmenu = (event) => {
    event.preventDefault();
    act(page, "toggle");
  };
}

// Returns the trigger if it has moved.
function countGamepad(page, seconds, sides) {
  const pad = [...navigator.getGamepads?.() ?? []].find((each) => each?.mapping === "standard");
  if (!pad) return undefined;
  const down = (number) => pad.buttons[number].pressed;
  const names = down(6) ? ["neck", "lean", "neck", "rise"]
    : down(5) ? ["roll", "pitch", "yaw", "up"] : ["left", "forward", "yaw", "up"];
  names.forEach((name, number) => {
    const value = pad.axes[number];
    add(name, -seconds * Math.sign(value) * Math.max(Math.abs(value) - DEAD_ZONE, 0) / (1 - DEAD_ZONE));
  });
  add("walk", down(12) - down(13));
  add("sidestep", down(14) - down(15));
  for (const name of padEdges(pad, BUTTONS)) act(page, name);
  vibrate(pad, Math.max(...sides.map((side) => page.frame?.contact[side] ?? 0)));
  return pad.buttons[7].value === trigger ? undefined : (trigger = pad.buttons[7].value);
}

export function readDesk(page) {
  const all = page.frame?.hands ?? [], now = performance.now();
  const sides = [...all.map((side) => [side]), all][choice % (all.length + 1)];
  countKeys(now);
  const pressed = countGamepad(page, Math.min((now - polled) / 1000, LONGEST_FRAME), sides);
  const by = (...names) => names.map((name) => (amounts[name] ?? 0) * (SPEEDS[name] ?? 0));
  const inputs = { hands: {}, head: { move: by("lean", "", "rise"), turn: by("", "", "neck") }, feet: {} };
  for (const side of all) {
    const own = { move: by("forward", "left", "up"), turn: by("roll", "pitch", "yaw"), toggle, trigger: pressed };
    if (sides.includes(side)) inputs.hands[side] = own;
  }
  const stride = [Math.sign(amounts.walk), Math.sign(amounts.sidestep)].map((each) => each * (slow ? 0.5 : 1));
  if (stride.some(Boolean)) inputs.feet = { right: stride, left: stride };
  [amounts, toggle, polled] = [{}, false, now];
  return { inputs, sides };
}
