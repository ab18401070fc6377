// Shows the server's frames, and sends it the inputs of the desk or the headset. limbs.py describes them.
import { readDesk, watchDesk } from "./desk.js";
import { offerHeadset } from "./headset.js";
import { connect } from "./link.js";

const PHASES = {
  ready: ["Not recording", "#57606a"],
  waiting: ["Move to record", "#9a6700"],
  recording: ["Recording", "#cf222e"],
  succeeded: ["Done: keep or discard", "#1a7f37"],
  failed: ["Failed: keep or discard", "#8250df"],
  practised: ["Practice is over, not recorded: Start begins a new scene", "#57606a"],
  unready: ["The robot is not ready", "#82071e"],
  full: ["At the limit: keep or discard", "#9a6700"],
};
const BUTTONS = ["start", "keep", "discard", "policy", "stop"];
const STARTABLE = ["ready", "practised", "unready"];
const STALLED_MILLISECONDS = 1000; // The server stops the robot when a frame is this overdue.
const STALLED = "Nothing is coming from the robot. It holds still, and nothing is recorded, until the images are back.";
const element = (id) => document.getElementById(id);

// What the desk and the headset share.
const page = { frame: null, images: new Map(), lines: [], colour: "", press, send: sendInputs };
let presses = [], frames = 0, watchdog;

const send = connect({
  onOpen: () => { frames = 0; },
  onMessage: show,
  onEnd: (why) => {
    sayStale("Disconnected", why);
    for (const name of BUTTONS) element(name).disabled = true;
  },
});

// One button starts an episode and then keeps it.
function press(name) {
  presses.push(name !== "next" ? name : STARTABLE.includes(page.frame?.phase) ? "start" : "keep");
}

function sendInputs(inputs) {
  send({ ...inputs, presses, frames });
  presses = [];
}

function show(frame) {
  frames += 1;
  clearTimeout(watchdog);
  watchdog = setTimeout(sayStale, STALLED_MILLISECONDS, "Stalled", STALLED);
  element("views").classList.remove("stale");
  page.frame = frame;
  if (frame.views.map(([name]) => name).join() !== [...page.images.keys()].join()) layOut(frame.views);
  for (const [name, url] of frame.views) page.images.get(name).src = url;
  const [phase, colour] = PHASES[frame.phase];
  const driver = { policy: "The policy drives", operator: "You drive" }[frame.driver];
  const status = [phase, frame.seconds && `${frame.seconds.toFixed(1)} s`, driver, `${frame.kept} kept`];
  say([frame.instruction, status.filter(Boolean).join(" · "), frame.problem], colour);
  element("start").disabled = !STARTABLE.includes(frame.phase);
  element("keep").disabled = !frame.seconds;
  setText("discard", frame.seconds ? "Discard" : "New scene");
  element("discard").disabled = element("stop").disabled = false;
  element("policy").hidden = !frame.driver;
  element("policy").disabled = frame.driver === "policy";
  element("controls").hidden = false;
  for (const row of document.querySelectorAll("[data-needs]")) row.hidden = !frame.controls.includes(row.dataset.needs);
}

// Replaces what the last frame said, which may no longer be true.
function sayStale(status, why) {
  clearTimeout(watchdog);
  say([page.frame?.instruction ?? "", status, why], PHASES.waiting[1]);
  element("views").classList.add("stale");
  if (page.frame) page.frame.contact = {}; // Or the controllers would go on vibrating.
}

// A screen reader would read out text that is set again.
function setText(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

function say(lines, colour) {
  Object.assign(page, { lines, colour });
  ["instruction", "status", "problem"].forEach((id, number) => setText(id, lines[number]));
  element("status").style.background = colour;
}

function layOut(views) {
  page.images = new Map(views.map(([name]) => [name, Object.assign(new Image(), { alt: name })]));
  element("views").replaceChildren(...[...page.images].map(([name, image]) => {
    const figure = document.createElement("figure"), caption = document.createElement("figcaption");
    Object.assign(caption, { className: "quiet", textContent: name.replaceAll("_", " ") });
    figure.append(image, caption);
    return figure;
  }));
}

function describe(sides) {
  const { hands, grips, contact, rate } = page.frame;
  const each = hands.map((side) => [
    `${side} hand${sides.includes(side) ? " (yours)" : ""}`,
    side in grips && (grips[side] > 0.5 ? "closed" : "open"),
    contact[side] > 0 && "in contact",
  ].filter(Boolean).join(", "));
  element("details").textContent = [...each, `${rate.toFixed(0)} Hz`].join(" · ");
}

for (const name of BUTTONS) {
  element(name).onclick = (event) => {
    press(name);
    event.target.blur(); // Or the next Space would press it again.
  };
}
watchDesk(page, element("views"));
const isWorn = offerHeadset(page, element("headset"));

// A hidden tab gets no animation frames, and its silence stops the robot.
requestAnimationFrame(function poll() {
  requestAnimationFrame(poll);
  const { inputs, sides } = readDesk(page);
  if (isWorn()) return;
  sendInputs(inputs);
  if (page.frame) describe(sides);
});
