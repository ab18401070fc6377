// The keyboard. In a field that is typed in, no key but Escape is a shortcut.
import { $ } from "./dom.js";

const BUTTONS = { " ": "play", p: "previous", n: "next", x: "reject", i: "in", o: "out", t: "trim" };
const STEPS = { arrowleft: -1, arrowright: 1, home: -Infinity, end: Infinity };
const OPENS_OR_LEAVES = /^( |enter|tab|f\d+)$/;

// `seek` gets a number of steps, and whether they are seconds instead.
export function watchKeys(seek) {
  // After a click or a choice, Space plays and does not press that control again.
  document.onclick = (event) => event.detail && event.target.closest("button, summary, [type=checkbox]")?.blur();
  document.onchange = (event) => event.target.matches("select") && event.target.blur();

  // A field has an undo of its own, but nothing to undo once its text has become a decision.
  let isTyped = false;
  $("text").oninput = () => { isTyped = true; };
  $("edit").addEventListener("submit", () => { isTyped = false; });

  document.onkeydown = (event) => {
    const key = event.key.toLowerCase();
    const within = (selector) => event.target.matches(selector);
    const inField = within("input:not([type=checkbox])");
    if (key === "escape") return event.target.blur();
    if (key === "z" && (event.ctrlKey || event.metaKey) && !event.shiftKey) {
      if (inField && (isTyped || !within("#text"))) return;
      event.preventDefault();
      if (!event.repeat) $("undo").click();
    }
    if (inField || event.ctrlKey || event.metaKey || event.altKey) return;
    // A closed list would change its choice with each arrow or letter.
    if (within("select") && !OPENS_OR_LEAVES.test(key)) event.preventDefault();
    if (document.querySelector("main").hidden || (key === " " && within("button, summary, input, select"))) return;
    if (key in STEPS) seek(STEPS[key], event.shiftKey);
    else if (key === "a") $("text").focus();
    else if (!(key in BUTTONS)) return;
    else if (!event.repeat || "np".includes(key)) $(BUTTONS[key]).click();
    event.preventDefault();
  };
}
