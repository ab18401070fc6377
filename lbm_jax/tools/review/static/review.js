// The list of episodes, the findings, and the decisions.
import { $, element } from "./dom.js";
import { watchKeys } from "./keys.js";
import { Player } from "./player.js";
import { action, complain, enqueue, listen, request, singleAction } from "./requests.js";

const player = new Player();
const undoable = []; // This tab's decisions, the latest last.
let sources, source, list, episode;

const ask = (what, details) => request(what, { source: sources.indexOf(source), ...details });
const cursor = ({ split, episode }, by = 0) => ({ split, episode, by });
const storageKey = () => JSON.stringify(sources.map(({ name, file }) => [name, file]));

// Where the user is, in terms that hold when the server has started again on more episodes.
function bookmark() {
  return {
    source: sources.indexOf(source),
    show: $("show").selectedOptions[0].dataset.name,
    at: episode && cursor(episode.decision),
    step: player.step,
    range: episode && chosen(),
  };
}

// A tab goes back to its own place, and a new one to the last place of any.
function saveBookmark() {
  if (!list) return;
  for (const storage of [sessionStorage, localStorage]) storage.setItem(storageKey(), JSON.stringify(bookmark()));
}

async function start(hello) {
  const current = list && bookmark();
  sources = hello.sources;
  const mark = current ?? JSON.parse(sessionStorage.getItem(storageKey()) ?? localStorage.getItem(storageKey())) ?? {};
  $("text").maxLength = hello.characters;
  $("source").replaceChildren(...sources.map(({ name }) => element("option", {}, name)));
  showSource(mark.source ?? 0);
  $("show").selectedIndex = Math.max(0, [...$("show").options].findIndex(({ dataset }) => dataset.name === mark.show));
  if (!mark.at) return openPage();
  try {
    await openPage(mark.at);
  } catch (error) { // The dataset may no longer have that episode.
    await openPage();
    throw error;
  }
  if (mark.range) choose(mark.range);
  player.seek(mark.step);
}

function showSource(number) {
  if (source?.name !== sources[number].name) closeEpisode();
  $("source").selectedIndex = number;
  source = sources[number];
  const { name, file, notes, findings } = source;
  document.title = `Review ${name}`;
  $("file").textContent = $("file").title = `Each decision is saved at once, in ${file}`;
  $("notes").replaceChildren(...notes.map((note) => element("p", {}, note)));
  const kinds = [...new Set(findings.map(({ kind }) => kind))].join(", ");
  $("audit").firstChild.textContent = kinds ? `The audit found: ${kinds}` : "The audit found nothing";
  $("findings").replaceChildren(...findings.map(({ message, advice, fix }) =>
    element("div", {}, element("b", {}, message), ` ${advice}`, element("pre", {}, fix))));
  // A finding's number and count change with the data, so a bookmark has its kind.
  const option = (text, value, name = value) => {
    const made = new Option(text, value);
    made.dataset.name = name;
    return made;
  };
  $("show").replaceChildren(
    option("All episodes", "all"), option("With a decision", "decided"), option("With a finding", "flagged"),
    ...findings.flatMap(({ kind, episodes }, n) => (episodes ? [option(`– ${kind} (${episodes})`, n, kind)] : [])),
  );
}

// Opens the episode at a cursor, or the first. A page's number would not do: decisions change a filtered list.
async function openPage(at) {
  const page = await ask("page", { show: $("show").value, at });
  if (at && page.chosen === null) return;
  list = page;
  $("pages").textContent = `Page ${list.page + 1} of ${list.pages}, ${list.count.toLocaleString("en")} in all`;
  [$("earlier").disabled, $("later").disabled] = [list.page === 0, list.page === list.pages - 1];
  $("episodes").replaceChildren(...list.rows.map((row) => element("button", { onclick: action(() => openEpisode(row.place)) })));
  list.rows.forEach(showRow);
  return list.count ? openEpisode(list.chosen) : closeEpisode();
}

function closeEpisode() {
  episode = null;
  player.pause();
  document.querySelector("main").hidden = true;
  $("decided").replaceChildren();
}

async function openEpisode(place) {
  episode = await ask("episode", { place });
  document.querySelector("main").hidden = false;
  const images = (step) => ask("images", { place, step }).catch((error) => (complain(error), {}));
  player.open(episode, source.rate, images);
  $("first").max = $("last").max = episode.decision.steps - 1;
  choose(episode.decision.trim ?? [0, episode.decision.steps]);
  showDecision();
  $("episodes").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  $("undone").textContent = "";
  saveBookmark();
}

function move(by) {
  const row = list.rows[list.rows.findIndex(({ place }) => place === episode.place) + by];
  return row ? openEpisode(row.place) : openPage(cursor(episode.decision, by));
}

const title = ({ split, episode }) => (split === source.split ? `${episode}` : `${episode} of ${split}`);
const origin = (row) => (row.origin ? ` (origin ${row.origin})` : "");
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
    element("span", { className: "quiet" }, `${origin(row)} ${(row.decision.steps / source.rate).toFixed(1)} s`),
    ...badges(row),
    element("div", { className: "quiet" }, row.instruction),
  );
}

function showDecision() {
  const { decision, place } = episode;
  for (const row of list.rows) if (row.place === place) row.decision = decision;
  list.rows.forEach(showRow);
  $("title").textContent = `Episode ${title(decision)}${origin(episode)}`;
  $("badges").replaceChildren(...badges(episode));
  $("reject").firstChild.textContent = decision.rejected ? "Restore" : "Reject";
  const item = (label, text, change) => element("li", {},
    element("button", { onclick: singleAction(() => episode.place === place && decide(change())) }, "Remove"),
    element("div", { className: "quiet" }, label), " ", text);
  const [low, high] = decision.trim ?? [0, decision.steps];
  const use = ({ start, end, replace }) => (end <= low || start >= high ? "trimmed away" : replace ? "instead" : "also");
  // Two instructions may be equal, so one is known by its object.
  const without = (span) => () => ({ instructions: episode.decision.instructions.filter((each) => each !== span) });
  $("decided").replaceChildren(
    ...(decision.rejected ? [element("li", {}, "Rejected")] : []),
    ...(decision.trim ? [item(`Trimmed to steps ${range(...decision.trim)}`, "", () => ({ trim: null }))] : []),
    ...decision.instructions.map((span) => item(`Steps ${range(span.start, span.end)}, ${use(span)}:`, span.text, without(span))),
  );
  player.mark(chosen());
}

async function decide(change) {
  const before = episode.decision;
  const after = { ...before, ...change };
  if (JSON.stringify(after) === JSON.stringify(before)) return;
  try {
    await ask("decide", { before, after });
    episode.decision = after;
    undoable.push({ source: sources.indexOf(source), before, after });
    $("undo").disabled = false;
    $("undone").textContent = "";
  } catch (error) {
    episode.decision = (await ask("episode", { place: episode.place })).decision;
    throw error;
  } finally {
    showDecision();
  }
}

// Goes to the episode first, so that the user sees what is undone, or why it cannot be.
async function undo() {
  if (!undoable.length) return;
  const { source: number, before, after } = undoable.at(-1);
  const isOpen = sources[number] === source && episode && title(episode.decision) === title(after);
  if (sources[number] !== source) showSource(number);
  if (!isOpen) await openPage(cursor(after));
  try {
    await ask("decide", { before: after, after: before });
  } finally { // A refused one is dropped too, or it would block the earlier ones. With no link, it stays.
    episode.decision = (await ask("episode", { place: episode.place })).decision;
    undoable.pop();
    $("undo").disabled = !undoable.length;
    showDecision();
  }
  $("undone").textContent = `Undid a change to episode ${title(before)}.`;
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

$("source").onchange = action(() => {
  showSource($("source").selectedIndex);
  return openPage();
});
$("show").onchange = action(() => openPage());
$("earlier").onclick = action(() => openPage(cursor(list.rows[0].decision, -1)));
$("later").onclick = action(() => openPage(cursor(list.rows.at(-1).decision, 1)));
$("previous").onclick = action(() => move(-1));
$("next").onclick = action(() => move(1));
$("go").onsubmit = (event) => {
  event.preventDefault();
  const wanted = $("wanted").valueAsNumber;
  enqueue(async () => {
    await openPage(cursor({ split: source.split, episode: wanted }));
    $("wanted").value = "";
    $("wanted").blur();
  });
};
$("first").oninput = $("last").oninput = () => player.mark(chosen());
$("in").onclick = action(() => choose([player.step, chosen()?.[1] > player.step ? chosen()[1] : episode.decision.steps]));
$("out").onclick = action(() => choose([chosen()?.[0] <= player.step ? chosen()[0] : 0, player.step + 1]));
$("undo").onclick = singleAction(undo);
$("reject").onclick = singleAction(() => decide({ rejected: !episode.decision.rejected }));
$("trim").onclick = action(() => {
  const [start, end] = needChosen();
  return decide({ trim: end - start < episode.decision.steps ? [start, end] : null });
});

// The field keeps the focus and is emptied at once, so that what is typed next is the next instruction.
$("edit").onsubmit = (event) => {
  event.preventDefault();
  const text = $("text").value.trim();
  const replace = $("replace").checked;
  $("text").value = "";
  $("text").focus();
  if (!text) return;
  enqueue(async () => {
    try {
      const [start, end] = needChosen();
      await decide({ instructions: [...episode.decision.instructions, { start, end, text, replace }] });
    } catch (error) {
      $("text").value = `${text} ${$("text").value}`.trimEnd();
      throw error;
    }
  });
};

watchKeys((by, inSeconds) => enqueue(() => player.seek(player.step + by * (inSeconds ? Math.ceil(source.rate) : 1))));
onpagehide = saveBookmark;
listen(start, () => player.pause());
