// The tabs and the filters, which only read and write the address.

import { PICTURE_FILTERS, RANKING_FILTERS, go, isRanking } from "./address.js";
import { $, make, numeral, onSubmit, setText } from "./dom.js";
import { rankAfresh } from "./ranking.js";
import { api } from "./server.js";
import { openClass, state, update, watch } from "./state.js";

const FILTERS = [...PICTURE_FILTERS, ...RANKING_FILTERS];
const CUT_OFFS = ["0.1", "0.25", "0.5", "0.75", "0.9"];

const fields = $("filters").elements;
const isFiltered = () => FILTERS.some((name) => state.view[name]);
const option = (value, words) => make("option", { value }, words);

function renderChoices() {
  const { folder, min_probability } = state.view;
  const depth = ({ path }) => path.split(/[\\/]/).length;
  const top = Math.min(...state.folders.map(depth));
  const folders = state.folders.map((one) => {
    const indent = "\u2003".repeat(depth(one) - top);
    return option(one.path, `${indent}${one.path.split(/[\\/]/).at(-1)} (${numeral(one.files)})`);
  });
  if (folder && !state.folders.some(({ path }) => path === folder)) folders.push(option(folder, folder));
  fields.folder.replaceChildren(option("", "Any folder"), ...folders);
  const cutOffs = [...new Set([...CUT_OFFS, min_probability])].filter(Boolean).sort();
  const likely = cutOffs.map((least) => option(least, `At least ${Math.round(100 * least)}% likely`));
  fields.min_probability.replaceChildren(option("", "No cut-off"), ...likely);
  fields.colour.replaceChildren(option("", "Any colour"), ...state.index.colours.map((name) => option(name, name)));
}

function render() {
  const { view } = state;
  for (const button of $("tabs").children) {
    const { tab } = button.dataset;
    button.ariaPressed = tab === view.tab;
    button.hidden = tab === "narrow" ? view.tab !== tab : tab === "objects" && !state.index.has_objects;
  }
  for (const name of FILTERS) {
    if (name === "fold") fields.fold.checked = Boolean(view.fold);
    else if (fields[name].value !== view[name]) fields[name].value = view[name];
  }
  for (const name of RANKING_FILTERS) (fields[name].closest("label") ?? fields[name]).hidden = !isRanking(view.tab);
  $("filters").hidden = !(state.showsFilters || isFiltered());
  $("show-filters").ariaExpanded = !$("filters").hidden;
  $("show-filters").disabled = isFiltered();
  $("clear-filters").hidden = !isFiltered();
}

async function listFolders() {
  if (state.project && !$("filters").hidden) update({ folders: await api("GET", "folders") });
}

$("tabs").onclick = ({ target }) => {
  const tab = target.closest("button")?.dataset.tab;
  if (tab === state.view.tab) rankAfresh();
  else if (tab) go({ tab });
};
$("filters").onchange = ({ target }) => {
  const isHalfTyped = target.type === "date" && target.value.startsWith("0");
  const value = target.type === "checkbox" ? (target.checked ? "true" : "") : target.value;
  if (!isHalfTyped) go({ [target.name]: value });
};
$("narrow").onclick = () => go({ tab: "narrow" });
onSubmit($("filters"), rankAfresh);
$("show-filters").onclick = () => update({ showsFilters: !state.showsFilters });
$("clear-filters").onclick = () => go(Object.fromEntries(FILTERS.map((name) => [name, ""])));

const choices = () => [state.folders, state.index, state.view.folder, state.view.min_probability];
watch(choices, renderChoices);
watch(() => [...choices(), state.view, state.showsFilters], render);
watch(() => [state.project?.commit, $("filters").hidden], listFolders);
watch(
  () => [openClass()?.to_check],
  () => setText($("waiting"), openClass()?.to_check ? numeral(openClass().to_check) : ""),
);
