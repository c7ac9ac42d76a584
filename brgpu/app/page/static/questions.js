// Every tile, and the large view, asks one question, whose answer is "yes", "no" or null.
// `wishes` gives the edits that an answer makes, as `edit` takes them.

import { listed } from "./dom.js";
import {
  answerBox, answerPicture, boxAnswer, boxesIn, classesToFinish, finish, isSettled, labelOf, pictureAnswer, proposalsOf,
} from "./labels.js";
import { openClass, state } from "./state.js";

// The seconds of video that an answer to a hit covers. Outside a search, a span is a whole shot.
export function shownSpan(hit) {
  const isSearch = ["objects", "best", "suggested", "narrow"].includes(state.view.tab);
  return isSearch && hit && hit.start !== null ? [hit.start, hit.end] : null;
}

const names = (some) => listed.format(some.map((one) => `“${one.name}”`));

// Is this box the thing?
function aboutBox({ key, box }, span) {
  const concept = state.view.concept;
  return {
    answer: boxAnswer(labelOf(concept, key), box),
    wishes: (answer) => [{ concept, key, span, change: (label) => answerBox(label, box, answer) }],
  };
}

// Is the thing in this picture?
export function aboutPicture(key, span) {
  const concept = state.view.concept;
  const label = labelOf(concept, key);
  return {
    words: `Does it show ${names([openClass()])}?`,
    answer: label.edited ? null : pictureAnswer(label),
    hasWork: label.boxes.length > 0,
    wishes: (answer) => [{ concept, key, span, change: (now) => answerPicture(now, answer) }],
  };
}

// Are the boxes in this picture right, and all that there are? No means that it holds nothing.
export function aboutAllBoxes(key, span) {
  const toFinish = classesToFinish(key);
  const labels = toFinish.map(({ id }) => labelOf(id, key));
  const change = (concept, answer) => (label) => {
    if (answer === "yes") return finish(label, proposalsOf(concept, key));
    return answer === "no" ? answerPicture(label, "no") : { ...label, finished: false };
  };
  // The open class may be only a search, whose mark on an edited picture a yes confirms.
  const { concept: open } = state.view;
  const isOnlySearch = !toFinish.some(({ id }) => id === open);
  const confirmation = { concept: open, key, change: (label) => ({ ...label, edited: false }) };
  return {
    words: `Is every ${names(toFinish)} boxed?`,
    answer: labels.every(isSettled) ? "yes" : null,
    hasWork: labels.some((label) => pictureAnswer(label) === "yes"),
    wishes: (answer) => [
      ...toFinish.map(({ id }) => ({ concept: id, key, span: id === open ? span : null, change: change(id, answer) })),
      ...(isOnlySearch && answer === "yes" ? [confirmation] : []),
    ],
  };
}

// A no under To check is for every class, so another answer takes it back for every class.
function aboutUnboxedPicture(key, span) {
  const presence = aboutPicture(key, span);
  const all = aboutAllBoxes(key, span);
  const own = labelOf(state.view.concept, key);
  const isEmpty = classesToFinish(key).length && all.answer && !own.edited && !own.present;
  if (!isEmpty) return presence;
  return { answer: "no", wishes: (answer) => (answer === "no" ? [] : [...all.wishes(null), ...presence.wishes(answer)]) };
}

export function questionOf(hit) {
  const { tab } = state.view;
  const span = shownSpan(hit);
  if (tab === "objects") return aboutBox(hit, span);
  if (tab !== "found") return aboutPicture(hit.key, span);
  return boxesIn(hit.key).length ? aboutAllBoxes(hit.key, span) : aboutUnboxedPicture(hit.key, span);
}

// The question of the whole tab.
export function tabQuestion() {
  const inDataset = state.project.concepts.filter((one) => one.in_dataset);
  if (state.view.tab === "objects") return `Does the box fit ${names([openClass()])}?`;
  if (state.view.tab === "found" && inDataset.length) return `Is every ${names(inDataset)} boxed? (✕ for none here)`;
  return `Does it show ${names([openClass()])}?`;
}
