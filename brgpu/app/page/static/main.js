// The page's start, and the keys that work anywhere. Each module below watches the one state.

import "./notices.js";
import "./project.js";
import "./ranking.js";
import "./search.js";
import "./query.js";
import "./meanings.js";
import "./filters.js";
import "./panel.js";
import "./jobs.js";
import "./exports.js";
import "./viewer.js";
import "./cropping.js";
import "./video.js";
import { readAddress } from "./address.js";
import { $, shortcut } from "./dom.js";
import { answerRest } from "./grid.js";
import { travelAndShow } from "./history.js";
import { poll } from "./project.js";
import { rankAfresh } from "./ranking.js";
import { api } from "./server.js";
import { openClass, state, update } from "./state.js";

function actionOf(event) {
  const key = shortcut(event);
  const isControlZ = (event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "z" && !event.target.matches("input");
  if (key === "u" || isControlZ) return () => travelAndShow(event.shiftKey ? "redo" : "undo");
  if (state.editor) return null;
  if (key === "/") return () => $("words").select();
  if (!openClass()) return null;
  return { a: () => answerRest("yes"), x: () => answerRest("no"), r: rankAfresh }[key];
}

// A key that is held down acts once.
addEventListener("keydown", (event) => {
  const action = state.view && actionOf(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action();
});

async function start() {
  update({ index: await api("GET", "index") });
  update({ view: readAddress() });
  setTimeout(poll, 500);
}

start();
