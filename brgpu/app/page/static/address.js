// The address holds the view, as in #3?tab=marked&colour=red&open=KEY. The number is a class's id,
// which stands for its words and examples. A project without classes is #?project=2.

import { state, update } from "./state.js";

export const TABS = ["objects", "best", "suggested", "narrow", "marked", "boxed", "found", "duplicates"];
export const PICTURE_FILTERS = ["folder", "media", "colour", "since", "until"];
export const RANKING_FILTERS = ["min_probability", "fold"];
const FIELDS = ["project", "tab", "meaning", ...PICTURE_FILTERS, ...RANKING_FILTERS, "open", "example"];

export const firstTab = () => (state.index.has_objects ? "objects" : "best");
export const isRanking = (tab) => tab === "objects" || tab === "best";

export function readAddress() {
  const [id, query] = location.hash.slice(1).split("?");
  const given = new URLSearchParams(query);
  const view = Object.fromEntries(FIELDS.map((name) => [name, given.get(name) ?? ""]));
  view.concept = /^\d+$/.test(id) ? Number(id) : null;
  if (!TABS.includes(view.tab)) view.tab = firstTab();
  return view;
}

export function addressOf(view) {
  const fields = FIELDS.filter((name) => view[name] && !(name === "tab" && view.tab === firstTab()));
  const query = new URLSearchParams(fields.map((name) => [name, view[name]])).toString();
  return `#${view.concept ?? ""}${query && `?${query}`}`;
}

// The view of another class, with the same filters and the meaning that was last chosen for it.
export function viewOfClass({ id, meaning }) {
  return { ...state.view, concept: id, project: "", meaning: meaning ?? "", open: "", example: "" };
}

// Change the view. Back returns from that, unless it is `inPlace`.
export function go(changes, { inPlace = false } = {}) {
  const address = addressOf({ ...state.view, ...changes });
  if (address === addressOf(state.view)) return;
  if (inPlace || history.state?.isSpare) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
  update({ view: readAddress() });
}

// Leave the large view. Its entry in the history then repeats the one before, and is used again.
export function closePicture() {
  const isSpare = Boolean(history.state?.isOverGrid);
  go({ open: "", example: "" }, { inPlace: true });
  history.replaceState({ isSpare }, "");
}

export function openPicture(changes) {
  const isOpen = Boolean(state.view.open || state.view.example);
  const isOverGrid = !isOpen || Boolean(history.state?.isOverGrid);
  go({ open: "", example: "", ...changes }, { inPlace: isOpen });
  history.replaceState({ isOverGrid }, "");
}

// The view, as the server's requests take it.
export function viewQuery(more = {}) {
  const { view } = state;
  const names = isRanking(view.tab) ? [...PICTURE_FILTERS, ...RANKING_FILTERS] : PICTURE_FILTERS;
  const filters = Object.fromEntries(names.filter((name) => view[name]).map((name) => [name, view[name]]));
  return new URLSearchParams({ view: view.tab, meaning: view.meaning, ...filters, ...more }).toString();
}

history.scrollRestoration = "manual";
addEventListener("popstate", () => state.index && update({ view: readAddress() }));
