// New searches, by words or by pictures. Each is a class: of the open project, or of a new one.

import { firstTab, go, isRanking, viewOfClass } from "./address.js";
import { change } from "./changes.js";
import { $, onSubmit, plural, setText } from "./dom.js";
import { focusGrid } from "./grid.js";
import { notify } from "./notices.js";
import { rankAfresh } from "./ranking.js";
import { openClass, state, watch } from "./state.js";

let hasTyped = false; // since the last search

const inProject = () => (state.project ? { project: state.project.id } : {});

function show(found) {
  const { concept, tab } = state.view;
  if (found.id === concept && isRanking(tab)) return rankAfresh();
  go({ ...viewOfClass(found), tab: isRanking(tab) ? tab : firstTab() });
}

async function searchByWords(text) {
  const from = state.project;
  const found = await change("POST", "concepts", { text, ...inProject() });
  show(found);
  if (!from || found.project === from.id) return;
  const bring = (path, body) => async () => show(await change("POST", path, { ...body, project: from.id }));
  const remedies = {
    [`Copy it to “${from.name}”`]: bring(`concepts/${found.id}/copy`),
    "Start afresh there": bring("concepts", { text, anywhere: false }),
  };
  notify(`“${found.name}” is in another project, which is now open.`, { remedies });
}

export async function searchByPart(key, crop) {
  show(await change("POST", `examples?${new URLSearchParams(inProject())}`, { key, crop }));
}

// Add files to a class or, without one, start a search with them.
async function upload(files, concept = null) {
  const failures = [];
  let found = null;
  for (const file of files) {
    const id = concept ?? found?.id;
    const query = new URLSearchParams({ name: file.name.replace(/\.\w+$/, ""), ...inProject() });
    try {
      found = await change("POST", id ? `concepts/${id}/uploads` : `uploads?${query}`, file);
    } catch (error) {
      failures.push(`${file.name}: ${error.message}`);
    }
  }
  if (found && !concept) show(found);
  else if (found?.id === state.view.concept) go({ meaning: "" }, { inPlace: true });
  if (failures.length) notify(failures.join(" "), { isError: true });
}

function offerFiles(button, input, target) {
  button.onclick = () => input.click();
  input.onchange = () => {
    upload([...input.files], target());
    input.value = "";
  };
}

onSubmit($("search"), () => {
  hasTyped = false;
  const text = $("words").value.trim();
  if (text) searchByWords(text);
});
$("words").oninput = () => (hasTyped = true);
$("words").onkeydown = (event) => {
  if (event.key !== "ArrowDown") return;
  event.preventDefault();
  focusGrid();
};
offerFiles($("pick"), $("files"), () => null);
offerFiles($("add-example"), $("example-files"), () => state.view.concept);

// A picture that is dropped on the row of examples joins them. Anywhere else it is a new search.
addEventListener("paste", (event) => upload([...event.clipboardData.files]));
for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    const isOnExamples = Boolean(event.target.closest?.("#query"));
    document.body.dataset.drop = name !== "dragover" ? "" : isOnExamples ? "example" : "search";
    if (name === "drop") upload([...event.dataTransfer.files], isOnExamples ? state.view.concept : null);
  });
}

watch(
  () => [openClass()?.id],
  () => {
    const isTyping = hasTyped && document.activeElement === $("words");
    const isOnItsWay = state.view.concept && !openClass();
    if (!isTyping && !isOnItsWay) $("words").value = openClass()?.text ?? "";
  },
);
watch(
  () => [state.index, state.project?.items, state.view.concept],
  () => {
    const { name, reads_text } = state.index;
    const items = state.project?.items ?? state.index.items;
    setText($("collection"), `${name} · ${plural(items, "item")}`);
    setText($("invitation"), `${plural(items, "photo or video frame", "photos and video frames")}, searched on this machine.`);
    $("words").placeholder = reads_text ? "Describe it, or drop a picture" : "Drop a picture, or give words for web examples";
    $("welcome").hidden = Boolean(state.view.concept);
  },
);
