// One hit in the grid: a picture, or a close-up of an object, with its boxes and its buttons.

import { clock, make, makeShape, nameOf, percent, setText } from "./dom.js";
import { boxesIn, isUnsaved, labelOf } from "./labels.js";
import { questionOf } from "./questions.js";
import { tileId } from "./ranking.js";
import { itemPath, mediaUrl } from "./server.js";
import { colourOf, state } from "./state.js";

const CLOSE_UP = 1.5; // its side, over the box's longer one
const LEAST_CLOSE_UP = 48; // pixels

// The part of its picture that a tile shows.
function windowOf({ box, isObject, size }) {
  if (!isObject) return size && [0, 0, ...size];
  const side = Math.max(LEAST_CLOSE_UP, CLOSE_UP * Math.max(box[2] - box[0], box[3] - box[1]));
  const along = (axis) => {
    const length = Math.min(side, size[axis]);
    const first = Math.min(Math.max(0, (box[axis] + box[axis + 2] - length) / 2), size[axis] - length);
    return [Math.floor(first), Math.min(size[axis], Math.ceil(first + length))];
  };
  const [x0, x1] = along(0);
  const [y0, y1] = along(1);
  return [x0, y0, x1, y1];
}

export function makeTile(hit) {
  const query = hit.isObject ? { crop: windowOf(hit).join() } : {};
  const image = make("img", { alt: "", loading: "lazy", draggable: false });
  const frame = make("div", { className: "frame" }, image);
  image.onerror = () => frame.classList.add("gone");
  image.src = mediaUrl(`${itemPath(hit.key)}/thumbnail`, query);
  if (hit.time !== null) frame.append(make("span", { className: "when" }, `▶ ${clock(hit.time)}`));
  const button = (answer, sign) => make("button", { className: answer, value: answer, tabIndex: -1, ariaLabel: answer }, sign);
  const skip = Object.assign(button("skip", "?"), { title: "Skip: leave it out of the rest (S)" });
  const name = make("span", { className: "name" }, make("bdi", { dir: "ltr" }, nameOf(hit)));
  const label = make("div", { className: "label" }, make("b"), name, skip, button("yes", "✓"), button("no", "✕"));
  return make("li", { id: tileId(hit), tabIndex: -1, title: nameOf(hit) }, frame, label);
}

function outlines(hit, boxes) {
  const [x0, y0, x1, y1] = windowOf(hit);
  const svg = makeShape("svg", { viewBox: [x0, y0, x1 - x0, y1 - y0].join(" ") });
  for (const { box: [x, y, right, bottom], kind, colour } of boxes) {
    const place = { x, y, width: right - x, height: bottom - y };
    const rect = makeShape("rect", { ...place, class: kind });
    if (colour) rect.style.stroke = colour;
    svg.append(makeShape("rect", { ...place, class: "edge" }), rect);
  }
  return svg;
}

function figureOf({ group, probability }, answer, isDetectors) {
  if (group !== null) return `Set ${group}`;
  if (answer) return "";
  if (isDetectors) return "New";
  return probability === null ? "" : percent(probability);
}

// All that a tile shows beside its picture.
function looksOf(hit) {
  const { answer } = questionOf(hit);
  const { concept, tab } = state.view;
  const all = boxesIn(hit.key);
  const shown = tab === "objects" ? all.filter((one) => one.concept === concept && one.kind !== "proposed") : all;
  const boxes = shown.map((one) => ({ ...one, colour: colourOf(one.concept) }));
  const needsOwnBox = tab === "objects" ? answer !== "yes" : answer !== "no" && !all.some((one) => one.concept === concept);
  const isDetectors = hit.isObject && hit.region === null;
  if (hit.box && needsOwnBox) boxes.push({ box: hit.box, kind: isDetectors ? "proposed" : "offered" });
  const figure = figureOf(hit, answer, isDetectors);
  const isEdited = labelOf(concept, hit.key).edited || all.some((one) => one.kind === "edited");
  const isSkipped = !answer && state.skipped.has(tileId(hit));
  return { answer: isSkipped ? "skip" : answer, boxes, figure, isEdited, isUnsaved: isUnsaved(hit.key) };
}

export function paintTile(tile, hit) {
  tile.hit = hit;
  const looks = looksOf(hit);
  setText(tile.querySelector("b"), looks.figure);
  const signature = JSON.stringify({ ...looks, figure: null });
  if (tile.signature === signature) return;
  tile.signature = signature;
  const flags = [looks.isEdited && "changed", looks.isUnsaved && "unsaved", hit.group % 2 && "odd"];
  tile.className = ["tile", looks.answer && `is-${looks.answer}`, ...flags].filter(Boolean).join(" ");
  const news = [looks.answer, looks.isEdited && "edited, needs a look", looks.isUnsaved && "not saved"];
  tile.ariaLabel = [nameOf(hit), ...news].filter(Boolean).join(", ");
  for (const button of tile.querySelectorAll("button")) button.ariaPressed = button.value === looks.answer;
  tile.querySelector("svg")?.remove();
  if (looks.boxes.length && hit.size) tile.firstChild.append(outlines(hit, looks.boxes));
}
