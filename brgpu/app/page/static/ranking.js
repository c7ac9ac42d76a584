// Which hits the grid holds. After an answer, the tiles that the person can see stay where they
// are, and the new ranking takes the place of those below.

import { isRanking, viewQuery } from "./address.js";
import { $ } from "./dom.js";
import { withLabels } from "./project.js";
import { questionOf } from "./questions.js";
import { api } from "./server.js";
import { openClass, state, update, watch } from "./state.js";

const PAGE = 60;
const COUNT_AFTER_MS = 700; // without an answer, so that counting never holds up a ranking

let turn = 0; // an answer to an earlier question is dropped
let loading = Promise.resolve();
let isWanted = false; // whether the ranking has changed again during the last request
let rankedAt = -1; // the revision of the last ranking
let keepAtMost = Infinity;
let countTimer;

export const tileId = (hit) => (hit.isObject ? `tile-${hit.id}-${hit.box.map(Math.round).join("-")}` : `tile-${hit.id}`);
const setRanking = (changes, more = {}) => update({ ranking: { ...state.ranking, ...changes }, ...more });

// How many tiles stay: those on the screen and above it, and the open picture's and the next.
function seenCount() {
  const tiles = $("grid").children;
  let low = 0;
  let high = tiles.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (tiles[middle].getBoundingClientRect().top < innerHeight) low = middle + 1;
    else high = middle;
  }
  const opened = state.view.open ? state.hits.findIndex((hit) => hit.key === state.view.open) + 2 : 0;
  return Math.min(Math.max(low, opened), keepAtMost);
}

// List the hits again, behind the first `keptCount()` tiles, which get at least `more` after them.
async function load(keptCount, more = PAGE / 2) {
  const mine = ++turn;
  const began = performance.now();
  const kept = state.hits.slice(0, keptCount());
  const stillListed = state.view.tab === "objects" ? kept.filter((hit) => !questionOf(hit).answer) : kept;
  const limit = Math.max(PAGE, stillListed.length + more);
  setRanking({ isLoading: true });
  try {
    const page = await api("GET", `concepts/${state.view.concept}/hits?${viewQuery({ limit })}`);
    if (mine !== turn) return;
    rankedAt = page.revision;
    const hits = page.hits.map((hit) => ({ ...hit, isObject: state.view.tab === "objects" }));
    const fresh = new Map(hits.map((hit) => [tileId(hit), hit]));
    const staying = state.hits.slice(0, keptCount()).map((hit) => {
      const { probability } = fresh.get(tileId(hit)) ?? hit;
      fresh.delete(tileId(hit));
      return { ...hit, probability };
    });
    const saved = withLabels(page.hits.map((hit) => [hit.key, hit.labels]), page.revision);
    const timing = `${Math.round(performance.now() - began)} ms`;
    const isEnded = page.hits.length < limit || !fresh.size;
    setRanking({ isLoading: false, isEnded, error: null, timing }, { hits: [...staying, ...fresh.values()], saved });
  } catch (error) {
    if (mine === turn) setRanking({ isLoading: false, isEnded: true, error: error.message, timing: "" });
  }
}

function start(keptCount, more) {
  isWanted = false;
  const mine = load(keptCount, more).then(() => (loading === mine && isWanted ? follow() : null));
  loading = mine;
  return mine;
}

// List the hits afresh, from the top.
export function rankAfresh() {
  turn++;
  rankedAt = -1;
  setRanking({ isLoading: Boolean(openClass()), isEnded: true, error: null, timing: "" }, { hits: [], skipped: new Set() });
  scrollTo(0, 0);
  if (openClass()) return start(() => 0);
}

// Follow a change. Any number of changes during one request make only one more.
function follow() {
  if (state.ranking.isLoading) isWanted = true;
  else if (openClass() && state.project.revision > rankedAt) return start(seenCount);
}

export function loadMore() {
  if (state.ranking.isLoading || state.ranking.isEnded) return loading;
  return start(() => state.hits.length, PAGE);
}

// Wait for a change and for its ranking, which then follows straight after the first `count` tiles.
export async function rankAfter(saving, count) {
  keepAtMost = count;
  try {
    await saving;
    await loading;
  } finally {
    keepAtMost = Infinity;
  }
}

function followIndex() {
  if (!openClass() || state.ranking.isLoading) return;
  if (isRanking(state.view.tab)) start(seenCount);
  else start(() => 0, state.hits.length + 1);
}

function countSoon() {
  clearTimeout(countTimer);
  if (!openClass() || state.ranking.isLoading || state.ranking.error) return;
  const mine = turn;
  countTimer = setTimeout(async () => {
    const count = await api("GET", `concepts/${state.view.concept}/count?${viewQuery()}`).catch(() => null);
    if (mine === turn) update({ count });
  }, COUNT_AFTER_MS);
}

// All that a ranking depends on, but for the labels.
function query() {
  const one = openClass();
  return one ? JSON.stringify([one.id, one.without, one.examples, viewQuery()]) : null;
}

watch(() => [query()], rankAfresh);
watch(() => [query()], () => update({ count: null }));
// A person's every change alters the step to undo. A job's boxes are listed as they come
// under To check, and elsewhere when it ends.
watch(() => [state.project?.undo?.id, state.project?.job?.state, state.view.tab === "found" && state.project?.revision], follow);
watch(() => [state.project?.commit], followIndex);
watch(() => [state.isOffline], () => !state.isOffline && state.ranking.error && followIndex());
watch(() => [state.ranking.isLoading], countSoon);
