// Errors and other news, in one place above everything else.

import { $, make, plural, setText } from "./dom.js";
import { OFFLINE, dropOldNotice } from "./server.js";
import { state, update, watch } from "./state.js";

// One that `lasts` stays until it is dismissed. Each of `remedies` is a button's words and action.
export function notify(text, { isError = false, lasts = false, remedies = {} } = {}) {
  update({ notice: { text, isError, lasts, remedies } });
  show(); // the state is not watched until the server has answered once
}

// Trouble that is still going on shows by itself, and goes when it ends.
function trouble() {
  if (state.saveFailure) {
    const reason = state.isOffline ? OFFLINE : state.saveFailure;
    return `${plural(state.unsaved.length, "change is", "changes are")} not saved yet, and will be tried again. ${reason}`;
  }
  return state.isOffline ? OFFLINE : state.pollFailure;
}

function show() {
  const text = trouble();
  const notice = text ? { text, isError: true, remedies: {} } : state.notice;
  const parent = $("viewer").open ? $("viewer") : document.body; // a dialog blocks all outside it
  if ($("alert").parentNode !== parent) parent.append($("alert"));
  $("alert").togglePopover(Boolean(notice));
  if (!notice) return;
  setText($("reason"), notice.text);
  $("alert").className = notice.isError ? "error" : "";
  $("dismiss").hidden = Boolean(text);
  const buttons = Object.entries(notice.remedies).map(([words, onclick]) => make("button", { onclick }, words));
  $("remedies").replaceChildren(...buttons);
}

function complain(error) {
  if (error.status === 0) show();
  else notify(error.message, { isError: true });
}

addEventListener("unhandledrejection", (event) => {
  if (event.reason.status !== undefined) event.preventDefault(); // the server's refusal is no bug
  complain(event.reason);
});
addEventListener("error", ({ error }) => error && complain(error));
$("dismiss").onclick = () => update({ notice: null });

watch(() => [state.view.concept, state.view.tab], dropOldNotice);
watch(() => [state.notice, state.isOffline, state.saveFailure, state.pollFailure, state.unsaved, $("viewer").open], show);
watch(
  () => [state.waitingFor > 0],
  () => ($("busy").hidden = !state.waitingFor),
);
