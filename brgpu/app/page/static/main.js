// The page: one concept at a time, named by the address, so that tabs and reloads keep their own.

import { $, api, inTurn, itemPath, make, mediaUrl, plural, request, shortcut } from "./common.js";
import { Grid } from "./grid.js";
import { Viewer } from "./viewer.js";

let concept = null, polling;
let touched = false; // since a job began: if so, its results wait to be asked for
const current = () => Number(location.hash.slice(1)) || null;
const ofConcept = (step = "") => `concepts/${current()}${step}`;
const grid = new Grid({ onConcept: show, onOpen: (hit) => viewer.showHit(hit) });
const viewer = new Viewer({ grid, onConcept: show, onExample: cropExample, onClose: () => (touched = true) });
const index = await api("GET", "index");

function rank(options) {
  for (const button of $("views").children) button.ariaPressed = button.dataset.view === grid.view;
  return grid.load(current(), options);
}

async function change(method, step, body, id = current()) {
  const path = `concepts/${id}${step}`;
  show(await inTurn(() => api(method, path, body)));
}

function showExamples() {
  const shown = JSON.stringify([concept.id, concept.examples]), focused = document.activeElement.id;
  if ($("examples").shown === shown) return;
  $("examples").shown = shown;
  $("examples").replaceChildren(...concept.examples.map((example) => {
    const picture = make("img", { src: mediaUrl(ofConcept(`/examples/${example.id}/thumbnail`), { crop: example.crop }), alt: "Crop this example" });
    const strike = async () => {
      await change("PUT", `/examples/${example.id}`, { crop: example.crop, struck: !example.struck });
      await rank();
    };
    const title = example.struck ? "Use this example again" : "Strike this example out";
    return make("li", { className: example.struck ? "struck" : "" },
      make("button", { className: "open", tabIndex: example === concept.examples[0] ? 0 : -1, id: `open-${example.id}`, onclick: () => viewer.showExample(concept.id, example) }, picture),
      make("button", { className: "strike", tabIndex: -1, id: `strike-${example.id}`, title, ariaLabel: title, onclick: strike }, example.struck ? "↺" : "✕"));
  }));
  if (/^(open|strike)-/.test(focused)) $(focused)?.focus();
}

function showJob({ job, drawn, detector, to_check, changed }) {
  const running = job?.state === "running";
  $("job").hidden = !job;
  $("job").className = job?.state ?? "";
  $("cancel").hidden = $("done").hidden = !running;
  $("results").hidden = running || job?.state === "failed";
  $("train").disabled = running || !drawn;
  $("detect").disabled = running || !detector;
  $("fetch").disabled = running;
  $("advice").textContent = !drawn
    ? "Open a hit and draw a box round each one in it. Five to ten pictures are enough to start."
    : `${plural(drawn, "box", "boxes")} to learn from. ` + (to_check > changed ? "Check the detector's own, then train again." : "Pictures marked wrong teach it too.");
  if (!job) return;
  if (job.total) Object.assign($("done"), { max: job.total, value: job.done });
  else $("done").removeAttribute("value");
  $("stage").textContent = {
    running: job.total ? `${job.stage}: ${job.done} of ${job.total}` : `${job.stage}…`,
    done: `Done in ${job.seconds?.toFixed(0)} s.`,
    cancelled: "Cancelled.",
    failed: job.error,
  }[job.state];
}

function show(news) {
  if (news.id !== current()) return;
  const before = concept?.id === news.id ? concept : null;
  concept = news;
  document.title = `${concept.name} · brgpu`;
  if (document.activeElement !== $("name")) $("name").value = concept.name;
  const edited = concept.changed ? ` · ${concept.changed} edited since, and left out of training and exports until checked` : "";
  $("tally").textContent = concept.right + concept.wrong ? `${concept.right} right · ${concept.wrong} wrong${edited}` : "";
  $("waiting").textContent = concept.to_check || "";
  $("web").hidden = !concept.text;
  showExamples();
  showJob(concept);
  clearTimeout(polling);
  if (concept.job?.state === "running") polling = setTimeout(poll, 400);
  else if (before?.job?.state === "running" && concept.job?.state === "done" && !touched && !$("viewer").open) showResults();
  if (before && (before.sense !== concept.sense && concept.sense === null)) $("senses").hidden = true;
  if (!before || ["name", "right", "wrong"].some((field) => before[field] !== concept[field])) listConcepts();
}

function showResults() {
  grid.view = concept.job.kind === "web" ? "best" : "found";
  return rank().then(() => grid.focus());
}

async function startJob(order) {
  touched = false;
  await change("POST", `/job?${new URLSearchParams(new FormData($("filters")))}`, order);
  $("job").focus();
}

async function poll() {
  polling = setTimeout(poll, 5000); // if the server does not answer
  show(await api("GET", ofConcept(), undefined, { quiet: true }));
}

async function listConcepts() {
  const concepts = await api("GET", "concepts", undefined, { quiet: true });
  const focused = $("concepts").contains(document.activeElement);
  $("concepts").replaceChildren(...concepts.map(({ id, name, marks }) => {
    const remove = async () => {
      if (!confirm(`Delete “${name}”, with its marks, boxes and detector?`)) return;
      await api("DELETE", `concepts/${id}`);
      if (id === current()) location.hash = "";
      else await listConcepts();
    };
    return make("li", {},
      make("a", { className: "grow", href: `#${id}`, ariaCurrent: id === current() ? "page" : null }, name),
      make("span", { className: "faint" }, marks ? plural(marks, "mark") : ""),
      make("button", { className: "quiet", ariaLabel: `Delete ${name}`, onclick: remove }, "✕"));
  }));
  if (focused) $("concepts").querySelector("[aria-current]")?.focus();
}

async function arrive() {
  const id = current();
  clearTimeout(polling);
  $("viewer").close();
  grid.id = id;
  grid.clear();
  grid.view = "best";
  $("welcome").hidden = id;
  for (const part of ["work", "detector", "export"]) $(part).hidden = !id;
  $("senses").hidden = $("job").hidden = true;
  concept = null;
  if (!id) {
    document.title = "brgpu";
    $("words").value = "";
    return listConcepts();
  }
  try {
    show(await api("GET", ofConcept()));
  } catch (error) {
    history.replaceState(null, "", "#");
    await arrive();
    throw error;
  }
  if (id !== current()) return;
  $("words").value = concept.text ?? "";
  await rank();
}

async function begin(text) {
  const { id } = await api("POST", "concepts", { text });
  history.pushState(null, "", `#${id}`);
  await arrive();
}

async function upload(files) {
  if (!files.length) return;
  if (!current()) await begin(null);
  const failures = [], id = current();
  for (const file of files) await change("POST", "/uploads", file, id).catch((error) => failures.push(`${file.name}: ${error.message}`));
  if (failures.length < files.length && id === current()) await rank();
  if (failures.length) throw new Error(failures.join(" "));
}

async function cropExample({ key, example, crop = null }) {
  await (key ? change("POST", "/examples", { key, crop }) : change("PUT", `/examples/${example.id}`, { crop }));
  await rank();
}

async function showSenses() {
  const senses = await api("GET", ofConcept("/senses"));
  const button = (sense, ...content) => {
    const onclick = async ({ currentTarget }) => {
      for (const other of $("senses").children) other.ariaPressed = other === currentTarget;
      await change("PUT", "/sense", { sense });
      await rank();
    };
    return make("button", { onclick, ariaPressed: concept.sense === sense, ariaLabel: sense === null ? null : `Meaning ${sense + 1}` }, ...content);
  };
  const pictures = (keys) => keys.map((key) => make("img", { src: mediaUrl(`${itemPath(key)}/thumbnail`), alt: "" }));
  const choices = senses.length > 1 ? senses.map((keys, i) => button(i, ...pictures(keys))) : [];
  $("senses").replaceChildren(button(null, choices.length ? "All meanings" : "The hits show only one meaning"), ...choices);
  $("senses").hidden = false;
}

async function download() {
  const choice = new FormData($("export")), query = new URLSearchParams([...choice, ...new FormData($("filters"))]);
  const response = await request("GET", ofConcept(`/export/${choice.get("kind")}?${query}`));
  const name = decodeURIComponent(response.headers.get("Content-Disposition").match(/filename(?:\*=utf-8''|=")([^"]+)/)[1]);
  const href = URL.createObjectURL(await response.blob());
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

function submit(form, action) {
  $(form).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

submit("search", async () => {
  const text = $("words").value.trim();
  if (!text) return;
  await (text === concept?.text ? rank() : begin(text));
  grid.focus();
});
submit("filters", rank);
submit("export", download);
$("filters").onchange = () => rank();
$("export").onchange = () => {
  const kind = $("export").elements.kind.value;
  $("how-many").hidden = !["csv", "files"].includes(kind);
  $("only-checked").hidden = !["coco", "voc", "yolo"].includes(kind);
};
$("views").onclick = ({ target }) => {
  grid.view = target.closest("button")?.dataset.view ?? grid.view;
  rank();
};
$("name").onchange = () => $("name").value.trim() && change("PATCH", "", { name: $("name").value });
$("undo").onclick = () => rank({ step: "undo", steady: true });
$("ask-senses").onclick = () => ($("senses").hidden ? showSenses() : ($("senses").hidden = true));
$("fetch").onclick = () => startJob({ kind: "web", source: $("source").value });
$("cancel").onclick = () => change("DELETE", "/job").then(() => $("job").focus());
$("results").onclick = showResults;
for (const name of ["keydown", "click"]) $("grid").addEventListener(name, () => (touched = true));
$("examples").onkeydown = (event) => {
  const buttons = [...$("examples").querySelectorAll("button")];
  buttons[buttons.indexOf(event.target) + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? NaN)]?.focus();
};
for (const kind of ["train", "detect"]) $(kind).onclick = () => startJob({ kind, count: Number($("reach").value) || null });
$("pick").onclick = () => $("files").click();
$("files").onchange = ({ target }) => upload([...target.files]).finally(() => (target.value = ""));

addEventListener("paste", (event) => upload([...event.clipboardData.files]));
for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dropping", name === "dragover");
    if (name === "drop") upload([...event.dataTransfer.files]);
  });
}
addEventListener("keydown", (event) => {
  const key = $("viewer").open ? "" : shortcut(event);
  if (key === "/") $("words").select();
  else if (key === "u" && concept) $("undo").click();
  else return;
  event.preventDefault();
});
addEventListener("hashchange", arrive);

$("collection").textContent = `${index.name} · ${plural(index.items, "item")}`;
$("words").placeholder = index.reads_text ? "Describe it, or drop a picture" : "Drop a picture, or give words for web examples";
$("invitation").textContent = `${plural(index.items, "photo or video frame", "photos and video frames")}, searched on this machine.`;
$("filters").elements.colour.append(...index.colours.map((name) => make("option", {}, name)));
$("source").append(...index.sources.map((name) => make("option", {}, name)));
await arrive();
