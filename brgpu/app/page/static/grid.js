// The endless grid of hits, and answering them: one at a time, or by the screenful.

import { openPicture } from "./address.js";
import { edit } from "./changes.js";
import { $, onSingleClick, pause, setText, shortcut } from "./dom.js";
import { questionOf, tabQuestion } from "./questions.js";
import { loadMore, rankAfresh, rankAfter, tileId } from "./ranking.js";
import { openClass, state, update, watch } from "./state.js";
import { makeTile, paintTile } from "./tile.js";

const EMPTY = {
  objects: "No object is left to ask about, with these filters.",
  best: "Nothing passes these filters.",
  suggested: "Nothing is left to ask about.",
  narrow: "Nothing is left to ask about.",
  marked: "No marked picture passes these filters. Press ✓ or ✕ under a hit.",
  boxed: "No boxed picture passes these filters. Accept an object, or open a picture and draw.",
  found: "Nothing to check. Pictures with boxes wait here until you finish them.",
  duplicates: "No picture that passes these filters has a copy.",
};

const LEAST_LOOK_MS = 400; // a screenful cannot be answered sooner after the one before

const grid = $("grid");
const tiles = () => [...grid.children];

// Tiles that stay are not touched, so they keep their focus and their pictures.
function render() {
  const hits = openClass() ? state.hits : [];
  const wanted = new Set(hits.map(tileId));
  const hadFocus = grid.contains(document.activeElement);
  for (const tile of tiles()) if (!wanted.has(tile.id)) tile.remove();
  let next = grid.firstChild;
  for (const hit of hits) {
    const tile = $(tileId(hit)) ?? makeTile(hit);
    paintTile(tile, hit);
    if (tile === next) next = next.nextSibling;
    else grid.insertBefore(tile, next);
  }
  if (hits.length && !grid.querySelector(".tile[tabindex='0']")) grid.firstChild.tabIndex = 0;
  if (hadFocus && !grid.contains(document.activeElement)) focusGrid();
}

function renderEnd() {
  const { isLoading, error, timing } = state.ranking;
  grid.className = state.view.tab;
  grid.ariaBusy = isLoading;
  setText($("timing"), timing);
  setText($("nothing"), error ?? EMPTY[state.view.tab]);
  $("nothing").hidden = isLoading || (state.hits.length > 0 && !error);
  endWatcher.disconnect();
  if (!isLoading) endWatcher.observe($("more")); // it reports at once if the end is still in sight
}

// The tiles that lie wholly between the header and the bar.
function tilesOnScreen() {
  const top = Math.max(0, $("top").getBoundingClientRect().bottom);
  const bottom = $("bar").getBoundingClientRect().top;
  return tiles().filter((tile) => {
    const place = tile.getBoundingClientRect();
    return place.height > 0 && place.top >= top - 1 && place.bottom <= bottom + 1;
  });
}

// Among many tiles, an answer goes only to those whose pictures show, and undoes no earlier work.
function answerOpenOnes(some, answer) {
  const shown = some.filter((tile) => tile.querySelector("img").naturalWidth > 0 && !state.skipped.has(tile.id));
  const questions = shown.map((tile) => questionOf(tile.hit));
  const open = questions.filter((question) => !question.answer && !(answer === "no" && question.hasWork));
  return open.flatMap((question) => question.wishes(answer));
}

function toggleSkip(tile) {
  const skipped = new Set(state.skipped);
  if (!skipped.delete(tile.id)) skipped.add(tile.id);
  update({ skipped });
}

function answerTile(tile, answer, { andEarlier = false } = {}) {
  if (answer === "skip") return toggleSkip(tile);
  const question = questionOf(tile.hit);
  if (answer === null && question.answer === "yes" && question.hasWork && state.view.tab !== "found") {
    return update({ said: "It has boxes. Open it to remove them." });
  }
  const isEarlier = (other) => other.compareDocumentPosition(tile) & Node.DOCUMENT_POSITION_FOLLOWING;
  const earlier = andEarlier ? answerOpenOnes(tilesOnScreen().filter(isEarlier), answer) : [];
  edit([...earlier, ...question.wishes(answer)]);
}

// Answer all that is open on the screen, and bring on the next screenful of the new ranking.
export async function answerRest(answer) {
  const onScreen = tilesOnScreen();
  if (state.isTurningPage || !onScreen.length) return;
  if (onScreen.some((tile) => !tile.querySelector("img").complete)) return update({ said: "Wait for the pictures to load." });
  const last = onScreen.at(-1);
  update({ isTurningPage: true });
  await rankAfter(edit(answerOpenOnes(onScreen, answer)), tiles().indexOf(last) + 1);
  const next = last.nextSibling;
  if (next && !state.view.open) {
    next.scrollIntoView({ block: "start" });
    if (!document.activeElement.matches("input")) next.focus({ preventScroll: true });
  }
  await pause(LEAST_LOOK_MS);
  update({ isTurningPage: false });
}

export function focusGrid() {
  (tilesOnScreen()[0] ?? grid.firstChild)?.focus();
}

// Bring these pictures' tiles to the person's notice, and tell whether there are any.
export function pointOut(keys, isChanged = () => true) {
  const own = tiles().filter((tile) => keys.includes(tile.hit.key));
  const changed = own.filter(isChanged);
  for (const tile of changed) tile.animate({ scale: [1, 0.9, 1] }, 400);
  (changed[0] ?? own[0])?.focus();
  return own.length > 0;
}

grid.onclick = (event) => {
  const tile = event.target.closest(".tile");
  const button = event.target.closest("button");
  if (!tile || event.detail > 1) return;
  tile.focus({ preventScroll: true });
  if (button) {
    const isTakenBack = button.ariaPressed === "true" && !event.shiftKey && button.value !== "skip";
    answerTile(tile, isTakenBack ? null : button.value, { andEarlier: event.shiftKey });
  } else if (event.target.closest(".frame")) {
    openPicture({ open: tile.hit.key });
  }
};

grid.onkeydown = (event) => {
  const tile = event.target.closest(".tile");
  const key = shortcut(event);
  const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const moveBy = (steps) => grid.children[tiles().indexOf(tile) + steps]?.focus();
  const answerAndMove = (answer) => {
    if (event.repeat) return;
    answerTile(tile, answer, { andEarlier: event.shiftKey });
    moveBy(1);
  };
  const open = () => openPicture({ open: tile.hit.key });
  const action = {
    arrowleft: () => moveBy(-1),
    arrowright: () => moveBy(1),
    arrowup: () => moveBy(-columns()),
    arrowdown: () => moveBy(columns()),
    y: () => answerAndMove("yes"),
    n: () => answerAndMove("no"),
    s: () => answerAndMove("skip"),
    enter: open,
    " ": open,
  }[key];
  if (!tile || !action) return;
  event.preventDefault();
  action();
};

// One tile is a stop for the Tab key. One that is reached by a key is scrolled clear of the bars.
grid.addEventListener("focusin", ({ target }) => {
  const tile = target.closest(".tile");
  for (const other of grid.querySelectorAll(".tile[tabindex='0']")) other.tabIndex = -1;
  tile.tabIndex = 0;
  if (target.matches(".tile:focus-visible")) tile.scrollIntoView({ block: "nearest" });
});

const endWatcher = new IntersectionObserver(([end]) => end.isIntersecting && loadMore(), { rootMargin: "400px" });
onSingleClick($("rest-yes"), () => answerRest("yes"));
onSingleClick($("rest-no"), () => answerRest("no"));
$("rank-again").onclick = rankAfresh;

watch(() => [state.hits, state.saved, state.unsaved, state.saveFailure, state.skipped, state.project], render);
watch(() => [state.isTurningPage], () => ($("rest-yes").disabled = $("rest-no").disabled = state.isTurningPage));
watch(() => [state.ranking, state.view.tab], renderEnd);
watch(
  () => [state.project, state.view],
  () => {
    $("bar").hidden = !state.project;
    $("answers").hidden = $("rank-again").hidden = !openClass();
    setText($("question"), openClass() ? tabQuestion() : "");
    $("question").title = $("question").textContent;
  },
);
