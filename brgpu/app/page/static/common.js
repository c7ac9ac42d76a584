// Talking to the server, and making elements. Text is only ever set as text.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function complain(error) {
  $("reason").textContent = error.message;
  $("alert").hidePopover();
  $("alert").showPopover(); // again, so that it is above an open dialog
}
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  complain(event.reason);
});
$("dismiss").onclick = () => $("alert").hidePopover();

let waiting = 0;

export async function request(method, path, body, { quiet = false } = {}) {
  const json = body !== undefined && !(body instanceof Blob);
  if (!quiet) $("alert").hidePopover();
  $("busy").hidden = !(waiting += !quiet);
  try {
    const response = await fetch(`api/${path}`, {
      method,
      body: json ? JSON.stringify(body) : body,
      headers: json ? { "Content-Type": "application/json" } : {},
    }).catch(() => {
      throw new Error("The server does not answer. Is brgpu serve still running?");
    });
    if (response.ok) return response;
    const { detail } = await response.json().catch(() => ({}));
    throw new Error(detail ?? `The server failed (${response.status}).`);
  } finally {
    $("busy").hidden = !(waiting -= !quiet);
  }
}

export const api = async (...order) => (await request(...order)).json();

let last = Promise.resolve();

// Changes go one after another, so that the last one made is the last one saved.
export function inTurn(work) {
  const result = last.then(work);
  last = result.catch(() => {});
  return result;
}

export const itemPath = (key) => `items/${encodeURIComponent(key)}`;
export const plural = (n, thing, many = `${thing}s`) => `${n.toLocaleString("en")} ${n === 1 ? thing : many}`;
export const clock = (s) => `${Math.floor(s / 60)}:${String(Math.floor(s % 60)).padStart(2, "0")}`;

// The key of an event that is a shortcut, not typing.
export function shortcut(event) {
  const typing = event.target.matches("input, select, video");
  return typing || event.ctrlKey || event.metaKey || event.altKey ? "" : event.key.toLowerCase();
}
