// Undo and redo, which say what they changed, and show it.

import { go, openPicture, viewOfClass } from "./address.js";
import { travel } from "./changes.js";
import { $, setText } from "./dom.js";
import { pointOut } from "./grid.js";
import { rankAfresh } from "./ranking.js";
import { classById, state, watch } from "./state.js";

export async function travelAndShow(direction) {
  const looked = new Map([...$("grid").children].map((tile) => [tile, tile.signature]));
  const news = state.project && (await travel(direction));
  if (!news) return;
  const keys = Object.keys(news.labels);
  const owner = classById(news.step.concept);
  // The large view shows every class's boxes, so there a step in the open picture needs no move.
  if (keys.includes(state.view.open)) return;
  const isElsewhere = owner && owner.id !== state.view.concept;
  if (isElsewhere && !(state.view.tab === "found" && keys.length)) go(viewOfClass(owner));
  if (!keys.length) return;
  if (state.view.open && keys.length > 1) go({ open: "" });
  if (!state.view.open && pointOut(keys, (tile) => looked.get(tile) !== tile.signature)) return;
  if (keys.length === 1) openPicture({ open: keys[0] });
  else rankAfresh();
}

function render() {
  for (const direction of ["undo", "redo"]) {
    const step = state.project?.[direction];
    const keys = direction === "undo" ? "U" : "Shift+U";
    for (const button of [$(direction), $(`viewer-${direction}`)]) {
      button.disabled = !step && !(direction === "undo" && state.unsaved.length);
      button.title = step ? `${step.words} (${keys})` : "";
    }
  }
  const said = state.saveFailure ? "Not saved yet" : state.unsaved.length ? "Saving…" : state.said;
  for (const line of [$("said"), $("viewer-said")]) {
    setText(line, said);
    line.title = said;
  }
}

for (const direction of ["undo", "redo"]) {
  $(direction).onclick = $(`viewer-${direction}`).onclick = () => travelAndShow(direction);
}
watch(() => [state.project, state.said, state.unsaved, state.saveFailure], render);
