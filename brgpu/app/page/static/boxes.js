// Drawing, moving and resizing boxes on the large picture, by pointer or by keys.

import { $, make, shortcut } from "./common.js";

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const ordered = ([x0, y0, x1, y1]) => [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];

export class Editor {
  size = null; // the upright original's, in whose pixels the boxes are

  constructor(onChange) {
    this.onChange = onChange;
    $("canvas").onpointerdown = (event) => this.#drag(event);
  }

  get #elements() {
    return [...$("canvas").querySelectorAll(".box")];
  }

  get boxes() {
    return this.#elements.map((element) => element.box);
  }

  get chosen() {
    return (this.#elements.includes(this.last) ? this.last : this.#elements.at(-1))?.box;
  }

  show(size, boxes = [], scores = null) {
    this.size = size;
    if (size) $("canvas").style.setProperty("--aspect", size[0] / size[1]);
    for (const element of this.#elements) element.remove();
    boxes.forEach((box, i) => this.#add(box, scores?.[i]));
  }

  addInMiddle() {
    if (!this.size) return;
    const [width, height] = this.size;
    this.#add([width / 4, height / 4, 0.75 * width, 0.75 * height]).focus();
    this.onChange();
  }

  #add(box, score) {
    const corners = [0, 1, 2, 3].map((corner) => make("i", { corner }));
    const remove = make("button", { tabIndex: -1, ariaLabel: "Remove box", onclick: () => this.#remove(element) }, "✕");
    const element = make("div", { className: score ? "box proposed" : "box", tabIndex: 0, role: "group", ariaLabel: "Box" }, ...corners, make("span", {}, score?.toFixed(2) ?? ""), remove);
    element.onkeydown = (event) => this.#press(event, element);
    element.onfocus = () => (this.last = element);
    $("canvas").append(element);
    this.#place(element, box);
    return element;
  }

  #remove(element) {
    $("backdrop").focus();
    element.remove();
    this.onChange();
  }

  #place(element, box) {
    element.box = ordered(box).map((value, i) => clamp(value, 0, this.size[i % 2]));
    const [x0, y0, x1, y1] = element.box.map((value, i) => (100 * value) / this.size[i % 2]);
    Object.assign(element.style, { left: `${x0}%`, top: `${y0}%`, width: `${x1 - x0}%`, height: `${y1 - y0}%` });
  }

  #moved(box, shift) {
    const allowed = shift.map((d, axis) => clamp(d, -box[axis], this.size[axis] - box[axis + 2]));
    return box.map((value, i) => value + allowed[i % 2]);
  }

  #drag(down) {
    if (!this.size || down.button || down.target.matches("button")) return;
    down.preventDefault();
    const canvas = $("canvas"), frame = canvas.getBoundingClientRect(), { corner } = down.target;
    const at = (event) => [((event.clientX - frame.left) / frame.width) * this.size[0], ((event.clientY - frame.top) / frame.height) * this.size[1]];
    const start = at(down);
    // With Shift, a new box may start inside another.
    let element = down.shiftKey ? null : down.target.closest(".box"), changed = false;
    const before = element?.box;
    const anchor = !element ? start : corner === undefined ? null : [before[corner % 2 ? 0 : 2], before[corner > 1 ? 1 : 3]];
    (element ?? $("backdrop")).focus();
    canvas.setPointerCapture(down.pointerId);
    canvas.onpointermove = (event) => {
      if (!changed && Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) < 5) return;
      changed = true;
      element ??= this.#add([...start, ...start]);
      const here = at(event);
      this.#place(element, anchor ? [...anchor, ...here] : this.#moved(before, here.map((value, i) => value - start[i])));
    };
    canvas.onlostpointercapture = () => {
      canvas.onpointermove = canvas.onlostpointercapture = null;
      if (!changed) return;
      this.last = element;
      if (!before) $("backdrop").focus();
      this.onChange();
    };
  }

  #press(event, element) {
    const key = shortcut(event);
    const way = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] }[key];
    if (way) {
      const shift = way.map((sign) => (sign * Math.max(...this.size)) / 100), [x0, y0, x1, y1] = element.box;
      const resized = [x0, y0, Math.max(x0 + 1, x1 + shift[0]), Math.max(y0 + 1, y1 + shift[1])];
      this.#place(element, event.shiftKey ? resized : this.#moved(element.box, shift));
      this.onChange();
    } else if (key === "delete" || key === "backspace") this.#remove(element);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }
}
