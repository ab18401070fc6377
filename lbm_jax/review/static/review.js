// The list of episodes, the findings, and the decisions.
import { $, element } from "./dom.js";
import { connect } from "./link.js";
import { Player } from "./player.js";

const player = new Player(), waiting = [];
let sources, source, list, episode, ended, queue = Promise.resolve();

const send = connect(
  (message) => {
    if (message.sources) return start(message);
    const { resolve, reject } = waiting.shift();
    if (message.error) reject(new Error(message.error));
    else resolve(message.answer);
  },
  (why) => {
    ended = $("problem").textContent = why;
    $("panes").inert = true;
    player.pause();
  },
);

function ask(what, request) {
  send({ ask: what, source: sources.indexOf(source), ...request });
  return new Promise((resolve, reject) => waiting.push({ resolve, reject }));
}

function complain(error) {
  $("problem").textContent = ended ?? error.message;
}

// Actions wait for each other, so that quick keys apply to the episode that they were meant for.
function action(run) {
  return (event) => {
    if (event?.type === "submit") event.preventDefault();
    queue = queue.then(() => {
      complain({ message: "" });
      return run();
    }).catch(complain);
  };
}

function start(hello) {
  sources = hello.sources;
  $("text").maxLength = hello.characters;
  $("source").replaceChildren(...sources.map(({ name }) => element("option", {}, name)));
  $("source").onchange();
}

async function openSource() {
  source = sources[$("source").selectedIndex];
  const { name, file, notes, findings } = source;
  document.title = `Review ${name}`;
  $("file").textContent = `Each decision is saved at once, in ${file}`;
  $("notes").replaceChildren(...notes.map((note) => element("p", {}, note)));
  const kinds = [...new Set(findings.map(({ kind }) => kind))].join(", ");
  $("audit").firstChild.textContent = kinds ? `The audit found: ${kinds}` : "The audit found nothing";
  $("findings").replaceChildren(...findings.map(({ message, advice, fix }) =>
    element("div", {}, element("b", {}, message), ` ${advice}`, element("pre", {}, fix))));
  $("show").replaceChildren(
    new Option("All episodes", "all"), new Option("With a decision", "decided"), new Option("With a finding", "flagged"),
    ...findings.flatMap(({ kind, episodes }, n) => (episodes ? [new Option(`– ${kind} (${episodes})`, n)] : [])),
  );
  await openPage({ page: 0 });
}

async function openPage(request, choose = (rows) => rows[0]) {
  list = await ask("page", { show: $("show").value, ...request });
  $("pages").textContent = `Page ${list.page + 1} of ${list.pages}, ${list.count.toLocaleString("en")} in all`;
  [$("earlier").disabled, $("later").disabled] = [list.page === 0, list.page === list.pages - 1];
  $("episodes").replaceChildren(...list.rows.map((row) => element("button", { onclick: action(() => openEpisode(row.place)) })));
  list.rows.forEach(showRow);
  document.querySelector("main").hidden = !list.count;
  if (list.count) return openEpisode(choose(list.rows).place);
  episode = null;
  player.pause();
}

async function openEpisode(place) {
  episode = await ask("episode", { place });
  const pictures = (step) => ask("pictures", { place, step }).catch((error) => (complain(error), {}));
  player.open(episode, source.rate, pictures);
  $("first").max = $("last").max = episode.decision.steps - 1;
  choose(episode.decision.trim ?? [0, episode.decision.steps]);
  showDecision();
  $("episodes").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

async function move(by) {
  const row = list.rows[list.rows.findIndex(({ place }) => place === episode.place) + by], page = list.page + by;
  if (row) await openEpisode(row.place);
  else if (page >= 0 && page < list.pages) await openPage({ page }, (rows) => rows.at(by > 0 ? 0 : -1));
}

const title = ({ split, episode }) => (split === source.split ? `${episode}` : `${episode} of ${split}`);
const range = (start, end) => `${start} to ${end - 1}`;

function badges({ decision: { rejected, trim, instructions }, failed, findings }) {
  const badge = (text, kind = "") => element("span", { className: `badge ${kind}` }, text);
  return [
    rejected && badge("rejected", "rejected"),
    failed && badge("failed", "finding"),
    trim && badge("trimmed"),
    instructions.length && badge(`+${instructions.length} text`),
    ...findings.map((n) => Object.assign(badge(source.findings[n].kind, "finding"), { title: source.findings[n].message })),
  ].filter(Boolean);
}

function showRow(row, number) {
  const button = $("episodes").children[number];
  button.ariaCurrent = row.place === episode?.place;
  button.tabIndex = row.place === episode?.place ? 0 : -1;
  button.replaceChildren(
    element("b", {}, title(row.decision)),
    element("span", { className: "quiet" }, ` ${(row.decision.steps / source.rate).toFixed(1)} s`),
    ...badges(row),
    element("div", { className: "quiet" }, row.instruction),
  );
}

function showDecision() {
  const { decision } = episode;
  list.rows.find(({ place }) => place === episode.place).decision = decision;
  list.rows.forEach(showRow);
  $("title").textContent = `Episode ${title(decision)}`;
  $("badges").replaceChildren(...badges(episode));
  $("reject").firstChild.textContent = decision.rejected ? "Restore" : "Reject";
  const item = (label, text, undo) => element("li", { className: "row" },
    element("span", { className: "grow" }, element("span", { className: "quiet" }, label), " ", text),
    element("button", { onclick: action(() => decide(undo())) }, "Remove"));
  const [low, high] = decision.trim ?? [0, decision.steps];
  const use = ({ start, end, replace }) => (end <= low || start >= high ? "trimmed away" : replace ? "instead" : "also");
  const others = (span) => episode.decision.instructions.filter((each) => JSON.stringify(each) !== JSON.stringify(span));
  $("decided").replaceChildren(
    ...(decision.trim ? [item(`Trimmed to steps ${range(...decision.trim)}`, "", () => ({ trim: null }))] : []),
    ...decision.instructions.map((span) => item(
      `Steps ${range(span.start, span.end)}, ${use(span)}:`, span.text, () => ({ instructions: others(span) }))),
  );
  player.mark(chosen());
}

async function decide(change) {
  const { place, decision: before } = episode;
  try {
    episode.decision = await ask("decide", { place, before, after: { ...before, ...change } });
  } catch (error) {
    episode.decision = (await ask("episode", { place })).decision;
    throw error;
  } finally {
    showDecision();
  }
}

// The page counts a range's last step in, and the file does not.
function chosen() {
  const [start, end] = [$("first").valueAsNumber, $("last").valueAsNumber + 1];
  return $("first").validity.valid && $("last").validity.valid && start < end ? [start, end] : null;
}

function needChosen() {
  if (!chosen()) throw new Error(`Give a first and a last step from ${range(0, episode.decision.steps)}, in that order.`);
  return chosen();
}

function choose([start, end]) {
  [$("first").value, $("last").value] = [start, end - 1];
  player.mark(chosen());
}

$("source").onchange = action(openSource);
$("show").onchange = action(() => openPage({ page: 0 }));
$("earlier").onclick = action(() => openPage({ page: Math.max(list.page - 1, 0) }));
$("later").onclick = action(() => openPage({ page: list.page + 1 }));
$("previous").onclick = action(() => move(-1));
$("next").onclick = action(() => move(1));
$("go").onsubmit = action(async () => {
  const wanted = $("wanted").valueAsNumber;
  await openPage({ episode: wanted }, (rows) => rows.find(({ decision }) => decision.episode === wanted));
  $("wanted").value = "";
  $("wanted").blur();
});
$("first").oninput = $("last").oninput = () => player.mark(chosen());
$("in").onclick = action(() => choose([player.step, chosen()?.[1] > player.step ? chosen()[1] : episode.decision.steps]));
$("out").onclick = action(() => choose([chosen()?.[0] <= player.step ? chosen()[0] : 0, player.step + 1]));
$("reject").onclick = action(() => decide({ rejected: !episode.decision.rejected }));
$("trim").onclick = action(() => {
  const [start, end] = needChosen();
  return decide({ trim: end - start < episode.decision.steps ? [start, end] : null });
});
$("edit").onsubmit = action(async () => {
  const [start, end] = needChosen(), text = $("text").value.trim();
  if (!text) return $("text").focus();
  await decide({ instructions: [...episode.decision.instructions, { start, end, text, replace: $("replace").checked }] });
  $("text").value = "";
  document.activeElement.blur();
});

// After a click, Space plays and does not press that button again.
document.onclick = (event) => event.detail && event.target.closest("button, summary, [type=checkbox]")?.blur();

const BUTTONS = { " ": "play", p: "previous", n: "next", x: "reject", i: "in", o: "out", t: "trim" };
document.onkeydown = (event) => {
  const key = event.key.toLowerCase(), within = (selector) => event.target.matches(selector);
  if (key === "escape") return event.target.blur();
  if (!episode || ended || event.ctrlKey || event.metaKey || event.altKey || within("#text")) return;
  if (key.length > 1 ? within("input, select") : key === " " && within("button, summary, input, select")) return;
  const second = event.shiftKey ? Math.ceil(source.rate) : 1;
  const by = { arrowleft: -second, arrowright: second, home: -Infinity, end: Infinity }[key];
  if (by) action(() => player.seek(player.step + by))();
  else if (key === "a") $("text").focus();
  else if (!BUTTONS[key]) return;
  else if (!event.repeat || "np".includes(key)) $(BUTTONS[key]).click();
  event.preventDefault();
};
