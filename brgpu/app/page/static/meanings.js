// The meanings of a query. The chosen one is a saved concept, which the address names, so it stays
// the same when the collection changes. It is always on show.

import { PICTURE_FILTERS, go, viewQuery } from "./address.js";
import { change } from "./changes.js";
import { $, make, refill } from "./dom.js";
import { api, itemPath, mediaUrl, waitFor } from "./server.js";
import { openClass, state, update, watch } from "./state.js";

let turn = 0;

async function pick(sense) {
  const { id, meaning } = await change("PUT", `concepts/${state.view.concept}/sense?${viewQuery()}`, { sense });
  if (id === state.view.concept) go({ meaning: meaning ?? "" });
}

function button(id, label, keys, { isChosen = false, onclick = null }) {
  const pictures = keys.map((key) => make("img", { src: mediaUrl(`${itemPath(key)}/thumbnail`), alt: "" }));
  return make("button", { id, onclick, ariaPressed: isChosen, ariaLabel: label }, ...(keys.length ? pictures : [label]));
}

async function render() {
  const mine = ++turn;
  const { concept, meaning } = state.view;
  const isShown = Boolean(openClass() && (state.showsMeanings || meaning));
  $("ask-senses").ariaExpanded = state.showsMeanings;
  $("senses").hidden = !isShown;
  if (!isShown) return $("senses").replaceChildren();
  const [chosen, senses] = await Promise.all([
    meaning ? api("GET", `concepts/${concept}/meanings/${encodeURIComponent(meaning)}`) : [],
    state.showsMeanings ? waitFor(api("GET", `concepts/${concept}/senses?${viewQuery()}`)) : [],
  ]);
  if (mine !== turn) return;
  if (meaning && !chosen.length) return go({ meaning: "" }, { inPlace: true }); // an upgrade dropped it
  const buttons = senses.length > 1 ? senses.map((keys, i) => button(`sense-${i}`, `Meaning ${i + 1}`, keys, { onclick: () => pick(i) })) : [];
  if (meaning) {
    const twin = senses.findIndex((keys) => keys.join() === chosen.join());
    const own = button(buttons[twin]?.id ?? "sense-chosen", "The chosen meaning", chosen, { isChosen: true });
    if (buttons[twin]) buttons[twin] = own;
    else buttons.unshift(own);
  }
  const all = buttons.length ? "All meanings" : "The hits show only one meaning";
  refill($("senses"), [button("sense-all", all, [], { isChosen: !meaning, onclick: () => pick(null) }), ...buttons]);
}

function inputs() {
  const one = openClass();
  const filters = PICTURE_FILTERS.map((name) => state.view[name]);
  return [JSON.stringify([one?.id, one?.without, one?.examples, filters]), state.view.meaning, state.showsMeanings, state.project?.commit];
}

$("ask-senses").onclick = () => update({ showsMeanings: !state.showsMeanings });
watch(() => [state.view.concept], () => update({ showsMeanings: false }));
watch(inputs, render);
