// Using a part of a picture as an example. That saves no label.

import { closePicture } from "./address.js";
import { chosenBox, setEditor } from "./boxes.js";
import { travel } from "./changes.js";
import { $, onSingleClick, setText } from "./dom.js";
import { isSameBox } from "./labels.js";
import { changeQuery } from "./query.js";
import { searchByPart } from "./search.js";
import { openClass, state, watch } from "./state.js";

let drawingSteps = []; // those that made the box with which the crop began, if it was drawn just now

// The chosen box becomes the crop.
function beginCrop() {
  const crop = chosenBox()?.box ?? null;
  const { fresh } = state.editor;
  setEditor({ tool: "crop", crop, chosen: crop && { concept: null, box: crop }, fresh: null, hovered: null, isPlaying: false });
  $("backdrop").focus();
  drawingSteps = crop && fresh && isSameBox(fresh.box, crop) ? fresh.steps : [];
}

// A box that was drawn for the crop is undone only now, so that Cancel and Esc leave it.
function useCrop(use) {
  const { key, example } = state.picture;
  const { crop } = state.editor;
  if (!example) for (const step of drawingSteps.toReversed()) travel("undo", step);
  closePicture();
  return use({ key, example, crop });
}

function addOrChange({ key, example, crop }) {
  if (example) return changeQuery("PUT", `/examples/${example.id}`, { crop, struck: example.struck });
  return changeQuery("POST", "/examples", { key, crop });
}

onSingleClick($("crop"), beginCrop);
onSingleClick($("crop-add"), () => useCrop(addOrChange));
onSingleClick($("crop-search"), () => useCrop(({ key, crop }) => searchByPart(key, crop)));
$("crop-cancel").onclick = () => (state.view.example ? closePicture() : setEditor({ tool: "label", crop: null, chosen: null }));

watch(
  () => [state.view.example, openClass()?.name, Boolean(state.editor?.crop)],
  () => {
    const part = state.editor?.crop ? "this part" : "all of it";
    const isExample = Boolean(state.view.example);
    setText($("crop-add"), isExample ? `Use ${part}` : `Add ${part} to “${openClass()?.name}”`);
    $("crop-add").className = isExample ? "primary" : "";
    $("crop-search").hidden = isExample;
  },
);
