// What is known of a class in a picture, and the ways to change it. See labels.py for the fields.

import { classes, state } from "./state.js";

const SAME_THING = 0.5; // the IoU from which a box is on the same thing as an accepted one
const SAME_BOX = 0.8; // and as bad as a rejected one
const BLANK = { boxes: [], rejected: [], present: false, finished: false, edited: false, span: null };

export const area = ([x0, y0, x1, y1]) => Math.max(0, x1 - x0) * Math.max(0, y1 - y0);
export const isSameBox = (a, b) => a.every((value, i) => value === b[i]);

function iou(a, b) {
  const shared = area([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
  return shared / (area(a) + area(b) - shared);
}

const lastEdit = (concept, key) => state.unsaved.flat().findLast((edit) => edit.concept === concept && edit.key === key);
export const isUnsaved = (key) => Boolean(state.saveFailure) && state.unsaved.flat().some((edit) => edit.key === key);

// The label as the person has made it, whether or not the server has it yet.
export function labelOf(concept, key) {
  return lastEdit(concept, key)?.after ?? state.saved.get(key)?.labels[concept]?.label ?? BLANK;
}

export const isSettled = (label) => label.finished && !label.edited;

// Whether the thing is in the picture: "yes", "no" or null.
export function pictureAnswer(label) {
  if (label.boxes.length) return "yes";
  if (label.finished) return "no";
  return label.present ? "yes" : null;
}

// Whether a box is the thing: "yes", "no" or null.
export function boxAnswer(label, box) {
  if (label.boxes.some((accepted) => iou(accepted, box) >= SAME_THING)) return "yes";
  return isSettled(label) || label.rejected.some((rejected) => iou(rejected, box) >= SAME_BOX) ? "no" : null;
}

// The detector's boxes that await an answer.
export function proposalsOf(concept, key) {
  const proposed = state.saved.get(key)?.labels[concept]?.proposed ?? [];
  const label = labelOf(concept, key);
  return proposed.filter((box) => !boxAnswer(label, box));
}

// Every class's accepted and proposed boxes in a picture.
export function boxesIn(key) {
  return classes().flatMap(({ id: concept }) => {
    const { boxes, edited } = labelOf(concept, key);
    return [
      ...boxes.map((box) => ({ concept, box, kind: edited ? "edited" : "accepted" })),
      ...proposalsOf(concept, key).map((box) => ({ concept, box, kind: "proposed" })),
    ];
  });
}

// The classes that a picture must be finished for: those with a box, here or anywhere.
export function classesToFinish(key) {
  return classes().filter((one) => one.in_dataset || labelOf(one.id, key).boxes.length);
}

// Each function below returns a changed copy of a label.

const others = (boxes, box) => boxes.filter((other) => !isSameBox(other, box));

// A person's first or last box in a picture says nothing of whether there are more.
function withBoxes(label, boxes, rejected) {
  const finished = isSettled(label) && boxes.length > 0 === label.boxes.length > 0;
  return { ...label, boxes, rejected, finished, edited: false };
}

export const accept = (label, box) => withBoxes(label, [...others(label.boxes, box), box], others(label.rejected, box));
export const reject = (label, box) => withBoxes(label, others(label.boxes, box), [...others(label.rejected, box), box]);

// Move an accepted or a proposed box. A proposal that this leaves behind is rejected.
export function move(label, from, to) {
  const wasAccepted = label.boxes.some((box) => isSameBox(box, from));
  const boxes = [...others(others(label.boxes, from), to), to];
  const isLeftBehind = !wasAccepted && iou(from, to) < SAME_THING;
  return withBoxes(label, boxes, others(isLeftBehind ? [...label.rejected, from] : label.rejected, to));
}

export function answerBox(label, box, answer) {
  if (answer === "yes") return boxAnswer(label, box) === "yes" ? label : accept(label, box);
  const boxes = label.boxes.filter((accepted) => iou(accepted, box) < SAME_THING);
  const rejected = label.rejected.filter((other) => iou(other, box) < SAME_BOX);
  // A no to one box is no look at the boxes that an edited picture has inherited.
  const changed = boxes.length < label.boxes.length ? withBoxes(label, boxes, rejected) : { ...label, rejected };
  return answer === "no" ? { ...changed, rejected: [...rejected, box] } : changed;
}

export function answerPicture(label, answer) {
  if (answer === "no") return { ...BLANK, rejected: [...label.rejected, ...label.boxes], finished: true };
  if (label.boxes.length) return { ...label, present: answer === "yes" };
  return { ...BLANK, rejected: label.rejected, present: answer === "yes" };
}

// Accept the proposals, and say that there is no more. A thing that is there needs a box for that.
export function finish(label, proposals) {
  const boxes = [...label.boxes, ...proposals];
  const lacksBox = !boxes.length && pictureAnswer(label) === "yes";
  return { ...label, boxes, finished: !lacksBox, edited: false };
}
