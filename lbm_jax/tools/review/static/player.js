// Plays one episode: its images, its instructions and its timeline. A range of steps excludes its end.
import { $, element } from "./dom.js";

const COLOURS = ["#0969da", "#bf8700", "#1a7f37", "#8250df", "#cf222e", "#1b7c83", "#57606a"];

export class Player {
  step = 0;
  #episode; #rate; #fetchImages; #shown; #fetching; #animation;

  constructor() {
    $("play").onclick = () => (this.#animation ? this.pause() : this.play());
    $("timeline").onpointerdown = $("timeline").onpointermove = (event) => {
      if (event.buttons !== 1) return;
      const { left, width } = $("timeline").getBoundingClientRect();
      $("timeline").setPointerCapture(event.pointerId);
      this.seek(Math.floor(((event.clientX - left) / width) * this.#steps));
    };
  }

  get #steps() {
    return this.#episode.decision.steps;
  }

  // It goes on playing, if it was.
  open(episode, rate, fetchImages) {
    const playing = this.#animation;
    [this.#episode, this.#rate, this.#fetchImages, this.#shown] = [episode, rate, fetchImages, null];
    this.#draw($("plot"), episode.plot.lines);
    this.#draw($("progress"), [{ values: episode.plot.progress }]);
    $("learned").hidden = !episode.plot.progress.length;
    this.seek(0);
    if (playing) this.play();
  }

  // Shows the episode's decision, and the range that the next one would be about.
  mark(chosen) {
    const { trim, instructions } = this.#episode.decision;
    const lane = (name, runs, kind = "") =>
      element("div", { className: `lane ${kind}` }, element("span", { title: name }, name), ...runs.map((run) => this.#bar(run)));
    $("lanes").replaceChildren(
      ...this.#episode.lanes.map(({ name, runs }) => lane(name, runs)),
      lane("added text", instructions.map(({ start, end }) => [start, end]), "added"),
    );
    const cuts = trim ? [[0, trim[0]], [trim[1], this.#steps]] : [];
    $("marks").replaceChildren(...cuts.map((cut) => this.#bar(cut, "cut")));
    if (chosen && chosen[1] - chosen[0] < this.#steps) $("marks").append(this.#bar(chosen, "chosen"));
    this.#show(this.step);
  }

  seek(step) {
    this.pause();
    this.#show(step);
  }

  play() {
    let position = this.step < this.#steps - 1 ? this.step : 0, then;
    const advance = (now) => {
      position += (Math.min(now - (then ?? now), 250) / 1000) * this.#rate * $("speed").value;
      then = now;
      this.#show(Math.floor(position));
      if (position < this.#steps - 1) this.#animation = requestAnimationFrame(advance);
      else this.pause();
    };
    this.#animation = requestAnimationFrame(advance);
    $("play").firstChild.textContent = "Pause";
  }

  pause() {
    cancelAnimationFrame(this.#animation);
    this.#animation = null;
    $("play").firstChild.textContent = "Play";
  }

  #draw(svg, lines) {
    const { steps } = this.#episode.plot, fields = [...new Set(lines.map((line) => line.field))];
    svg.setAttribute("viewBox", `0 0 ${this.#steps} 1`);
    svg.replaceChildren(...lines.map(({ field, values }) => {
      const line = document.createElementNS(svg.namespaceURI, "polyline");
      line.setAttribute("points", values.map((value, n) => `${steps[n] + 0.5},${1 - value}`).join(" "));
      line.setAttribute("stroke", COLOURS[fields.indexOf(field) % COLOURS.length]);
      return line;
    }));
  }

  #bar([start, end], className = "") {
    const bar = element("div", { className });
    Object.assign(bar.style, { left: `${(100 * start) / this.#steps}%`, width: `${(100 * (end - start)) / this.#steps}%` });
    return bar;
  }

  #show(wanted) {
    const step = (this.step = Math.max(0, Math.min(wanted, this.#steps - 1)));
    const { rejected, trim, instructions } = this.#episode.decision;
    const added = instructions.filter(({ start, end }) => start <= step && step < end);
    const own = added.some((span) => span.replace) ? [] : this.#episode.spoken.findLast(({ start }) => start <= step).texts;
    $("spoken").textContent = [...own, ...added.map((span) => span.text)].join("  |  ");
    $("cursor").style.left = `${(100 * (step + 0.5)) / this.#steps}%`;
    $("time").textContent = `Step ${step} of 0–${this.#steps - 1}, at ${(step / this.#rate).toFixed(1)} s`;
    const { steps, progress } = this.#episode.plot;
    $("value").textContent = `progress ${progress[steps.findLastIndex((each) => each <= step)]?.toFixed(2)}`;
    $("cameras").classList.toggle("unused", rejected || (trim !== null && (step < trim[0] || step >= trim[1])));
    this.#showImages();
  }

  // One request at a time, so that a slow disk skips images and does not fall behind.
  async #showImages() {
    if (this.#fetching) return;
    this.#fetching = true;
    while (this.#shown !== this.step) {
      const images = Object.entries(await this.#fetchImages((this.#shown = this.step)));
      const figures = await Promise.all(images.map(async ([camera, src]) => {
        const image = element("img", { src, alt: camera });
        await image.decode().catch(() => {});
        return element("figure", {}, image, element("figcaption", { className: "quiet" }, camera));
      }));
      $("cameras").replaceChildren(...figures);
    }
    this.#fetching = false;
  }
}
