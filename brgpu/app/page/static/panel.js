// The side panel's lists: the open project's classes, and all projects.

import { addressOf, go, viewOfClass } from "./address.js";
import { change, inTurn } from "./changes.js";
import { $, make, plural, refill, setField } from "./dom.js";
import { listProjects } from "./project.js";
import { saveOnChange } from "./query.js";
import { api } from "./server.js";
import { classes, colourOf, state, update, watch } from "./state.js";

function row({ id, name, href, isOpen, figure, removal, remove }, ...marks) {
  const link = make("a", { id, href, className: "grow", ariaCurrent: isOpen ? "page" : null }, name);
  const button = make("button", { id: `remove-${id}`, className: "quiet", ariaLabel: removal, title: removal }, "✕");
  button.onclick = (event) => event.detail <= 1 && remove();
  return make("li", {}, ...marks, link, make("span", { className: "faint" }, figure), button);
}

function classRow(one) {
  const swatch = make("i", { className: "swatch", title: one.in_dataset ? "In the dataset" : "Only a search, until it has a box" });
  if (one.in_dataset) swatch.style.background = colourOf(one.id);
  const marks = one.right + one.wrong;
  return row({
    id: `class-${one.id}`,
    name: one.name,
    href: addressOf(viewOfClass(one)),
    isOpen: one.id === state.view.concept,
    figure: one.drawn ? plural(one.drawn, "box", "boxes") : marks ? plural(marks, "mark") : "",
    removal: `Remove ${one.name}`,
    remove: () => change("DELETE", `concepts/${one.id}`),
  }, swatch);
}

async function deleteProject({ id, name }) {
  if (!confirm(`Delete “${name}” for good, with its classes, boxes and detector? This cannot be undone.`)) return;
  if (id === state.project?.id) go({ concept: null, project: "", meaning: "" });
  await inTurn(() => api("DELETE", `projects/${id}`));
  await listProjects();
}

function projectRow(project) {
  return row({
    id: `project-${project.id}`,
    name: project.name,
    href: addressOf({ project: project.id }),
    isOpen: project.id === state.project?.id,
    figure: plural(project.concepts.length, "class", "classes"),
    removal: `Delete ${project.name}`,
    remove: () => deleteProject(project),
  });
}

function renderProject() {
  $("project").hidden = !state.project;
  setField($("project-name"), state.project?.name ?? "");
  refill($("classes"), classes().map(classRow));
}

const classFacts = () => classes().map((one) => [one.id, one.name, one.meaning, one.in_dataset, one.drawn, one.right + one.wrong]);

saveOnChange($("project-name"), (name) => name && change("PATCH", `projects/${state.project.id}`, { name }));
$("show-panel").onclick = () => update({ showsPanel: !state.showsPanel });

watch(() => [state.project?.name, JSON.stringify(classFacts()), state.view], renderProject);
watch(() => [state.projects, state.project?.id], () => refill($("projects"), state.projects.map(projectRow)));
watch(() => [state.view], () => update({ showsPanel: false }));
watch(
  () => [state.showsPanel],
  () => {
    $("show-panel").ariaExpanded = state.showsPanel;
    $("show-panel").textContent = state.showsPanel ? "Hits" : "Project";
    document.body.classList.toggle("shows-panel", state.showsPanel);
  },
);
