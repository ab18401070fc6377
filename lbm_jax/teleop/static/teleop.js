// Shows the server's frames, and sends it the inputs of the desk or the headset. inputs.py describes them.
import { readDesk, watchDesk } from "./desk.js";
import { offerHeadset } from "./headset.js";
import { connect } from "./link.js";

const PHASES = {
  ready: ["Not recording", "#57606a"],
  waiting: ["Move to record", "#9a6700"],
  recording: ["Recording", "#cf222e"],
  succeeded: ["Done: keep or discard", "#1a7f37"],
  failed: ["Failed: keep or discard", "#8250df"],
  full: ["At the limit: keep or discard", "#9a6700"],
};
const element = (id) => document.getElementById(id);

// What the desk and the headset share.
const page = { frame: null, pictures: new Map(), lines: [], colour: "", press, send: sendInputs };
let presses = [], frames = 0;

const send = connect(show, (why) => {
  say([page.frame?.instruction ?? "", "Disconnected", why], PHASES.ready[1]);
  element("views").classList.add("ended");
  for (const button of document.querySelectorAll("button")) button.disabled = true;
});

// One button starts an episode and then keeps it.
function press(name) {
  presses.push(name !== "next" ? name : page.frame?.phase === "ready" ? "start" : "keep");
}

function sendInputs(inputs) {
  send({ ...inputs, presses, frames });
  presses = [];
}

function show(frame) {
  frames += 1;
  page.frame = frame;
  if (frame.views.map(([name]) => name).join() !== [...page.pictures.keys()].join()) layOut(frame.views);
  for (const [name, url] of frame.views) page.pictures.get(name).src = url;
  const [phase, colour] = PHASES[frame.phase];
  const driver = { policy: "The policy drives", operator: "You drive" }[frame.driver];
  const status = [phase, frame.seconds && `${frame.seconds.toFixed(1)} s`, driver, `${frame.kept} kept`];
  say([frame.instruction, status.filter(Boolean).join(" · "), frame.problem], colour);
  element("start").disabled = frame.phase !== "ready";
  element("keep").disabled = !frame.seconds;
  element("discard").disabled = element("stop").disabled = false;
  element("policy").hidden = !frame.driver;
  element("policy").disabled = frame.driver === "policy";
}

function say(lines, colour) {
  Object.assign(page, { lines, colour });
  ["instruction", "status", "problem"].forEach((id, number) => {
    if (element(id).textContent !== lines[number]) element(id).textContent = lines[number];
  });
  element("status").style.background = colour;
}

function layOut(views) {
  page.pictures = new Map(views.map(([name]) => [name, Object.assign(new Image(), { alt: name })]));
  element("views").replaceChildren(...[...page.pictures].map(([name, picture]) => {
    const figure = document.createElement("figure"), caption = document.createElement("figcaption");
    Object.assign(caption, { className: "quiet", textContent: name.replaceAll("_", " ") });
    figure.append(picture, caption);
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

for (const name of ["start", "keep", "discard", "policy", "stop"]) {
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
