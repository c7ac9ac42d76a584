// The endless grid of hits, and marking them.

import { $, api, clock, complain, inTurn, itemPath, make, mediaUrl, shortcut } from "./common.js";

const PAGE = 60;
const EMPTY = {
  best: "Nothing passes these filters.",
  suggested: "Nothing is left to ask about.",
  marked: "No marks yet. Press ✓ or ✕ under a hit.",
  boxed: "No boxes yet. Open a hit, and drag a box round the thing.",
  found: "Nothing to check. A trained detector's boxes appear here.",
};

export class Grid {
  hits = [];
  view = "best";
  inHand = null; // the hit that the person is at
  #tiles = new Map();
  #turn = 0; // answers to an earlier question are dropped
  #ended = true;
  #loading = null;

  constructor({ onConcept, onOpen }) {
    Object.assign(this, { onConcept, onOpen });
    this.watcher = new IntersectionObserver(([end]) => end.isIntersecting && this.more(), { rootMargin: "900px" });
    $("grid").onkeydown = (event) => this.#press(event);
  }

  #query(offset, limit) {
    const filters = Object.fromEntries(new FormData($("filters")));
    return new URLSearchParams({ ...filters, view: this.view, offset, limit });
  }

  clear(reason = "") {
    this.#turn++;
    this.#ended = true;
    this.#show([]);
    $("nothing").textContent = reason;
    $("grid").ariaBusy = false;
    $("timing").textContent = "";
  }

  // Ask for the ranking again. If `steady`, the tiles up to the one in hand stay where they are.
  async load(id, { step = "hits", body, steady = false } = {}) {
    const kept = () => (steady ? this.hits.indexOf(this.inHand) + 2 : 0);
    const turn = ++this.#turn, limit = kept() + PAGE, start = performance.now();
    this.id = id;
    $("grid").ariaBusy = !steady;
    try {
      const path = `concepts/${id}/${step}?${this.#query(0, limit)}`;
      const answer = await (step === "hits" ? api("GET", path) : inTurn(() => api("POST", path, body)));
      if (id !== this.id) return;
      for (const [key, mark] of Object.entries(answer.undone ?? {})) {
        this.change({ key }, { mark });
        if (!$("viewer").open) this.focus(this.hits.find((hit) => hit.key === key) ?? this.inHand);
      }
      if (turn !== this.#turn) return;
      if (answer.error) complain(new Error(answer.error));
      const known = new Map(steady ? this.hits.map((hit) => [hit.id, hit]) : []);
      const fresh = answer.hits.map((hit) => (known.has(hit.id) ? Object.assign(known.get(hit.id), { score: hit.score }) : hit));
      this.#ended = answer.hits.length < limit;
      this.offset = limit;
      this.#show([...this.hits.slice(0, kept()), ...fresh]);
      const stages = { ...answer.ms, "in all": performance.now() - start };
      $("timing").textContent = Object.entries(stages).map(([name, ms]) => `${name} ${ms.toFixed(ms < 10 ? 1 : 0)} ms`).join(" · ");
      this.onConcept(answer.concept);
    } catch (error) {
      if (turn === this.#turn && !steady) this.clear(error.message);
      else throw error;
    } finally {
      if (turn === this.#turn) $("grid").ariaBusy = false;
    }
  }

  more() {
    if (this.#ended) return;
    // What has been checked or unmarked since has left its list, so the next page starts sooner.
    const left = { found: (hit) => !hit.scores && !hit.changed, boxed: (hit) => !hit.boxes, marked: (hit) => !hit.mark }[this.view];
    const turn = this.#turn, back = left ? Math.min(this.offset, this.hits.filter(left).length) : 0;
    const path = `concepts/${this.id}/hits?${this.#query(this.offset - back, PAGE + back)}`;
    return (this.#loading ??= api("GET", path, undefined, { quiet: true })
      .finally(() => (this.#loading = null))
      .then(({ hits }) => {
        if (turn !== this.#turn) return;
        this.#ended = hits.length < PAGE + back;
        this.offset += PAGE;
        this.#show([...this.hits, ...hits]);
      }));
  }

  async mark(hit, mark) {
    const before = { mark: hit.mark, changed: hit.changed };
    this.inHand = hit;
    // Boxes from before an edit still need a look, unless the picture is now marked wrong.
    this.change(hit, { mark, changed: hit.changed && mark !== "wrong" && Boolean(hit.boxes) && !hit.scores });
    try {
      await this.load(this.id, { step: "marks", body: { [hit.key]: mark }, steady: true });
    } catch (error) {
      this.change(hit, before);
      throw error;
    }
  }

  change(hit, news) {
    for (const twin of this.hits) if (twin.key === hit.key) this.#paint(Object.assign(twin, news));
  }

  focus(hit) {
    this.#tiles.get((hit ?? this.hits[0])?.id)?.focus();
  }

  #show(hits) {
    const seen = new Set(), focused = document.activeElement.closest(".tile");
    this.hits = hits.filter((hit) => !seen.has(hit.id) && seen.add(hit.id));
    for (const id of this.#tiles.keys()) if (!seen.has(id)) this.#tiles.delete(id);
    $("grid").replaceChildren(...this.hits.map((hit) => this.#paint(hit)));
    if (focused) (focused.isConnected ? focused : $("grid").firstChild)?.focus({ preventScroll: true });
    if (this.hits.length && !$("grid").querySelector(".tile[tabindex='0']")) $("grid").firstChild.tabIndex = 0;
    $("nothing").textContent = EMPTY[this.view];
    $("nothing").hidden = this.hits.length > 0;
    this.watcher.disconnect();
    this.watcher.observe($("more")); // it then reports again, in case the end is still in sight
  }

  #tile(hit) {
    const frame = make("div", { className: "frame" });
    const onerror = () => frame.classList.add("gone");
    frame.append(make("img", { src: mediaUrl(`${itemPath(hit.key)}/thumbnail`), alt: "", loading: "lazy", draggable: false, onerror }));
    if (hit.time !== null) frame.append(make("span", { className: "when" }, `▶ ${clock(hit.time)}`));
    const button = (relevance, className, sign) =>
      make("button", { className, tabIndex: -1, ariaLabel: `Mark ${relevance}`, onclick: () => this.mark(tile.hit, tile.hit.mark === relevance && !tile.hit.changed ? null : relevance) }, sign);
    const name = make("span", { className: "grow" }, make("bdi", { dir: "ltr" }, hit.path ?? `item ${hit.id}`));
    const label = make("div", { className: "label" }, make("b"), name, button("right", "yes", "✓"), button("wrong", "no", "✕"));
    const tile = make("li", { tabIndex: -1, title: hit.path ?? "" }, frame, label);
    frame.onclick = () => this.onOpen(tile.hit);
    tile.onfocus = () => {
      for (const other of $("grid").querySelectorAll(".tile[tabindex='0']")) other.tabIndex = -1;
      tile.tabIndex = 0;
      this.inHand = tile.hit;
    };
    return tile;
  }

  #paint(hit) {
    if (this.#tiles.get(hit.id)?.hit.key !== hit.key) this.#tiles.set(hit.id, this.#tile(hit));
    const tile = Object.assign(this.#tiles.get(hit.id), { hit, className: `tile ${hit.mark ?? ""} ${hit.changed ? "changed" : ""}` });
    const score = ["best", "suggested"].includes(this.view) ? hit.score : hit.scores?.[0];
    tile.querySelector("b").textContent = score?.toFixed(2) ?? "";
    tile.ariaLabel = [hit.path ?? `item ${hit.id}`, hit.mark, hit.changed && "edited, needs a look"].filter(Boolean).join(", ");
    const drawn = JSON.stringify([hit.boxes, hit.scores, hit.changed]);
    if (tile.drawn !== drawn) this.#outline(Object.assign(tile, { drawn }), hit);
    return tile;
  }

  async #outline(tile, { key, boxes, scores, changed }) {
    const shape = (tag, attributes) => {
      const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
      for (const pair of Object.entries(attributes)) element.setAttribute(...pair);
      return element;
    };
    const drawn = tile.drawn;
    tile.querySelector("svg")?.remove();
    if (!boxes?.length) return;
    tile.size ??= (await api("GET", itemPath(key), undefined, { quiet: true }).catch(() => ({}))).size;
    if (!tile.size || tile.drawn !== drawn) return;
    const svg = shape("svg", { viewBox: `0 0 ${tile.size.join(" ")}`, class: scores || changed ? "proposed" : "" });
    svg.append(...boxes.map(([x, y, x1, y1]) => shape("rect", { x, y, width: x1 - x, height: y1 - y })));
    tile.firstChild.append(svg);
  }

  #press(event) {
    const hit = event.target.closest(".tile")?.hit, key = shortcut(event);
    if (!hit) return;
    const columns = getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
    const relevance = { y: "right", n: "wrong" }[key];
    const move = relevance ? 1 : { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns }[key];
    if (relevance) this.mark(hit, relevance);
    if (move) this.focus(this.hits[this.hits.indexOf(hit) + move] ?? hit);
    else if (key === "enter" || key === " ") this.onOpen(hit);
    else return;
    event.preventDefault();
  }
}
