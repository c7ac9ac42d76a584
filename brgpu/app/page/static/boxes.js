// The boxes in the large view: which there are, how they show, and what can be done to one.
// Each is { concept, box, kind }. Its kind is "accepted", "edited" (accepted before the picture
// changed), "proposed" (the detector's), "offered" (the index's), "rejected" or "crop".

import { edit } from "./changes.js";
import { $, make, percent, refill } from "./dom.js";
import { accept, area, boxAnswer, boxesIn, isSameBox, isUnsaved, labelOf, move, pictureAnswer, reject } from "./labels.js";
import { tileId } from "./ranking.js";
import { classById, colourOf, state, update, watch } from "./state.js";

const LIKELY = 0.3; // from this probability, a box of the index's shows without being pointed at
const PULL_OF_PROBABILITY = 0.1; // against the distance from a box's middle, in its own sides

export const setEditor = (changes) => state.editor && update({ editor: { ...state.editor, ...changes } });
const isSame = (a, b) => Boolean(a && b) && a.concept === b.concept && isSameBox(a.box, b.box);
const holds = ([x0, y0, x1, y1], [x, y], margin = 0) => x >= x0 - margin && x <= x1 + margin && y >= y0 - margin && y <= y1 + margin;

// Every box that a click could take for the pen's class.
function offers() {
  const { key, candidates } = state.picture;
  const concept = state.editor.pen;
  const label = labelOf(concept, key);
  const all = [...candidates, ...label.rejected.map((box) => ({ box, probability: null }))];
  const open = all.filter(({ box }) => boxAnswer(label, box) !== "yes");
  return open.map(({ box, probability }) => ({ concept, box, probability, kind: "offered" }));
}

// The box of the tile that was opened, or else of the picture's first. The grid may list dozens.
function tileBox(key) {
  const own = state.hits.filter((hit) => hit.key === key);
  return (own.find((hit) => $(tileId(hit))?.tabIndex === 0) ?? own[0])?.box;
}

export function shownBoxes() {
  if (!state.picture) return [];
  const { tool, crop, pen } = state.editor;
  if (tool === "crop") return crop ? [{ concept: null, box: crop, kind: "crop" }] : [];
  const { key } = state.picture;
  const label = labelOf(pen, key);
  const known = boxesIn(key);
  const hitBox = pen === state.view.concept && tileBox(key);
  const isHit = (box) => hitBox && isSameBox(hitBox, box);
  const hasProposals = known.some((one) => one.concept === pen && one.kind === "proposed");
  const likely = offers().filter(({ box, probability }) => !hasProposals && !boxAnswer(label, box) && (probability >= LIKELY || isHit(box)));
  const rejected = pictureAnswer(label) === "no" ? label.rejected.map((box) => ({ concept: pen, box, kind: "rejected" })) : [];
  return [...known, ...likely, ...rejected];
}

export const chosenBox = () => shownBoxes().find((one) => isSame(one, state.editor.chosen));

// What a click at a point would pick: the smallest of the person's and the detector's boxes there,
// or else the box on offer whose middle is nearest. `margin` widens the first kind.
export function boxAt(point, margin, { onlyOffers = false } = {}) {
  const firm = shownBoxes().filter(({ kind, box }) => !["offered", "rejected"].includes(kind) && holds(box, point, margin));
  if (firm.length && !onlyOffers) return firm.sort((a, b) => area(a.box) - area(b.box))[0];
  if (state.editor.tool === "crop") return null;
  const cost = ({ box: [x0, y0, x1, y1], probability }) =>
    Math.hypot((point[0] - (x0 + x1) / 2) / (x1 - x0), (point[1] - (y0 + y1) / 2) / (y1 - y0)) - PULL_OF_PROBABILITY * probability;
  return offers().filter(({ box }) => holds(box, point)).sort((a, b) => cost(a) - cost(b))[0] ?? null;
}

function changeLabel(concept, change) {
  const { key, span } = state.picture;
  return edit([{ concept, key, change, span: concept === state.view.concept ? span : null }]);
}

// Add a box or, with `from`, move one. A crop is only kept here, and anything else is saved.
export function putBox(box, from = null) {
  if (state.editor.tool === "crop") return setEditor({ crop: box, chosen: { concept: null, box }, draft: null });
  const concept = from?.concept ?? state.editor.pen;
  setEditor({ chosen: { concept, box }, draft: null, hovered: null });
  const step = changeLabel(concept, (label) => (from ? move(label, from.box, box) : accept(label, box)));
  // A new box stays `fresh` while it is only adjusted, so that Crop can take it back.
  const stepsSoFar = !from ? [] : isSame(from, state.editor.fresh) ? state.editor.fresh.steps : null;
  setEditor({ fresh: stepsSoFar && { concept, box, steps: [...stepsSoFar, step] } });
}

// Choose a box, and accept it if it was only proposed or offered.
export function takeBox({ concept, box, kind }) {
  setEditor({ chosen: { concept, box }, hovered: null });
  if (["proposed", "offered", "rejected"].includes(kind)) changeLabel(concept, (label) => accept(label, box));
}

export function removeBox(one = chosenBox()) {
  if (!one) return;
  if (one.kind === "crop") return setEditor({ crop: null, chosen: null });
  changeLabel(one.concept, (label) => reject(label, one.box));
  setEditor({ chosen: null, hovered: null });
}

function setPlace(element, [x0, y0, x1, y1]) {
  const [width, height] = state.picture.size;
  const shares = { left: x0 / width, top: y0 / height, width: (x1 - x0) / width, height: (y1 - y0) / height };
  for (const [name, share] of Object.entries(shares)) element.style[name] = `${100 * share}%`;
}

function boxElement(one) {
  const isChosen = isSame(one, state.editor.chosen);
  const name = classById(one.concept)?.name ?? "";
  const words = { offered: one.probability ? percent(one.probability) : "", rejected: "" }[one.kind] ?? name;
  const isUnsavedBox = one.kind === "accepted" && isUnsaved(state.picture.key);
  const className = ["box", one.kind, isChosen && "chosen", isUnsavedBox && "unsaved"].filter(Boolean).join(" ");
  const element = make("div", { className, tabIndex: 0, ariaLabel: `${one.kind} box ${name}`, shown: one });
  element.append(make("span", {}, isUnsavedBox ? `${words} · not saved` : words));
  for (const corner of [0, 1, 2, 3]) element.append(make("i", { corner }));
  if (!["offered", "rejected", "crop"].includes(one.kind)) element.style.setProperty("--colour", colourOf(one.concept));
  setPlace(element, one.box);
  return element;
}

function render() {
  const hadFocus = $("boxes").contains(document.activeElement);
  refill($("boxes"), shownBoxes().map(boxElement));
  if (hadFocus) ($("boxes").querySelector(".chosen") ?? $("backdrop")).focus({ preventScroll: true });
}

// The quick changes: which box is chosen, the one that is being dragged, and the one pointed at.
function renderPointing() {
  const { chosen, draft, hovered } = state.editor ?? {};
  for (const element of $("boxes").children) {
    element.classList.toggle("chosen", isSame(element.shown, chosen));
    element.classList.toggle("hovered", isSame(element.shown, hovered));
    setPlace(element, isSame(element.shown, draft?.from) ? draft.box : element.shown.box);
  }
  const preview = state.picture && (draft ? !draft.from && draft.box : hovered?.kind === "offered" && hovered.box);
  $("preview").hidden = !preview;
  if (preview) setPlace($("preview"), preview);
  $("remove-box").disabled = !chosenBox();
}

const signature = () => JSON.stringify([shownBoxes(), state.picture && isUnsaved(state.picture.key), state.project?.concepts.map(({ name }) => name)]);
watch(() => [signature()], render);
watch(() => [signature(), state.editor], renderPointing);
