// The large view: of a hit, to answer and box it, or of an example, to crop it.

import { closePicture, openPicture, viewQuery } from "./address.js";
import { chosenBox, removeBox, setEditor, shownBoxes } from "./boxes.js";
import { edit } from "./changes.js";
import { $, clock, make, nameOf, onSingleClick, refill, setText, shortcut } from "./dom.js";
import { addBoxInMiddle, dropGesture } from "./gestures.js";
import { boxesIn, classesToFinish, isSettled, labelOf, pictureAnswer } from "./labels.js";
import { lookUp } from "./project.js";
import { aboutAllBoxes, aboutPicture, shownSpan } from "./questions.js";
import { loadMore, tileId } from "./ranking.js";
import { api, itemPath, mediaUrl } from "./server.js";
import { classById, classes, colourOf, openClass, state, update, watch } from "./state.js";

const BUTTONS = {
  arrowleft: "previous", arrowright: "next", y: "yes", n: "no", p: "play",
  "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-fit",
};

let turn = 0;
let lastKey = null; // of the picture that was open last

const isWanted = () => Boolean(openClass() && (state.view.open || state.view.example));
const pens = () => classes().filter((one) => one.in_dataset || one.id === state.view.concept);

async function candidatesOf(key, pen) {
  if (!state.index.has_objects) return [];
  const query = viewQuery(pen === state.view.concept ? {} : { meaning: "" });
  return api("GET", `concepts/${pen}/candidates/${encodeURIComponent(key)}?${query}`).catch(() => []);
}

async function loadItem(key) {
  const [item, candidates] = await Promise.all([api("GET", itemPath(key)), candidatesOf(key, state.editor.pen), lookUp([key])]);
  const caption = nameOf(item) + (item.time === null ? "" : ` at ${clock(item.time)}`);
  return { ...item, candidates, caption, span: shownSpan(state.hits.find((hit) => hit.key === key)) };
}

async function loadExample(path) {
  const { id, size, crop, struck } = await api("GET", path);
  return { key: null, time: null, size, candidates: [], caption: "Crop this example", example: { id, crop, struck } };
}

function hide() {
  update({ picture: null, editor: null });
  if (!$("viewer").open) return;
  $("viewer").close();
  const own = state.hits.filter((hit) => hit.key === lastKey).map((hit) => $(tileId(hit)));
  if (!own.includes(document.activeElement)) own[0]?.focus();
}

// Nothing can be answered or drawn until this very picture is on the screen.
async function show() {
  const mine = ++turn;
  dropGesture();
  if (!isWanted()) return hide();
  const { concept, open: key, example } = state.view;
  const pen = classById(state.editor?.pen) ? state.editor.pen : concept;
  const editor = { tool: key ? "label" : "crop", pen, chosen: null, hovered: null, draft: null, fresh: null, crop: null, isPlaying: false, trouble: null };
  update({ picture: null, editor });
  lastKey = key;
  if (!$("viewer").open) $("viewer").showModal();
  $("backdrop").focus();
  const path = key ? itemPath(key) : `concepts/${concept}/examples/${Number(example)}`;
  const url = mediaUrl(`${path}/picture`);
  $("picture").src = url;
  try {
    const [facts, isShown] = await Promise.all([key ? loadItem(key) : loadExample(path), $("picture").decode().then(() => true, () => false)]);
    if (mine !== turn) return;
    if (facts.key && facts.key !== key) return openPicture({ open: facts.key }); // an earlier release's key
    if (!isShown) return setEditor({ trouble: `${facts.caption} cannot be shown. Has it moved since it was indexed?` });
    const picture = { ...facts, url, fullUrl: mediaUrl(`${path}/full`) };
    update({ picture, editor: { ...state.editor, crop: facts.example?.crop ?? null } });
  } catch (error) {
    if (mine === turn) setEditor({ trouble: error.message });
  }
}

async function step(way) {
  const { open } = state.view;
  const neighbour = () => {
    const keys = [...new Set(state.hits.map((hit) => hit.key))];
    return keys.includes(open) ? keys[keys.indexOf(open) + way] : undefined;
  };
  if (!neighbour() && way > 0) await loadMore();
  if (state.view.open !== open) return;
  if (neighbour()) openPicture({ open: neighbour() });
  else if (way > 0) closePicture();
}

// With boxes in the picture a yes finishes it. A no always says that the open class is not there.
function questions() {
  const { key, span } = state.picture;
  const presence = aboutPicture(key, span);
  const hasBoxes = boxesIn(key).some((one) => one.concept === state.view.concept || state.view.tab === "found");
  return { yes: hasBoxes ? aboutAllBoxes(key, span) : presence, no: presence };
}

function answer(word) {
  if (!state.picture) return;
  edit(questions()[word].wishes(word));
  step(1);
}

async function choosePen(pen) {
  if (!state.picture || pen === state.editor.pen) return;
  const picture = { ...state.picture, candidates: [] };
  update({ picture, editor: { ...state.editor, pen, chosen: null, hovered: null } });
  const candidates = await candidatesOf(picture.key, pen);
  if (state.picture === picture) update({ picture: { ...picture, candidates } });
}

function statusOf(key) {
  const labels = classesToFinish(key).map(({ id }) => labelOf(id, key));
  const own = labelOf(state.view.concept, key);
  if ([own, ...labels].some((label) => label.edited)) return "Edited since";
  if (labels.length && labels.every(isSettled)) return "Finished";
  return boxesIn(key).length ? "Not finished" : { yes: "Yes, not boxed", no: "None here" }[pictureAnswer(own)] ?? "";
}

function hint() {
  const { tool, trouble, isPlaying } = state.editor;
  if (trouble || !state.picture) return trouble ?? "";
  if (tool === "crop") return "Drag a box round the part to search with. It is not saved as a label.";
  if (isPlaying) return "To draw boxes, show the frame that was found.";
  const boxes = boxesIn(state.picture.key);
  if (statusOf(state.picture.key) === "Edited since") return "This picture was edited after you worked on it. Check it, and answer again.";
  const lacking = classesToFinish(state.picture.key).find(({ id }) => labelOf(id, state.picture.key).present && !boxes.some((one) => one.concept === id));
  if (lacking && boxes.length) return `You said that it shows “${lacking.name}”, so it needs a box of that to be finished.`;
  if (boxes.some((one) => one.kind === "proposed")) return "Dashed boxes are the detector's, and a yes accepts them. Right-click rejects one; drag to draw.";
  if (shownBoxes().some((one) => one.kind === "offered")) return "White boxes are only offers, and a yes leaves them out. Click one to take it, or drag to draw.";
  const take = state.index.has_objects ? "Point at a thing and click to take its box, or drag to draw one." : "Drag to draw a box.";
  return `${take} Scroll to zoom; Space and a drag pans.`;
}

function render() {
  if (!state.editor || !isWanted()) return;
  const { picture, editor } = state;
  const isLabelling = Boolean(picture?.key);
  for (const row of $("viewer").querySelectorAll("[data-tool]")) row.hidden = row.dataset.tool !== editor.tool;
  $("canvas").style.visibility = picture ? "" : "hidden";
  setText($("caption"), picture?.caption ?? "");
  setText($("hint"), hint());
  setText($("status"), isLabelling && editor.tool === "label" ? statusOf(picture.key) : "");
  $("status").className = $("status").textContent === "Finished" ? "finished" : "";
  for (const id of ["yes", "no", "crop", "add-box", "crop-add", "crop-search"]) $(id).disabled = !picture;
  if (!isLabelling) return;
  const asked = questions();
  setText($("viewer-question"), asked.yes.words);
  $("no").firstChild.textContent = `✕ No “${openClass().name}” `;
  for (const word of ["yes", "no"]) $(word).ariaPressed = asked[word].answer === word;
}

function renderPens() {
  const buttons = pens().map(({ id, name }, place) => {
    const swatch = make("i", { className: "swatch" });
    swatch.style.background = colourOf(id);
    const digit = place < 9 ? [make("kbd", {}, place + 1)] : [];
    return make("button", { id: `pen-${id}`, ariaPressed: id === state.editor?.pen, onclick: () => choosePen(id) }, swatch, name, ...digit);
  });
  refill($("pens"), buttons);
}

function actionOf(key) {
  const press = (id) => () => $(id).checkVisibility() && $(id).click();
  if (BUTTONS[key]) return press(BUTTONS[key]);
  if (key === "c") return press(state.editor.tool === "label" ? "crop" : state.view.example ? "crop-add" : "crop-search");
  if (key === "b") return addBoxInMiddle;
  if (key === "delete" || key === "backspace") return () => removeBox(chosenBox());
  const pen = /^[1-9]$/.test(key) && state.editor.tool === "label" && pens()[key - 1];
  return pen ? () => choosePen(pen.id) : null;
}

// On the window, since a button that is disabled or hidden drops the focus out of the dialog.
addEventListener("keydown", (event) => {
  const key = shortcut(event);
  const action = state.editor && actionOf(key);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action();
});
$("viewer").oncancel = (event) => {
  event.preventDefault();
  closePicture();
};
$("viewer").onclose = () => !$("viewer").open && isWanted() && closePicture();
$("close").onclick = closePicture;
$("previous").onclick = () => step(-1);
$("next").onclick = () => step(1);
for (const word of ["yes", "no"]) onSingleClick($(word), () => answer(word));

watch(() => [openClass()?.id, state.view.open, state.view.example], show);
watch(() => [state.picture, state.editor, state.saved, state.unsaved, state.project], render);
watch(() => [JSON.stringify(pens().map(({ id, name }) => [id, name, colourOf(id)])), state.editor?.pen], renderPens);
