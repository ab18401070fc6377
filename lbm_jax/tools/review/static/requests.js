// Requests to the server, and the queue of the user's actions.
import { $ } from "./dom.js";
import { connect } from "./link.js";

const UNCONFIRMED = "The link broke before your last decision was confirmed. Check that it is saved.";

const waiting = [];
let send, queue = Promise.resolve(), offline = "Connecting", isUnconfirmed = false;

// `start` gets the server's greeting, on each connection.
export function listen(start, onEnd) {
  send = connect({
    onMessage: (message) => {
      if (message.sources) return greet(() => start(message));
      const { resolve, reject } = waiting.shift();
      if (message.error) reject(new Error(message.error));
      else resolve(message.answer);
    },
    // The panes are not made inert: a field would lose the focus, and the rest of its text would be read as keys.
    onEnd: (why) => {
      offline = $("problem").textContent = why;
      $("panes").classList.add("offline");
      isUnconfirmed ||= waiting.some(({ what }) => what === "decide");
      for (const { reject } of waiting.splice(0)) reject(new Error(why));
      onEnd();
    },
  });
}

function greet(start) {
  offline = null;
  $("panes").classList.remove("offline");
  enqueue(async () => {
    await start();
    if (isUnconfirmed) complain(new Error(UNCONFIRMED));
    isUnconfirmed = false;
  });
}

export function request(what, details) {
  if (offline) return Promise.reject(new Error(offline));
  send({ ask: what, ...details });
  return new Promise((resolve, reject) => waiting.push({ what, resolve, reject }));
}

export function complain(error) {
  $("problem").textContent = offline ?? error.message;
}

// Actions wait for each other, so that quick keys apply to the episode that they were meant for.
export function enqueue(run) {
  queue = queue.then(() => {
    complain({ message: "" });
    return run();
  }).catch(complain);
}

// Makes an event handler.
export function action(run) {
  return () => enqueue(run);
}

// The same, for a button that saves. The second click of a double click would hit what the first has left there.
export function singleAction(run) {
  return (event) => event.detail > 1 || enqueue(run);
}
