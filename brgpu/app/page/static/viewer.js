// The large view: of a hit, to judge and box it, or of an example, to crop it.

import { Editor } from "./boxes.js";
import { $, api, clock, inTurn, itemPath, mediaUrl, shortcut } from "./common.js";

const KEYS = { arrowleft: "previous", arrowright: "next", y: "right", n: "wrong", u: "undo", p: "play", b: "add-box", c: "crop", x: "reject", a: "accept" };
const HOW = "Drag to draw a box round each one. On a chosen box, arrows move, Shift and arrows resize, and Delete removes.";

export class Viewer {
  cropping = false; // a box then only picks the part to search with, and is not saved

  constructor({ grid, onConcept, onExample, onClose }) {
    Object.assign(this, { grid, onConcept });
    this.editor = new Editor(() => this.#edited());
    $("viewer").onkeydown = (event) => {
      const button = $(KEYS[shortcut(event)]);
      if (!button || button.hidden) return;
      event.preventDefault();
      button.click();
    };
    $("viewer").onclose = () => {
      if ($("viewer").open) return;
      this.#play(false);
      document.body.append($("alert"));
      if (this.hit) grid.focus(this.hit);
      onClose();
    };
    $("close").onclick = () => $("viewer").close();
    $("previous").onclick = () => this.#step(-1);
    $("next").onclick = () => this.#step(1);
    $("play").onclick = () => this.#play($("video").hidden);
    $("add-box").onclick = () => {
      this.#play(false);
      this.editor.addInMiddle();
    };
    $("video").onerror = () => {
      this.#play(false);
      $("hint").textContent = `This browser cannot play the file. The hit is at ${clock(this.hit.time)}.`;
    };
    const andNext = (action) => () => {
      action();
      this.#step(1);
    };
    for (const relevance of ["right", "wrong"]) $(relevance).onclick = andNext(() => grid.mark(this.hit, relevance));
    $("accept").onclick = andNext(() => (this.editor.boxes.length || this.hit.scores) && this.#save(this.editor.boxes));
    $("reject").onclick = andNext(() => this.#save([]));
    $("crop").onclick = () => {
      if (this.cropping) {
        $("viewer").close();
        return onExample({ key: this.hit?.key, example: this.example, crop: this.editor.chosen });
      }
      this.cropping = true;
      this.#play(false);
      this.editor.show(this.editor.size, this.editor.chosen ? [this.editor.chosen] : []);
      this.#refresh();
    };
  }

  // Nothing can be drawn until this very picture is on the screen.
  async #open(path, caption, drawn) {
    const opening = (this.opening = Symbol()), picture = $("picture");
    $("caption").textContent = caption;
    picture.style.visibility = "hidden";
    picture.src = mediaUrl(`${path}/picture`);
    this.editor.show(null);
    if (!$("viewer").open) $("viewer").showModal();
    $("backdrop").focus();
    this.#refresh();
    this.#play(!$("play").hidden && !this.hit.boxes);
    const [{ size }, { boxes, scores }] = await Promise.all([api("GET", path, undefined, { quiet: true }), drawn, picture.decode().catch(() => {})]);
    if (opening !== this.opening) return;
    picture.style.visibility = "";
    if (this.hit) this.grid.change(this.hit, { boxes, scores });
    this.editor.show(size, boxes ?? [], scores);
    this.#refresh();
  }

  showHit(hit) {
    Object.assign(this, { hit, example: null, cropping: false });
    this.grid.inHand = hit;
    const path = (this.boxesPath = `concepts/${this.grid.id}/boxes/${encodeURIComponent(hit.key)}`);
    const caption = (hit.path ?? `item ${hit.id}`) + (hit.time === null ? "" : ` at ${clock(hit.time)}`);
    // From the server, after any change of ours: another tab may have drawn here.
    return this.#open(itemPath(hit.key), caption, inTurn(() => api("GET", path, undefined, { quiet: true })));
  }

  showExample(id, example) {
    Object.assign(this, { hit: null, example, cropping: true });
    return this.#open(`concepts/${id}/examples/${example.id}`, "Crop this example", { boxes: example.crop && [example.crop] });
  }

  #refresh() {
    const { hit, cropping, editor } = this;
    for (const button of $("tools").querySelectorAll("[data-for=hit]")) button.hidden = cropping;
    $("play").hidden = cropping || hit.time === null;
    for (const relevance of ["right", "wrong"]) $(relevance).ariaPressed = hit?.mark === relevance;
    $("crop").firstChild.textContent = !cropping ? "Crop to search " : editor.boxes.length ? "Search with this part " : "Search with all of it ";
    $("canvas").classList.toggle("changed", !cropping && hit.changed);
    $("crop").className = cropping ? "primary" : "";
    for (const id of ["accept", "reject", "crop"]) $(id).disabled = !editor.size;
    if (cropping) $("hint").textContent = "Drag a box round the part to search with.";
    else if (!$("video").hidden) $("hint").textContent = "To draw boxes, show the frame that was found.";
    else if (hit.changed) $("hint").textContent = `This picture was edited after you worked on it. ${hit.boxes?.length ? "Check its boxes and accept them, or mark it wrong." : "Mark it again."} ${HOW}`;
    else $("hint").textContent = hit.scores ? `The detector drew these. Fix them if need be, then accept or reject. ${HOW}` : HOW;
  }

  #play(on) {
    const video = $("video");
    video.hidden = !on;
    $("canvas").hidden = on;
    $("play").firstChild.textContent = on ? "Show the frame " : "Play ";
    if (on) video.src = mediaUrl(`${itemPath(this.hit.key)}/video`) + `#t=${this.hit.time}`;
    else video.pause();
    if (this.hit) this.#refresh();
  }

  // A person's own boxes are saved at once, and a detector's when they are accepted.
  #edited() {
    const { boxes } = this.editor;
    if (!this.cropping && !this.hit.scores) this.#save(boxes.length ? boxes : null);
    this.#refresh();
  }

  async #save(boxes) {
    const { hit, grid, boxesPath } = this, before = { boxes: hit.boxes, scores: hit.scores, mark: hit.mark, changed: hit.changed };
    grid.change(hit, { boxes, scores: null, changed: false, mark: !boxes ? hit.mark : boxes.length ? "right" : "wrong" });
    try {
      this.onConcept(await inTurn(() => api("PUT", boxesPath, { boxes }, { quiet: true })));
    } catch (error) {
      grid.change(hit, before);
      throw error;
    }
  }

  async #step(way) {
    const place = () => this.grid.hits.findIndex((hit) => hit.id === this.hit.id) + way;
    if (place() >= this.grid.hits.length) await this.grid.more();
    const next = this.grid.hits[place()];
    if (next) await this.showHit(next);
    else if (way > 0) $("viewer").close();
  }
}
