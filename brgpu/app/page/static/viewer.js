// The large view: of a hit, to judge and box it, or of an example, to crop it.

import { Editor } from "./boxes.js";
import { $, api, clock, inTurn, itemPath, shortcut } from "./common.js";

const KEYS = { arrowleft: "previous", arrowright: "next", y: "right", n: "wrong", p: "play", b: "add-box", c: "crop", x: "reject", a: "accept" };
const HOW = "Drag to draw a box round each one. On a chosen box, arrows move, Shift and arrows resize, and Delete removes.";

export class Viewer {
  constructor({ grid, onConcept, onExample }) {
    Object.assign(this, { grid, onConcept });
    this.editor = new Editor(() => this.#edited());
    $("viewer").onkeydown = (event) => {
      const button = $(KEYS[shortcut(event)]);
      if (!button || button.hidden) return;
      event.preventDefault();
      button.click();
    };
    $("viewer").onclose = () => {
      this.#play(false);
      if (this.hit) grid.focus(this.hit);
    };
    $("close").onclick = () => $("viewer").close();
    $("previous").onclick = () => this.#step(-1);
    $("next").onclick = () => this.#step(1);
    $("play").onclick = () => this.#play($("video").hidden);
    $("add-box").onclick = () => this.editor.addInMiddle();
    $("video").onerror = () => {
      this.#play(false);
      $("hint").textContent = `This browser cannot play the file. The hit is at ${clock(this.hit.time)}.`;
    };
    for (const verdict of ["right", "wrong"]) {
      $(verdict).onclick = () => {
        grid.mark(this.hit, verdict);
        this.#step(1);
      };
    }
    $("accept").onclick = () => {
      if (this.editor.boxes.length) this.#save(this.editor.boxes);
      this.#step(1);
    };
    $("reject").onclick = () => {
      this.#save([]);
      this.#step(1);
    };
    $("crop").onclick = () => {
      const crop = this.editor.chosen, { hit, example } = this;
      // A box that was drawn just now was meant as a crop, not as the outline of an object.
      if (hit && this.changed) this.#save(this.before);
      $("viewer").close();
      onExample(hit ? { key: hit.key, crop } : { example, crop });
    };
  }

  async #open(path, caption, boxes, scores) {
    const opening = (this.opening = Symbol());
    for (const button of $("tools").querySelectorAll("[data-for=hit]")) button.hidden = !this.hit;
    $("play").hidden = (this.hit?.time ?? null) === null;
    $("caption").textContent = caption;
    $("picture").src = `api/${path}/picture`;
    this.changed = false;
    this.editor.show(null);
    if (!$("viewer").open) $("viewer").showModal();
    $("backdrop").focus();
    this.#play(!$("play").hidden && !boxes);
    this.#refresh();
    const { size } = await api("GET", path, undefined, { quiet: true });
    if (opening !== this.opening) return;
    this.editor.show(size, boxes, scores);
    this.#refresh();
  }

  showHit(hit) {
    Object.assign(this, { hit, example: null, before: hit.scores ? null : (hit.boxes ?? null) });
    const caption = (hit.path ?? `item ${hit.id}`) + (hit.time === null ? "" : ` at ${clock(hit.time)}`);
    return this.#open(itemPath(hit.key), caption, hit.boxes, hit.scores);
  }

  showExample(id, example) {
    Object.assign(this, { hit: null, example });
    return this.#open(`concepts/${id}/examples/${example.id}`, "Crop this example", example.crop ? [example.crop] : []);
  }

  #refresh() {
    const { hit } = this, count = this.editor.boxes.length;
    for (const verdict of ["right", "wrong"]) $(verdict).ariaPressed = hit?.mark === verdict;
    $("crop").firstChild.textContent = count ? "Search with box " : "Search with picture ";
    $("accept").disabled = $("reject").disabled = !this.editor.size;
    $("hint").textContent = !hit ? "Drag a box round the part to search with." : hit.scores ? `The detector drew these. Accept, fix or reject them. ${HOW}` : HOW;
  }

  #play(on) {
    const video = $("video");
    video.hidden = !on;
    $("canvas").hidden = on;
    $("play").firstChild.textContent = on ? "Show the frame " : "Play ";
    if (on) video.src = `api/${itemPath(this.hit.key)}/video#t=${this.hit.time}`;
    else video.pause();
  }

  #edited() {
    this.changed = true;
    if (!$("video").hidden) this.#play(false);
    // Taking the last box away is no claim that the picture is empty: "None here" is.
    if (this.hit) this.#save(this.editor.boxes.length ? this.editor.boxes : null);
    this.#refresh();
  }

  async #save(boxes) {
    const { hit, grid } = this, path = `concepts/${grid.id}/boxes/${encodeURIComponent(hit.key)}`;
    grid.change(hit, { boxes: boxes ?? undefined, scores: null, mark: boxes?.length ? "right" : hit.mark });
    this.onConcept(await inTurn(() => api("PUT", path, { boxes }, { quiet: true })));
  }

  async #step(way) {
    const place = () => this.grid.hits.findIndex((hit) => hit.id === this.hit.id) + way;
    if (place() >= this.grid.hits.length) await this.grid.more();
    const next = this.grid.hits[place()];
    if (next) await this.showHit(next);
    else if (way > 0) $("viewer").close();
  }
}
