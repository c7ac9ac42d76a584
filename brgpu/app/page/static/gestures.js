// The mouse, fingers and keys on the large view's picture.

import { boxAt, chosenBox, putBox, removeBox, setEditor, takeBox } from "./boxes.js";
import { $, shortcut } from "./dom.js";
import { isSameBox } from "./labels.js";
import { state } from "./state.js";
import { panBy, pointAt, scale, visiblePart, zoomBy } from "./zoom.js";

const SLOP = 4; // screen pixels: a shorter drag is a click, and a box is this much easier to hit
const NUDGE = 4; // screen pixels for an arrow key
const PAN = 80;
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

const backdrop = $("backdrop");
const pointers = new Map(); // the last event of each that is down
let drag = null;
let isSpaceDown = false;

const canEdit = () => Boolean(state.picture) && !state.editor.isPlaying;
const boxUnder = (event) => boxAt(pointAt(event), SLOP / scale(), { onlyOffers: event.shiftKey });
const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

// A box from any two corners, within the picture, to a tenth of a pixel.
function tidy([xa, ya, xb, yb]) {
  const corners = [Math.min(xa, xb), Math.min(ya, yb), Math.max(xa, xb), Math.max(ya, yb)];
  return corners.map((value, i) => Math.round(10 * Math.min(Math.max(value, 0), state.picture.size[i % 2])) / 10);
}

function shifted(box, steps) {
  const allowed = steps.map((step, axis) => Math.min(Math.max(step, -box[axis]), state.picture.size[axis] - box[axis + 2]));
  return tidy(box.map((value, i) => value + allowed[i % 2]));
}

// Keep the box that was being drawn, moved or resized, unless it has no area or has not changed.
function keepDraft() {
  const { box, from } = state.editor?.draft ?? {};
  if (!box) return;
  const hasArea = box[2] - box[0] >= 1 && box[3] - box[1] >= 1;
  if (hasArea && !(from && isSameBox(from.box, box))) putBox(box, from);
  else setEditor({ draft: null });
}

// What a drag from here does: resize by a corner, move the chosen box, or draw a new one, as
// it always does with Shift.
function draftMaker(event) {
  const start = pointAt(event);
  const { corner } = event.target;
  if (corner !== undefined && !event.shiftKey) {
    const from = event.target.parentNode.shown;
    const fixed = [from.box[corner % 2 ? 0 : 2], from.box[corner < 2 ? 3 : 1]];
    const held = [from.box[corner % 2 ? 2 : 0], from.box[corner < 2 ? 1 : 3]];
    return (point) => ({ from, box: tidy([...fixed, ...held.map((value, axis) => value + point[axis] - start[axis])]) });
  }
  const from = chosenBox();
  const under = boxUnder(event);
  if (from && under && !event.shiftKey && isSameBox(from.box, under.box)) {
    return (point) => ({ from, box: shifted(from.box, point.map((value, axis) => value - start[axis])) });
  }
  return (point) => ({ from: null, box: tidy([...start, ...point]) });
}

backdrop.onpointerdown = (event) => {
  if (!canEdit() || event.button === 2) return;
  pointers.set(event.pointerId, event);
  const isPan = event.button === 1 || isSpaceDown || pointers.size > 1;
  drag = { start: event, isPan, hasMoved: isPan, draftAt: isPan ? null : draftMaker(event) };
  backdrop.setPointerCapture(event.pointerId);
  if (isPan) setEditor({ draft: null });
};

function panOrPinch(before, event) {
  const other = [...pointers.values()].find(({ pointerId }) => pointerId !== event.pointerId);
  panBy((event.clientX - before.clientX) / pointers.size, (event.clientY - before.clientY) / pointers.size);
  if (other) zoomBy(distance(event, other) / distance(before, other), pointAt(other));
}

backdrop.onpointermove = (event) => {
  if (!canEdit()) return;
  const before = pointers.get(event.pointerId);
  if (!before) return setEditor({ hovered: boxUnder(event) });
  pointers.set(event.pointerId, event);
  drag.hasMoved ||= distance(event, drag.start) > SLOP;
  if (drag.isPan) panOrPinch(before, event);
  else if (drag.hasMoved && drag.draftAt) setEditor({ draft: drag.draftAt(pointAt(event)), hovered: null });
};

backdrop.onpointerup = backdrop.onpointercancel = (event) => {
  if (!pointers.delete(event.pointerId)) return;
  if (event.type === "pointerup" && canEdit()) keepDraft();
  else setEditor({ draft: null });
};
backdrop.onpointerleave = () => setEditor({ hovered: null });

// The second click of a double click may be the one that opened this picture, and takes nothing.
backdrop.onclick = (event) => {
  const wasClick = drag && !drag.hasMoved && drag.start.target.corner === undefined;
  if (!canEdit() || !wasClick || event.detail > 1) return;
  const under = boxUnder(event);
  if (under) takeBox(under);
  else setEditor({ chosen: null });
};

backdrop.oncontextmenu = (event) => {
  const under = canEdit() && event.pointerType !== "touch" && boxUnder(event);
  if (!under || under.kind === "offered") return;
  event.preventDefault();
  removeBox(under);
};

// A drag belongs to the picture in which it began.
export function dropGesture() {
  if (drag) Object.assign(drag, { draftAt: null, hasMoved: true });
}

export function addBoxInMiddle() {
  if (!canEdit()) return;
  const [x0, y0, x1, y1] = visiblePart();
  const dx = (x1 - x0) / 4;
  const dy = (y1 - y0) / 4;
  putBox(tidy([x0 + dx, y0 + dy, x1 - dx, y1 - dy]));
  $("boxes").querySelector(".chosen")?.focus({ preventScroll: true });
}

// On a box that has the focus, arrows move it, and with Shift resize it. It is saved on release.
function nudge(from, [dx, dy], resizes) {
  const box = state.editor.draft?.box ?? from.box;
  const steps = [dx, dy].map((way) => way * Math.max(1, Math.round(NUDGE / scale())));
  const resized = tidy([box[0], box[1], Math.max(box[0] + 1, box[2] + steps[0]), Math.max(box[1] + 1, box[3] + steps[1])]);
  setEditor({ draft: { from, box: resizes ? resized : shifted(box, steps) } });
}

backdrop.onkeydown = (event) => {
  const key = shortcut(event);
  const focused = event.target.shown;
  if (!canEdit()) return;
  if (ARROWS[key] && focused) nudge(focused, ARROWS[key], event.shiftKey);
  else if (ARROWS[key] && event.shiftKey) panBy(...ARROWS[key].map((way) => -way * PAN));
  else if (key === "enter" && focused) takeBox(focused);
  else if (key === " ") isSpaceDown = true;
  else return pointers.size || keepDraft();
  event.preventDefault();
  event.stopPropagation();
};

addEventListener("keyup", (event) => {
  if (event.key === " ") isSpaceDown = false;
  if (ARROWS[event.key.toLowerCase()] && !pointers.size) keepDraft();
});
addEventListener("blur", () => (isSpaceDown = false));
$("boxes").addEventListener("focusin", ({ target }) => setEditor({ chosen: target.shown }));
backdrop.onmousedown = (event) => {
  if (event.target === $("video")) return;
  event.preventDefault(); // a box must not get the focus, or the arrows would move it
  backdrop.focus();
};
$("add-box").onclick = $("crop-box").onclick = addBoxInMiddle;
$("remove-box").onclick = () => removeBox();
