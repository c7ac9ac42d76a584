// Talking to the server, and making elements. Text is only ever set as text.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The token moves from the address to localStorage, which only this host and port can read.
const address = new URL(location);
if (address.searchParams.has("token")) {
  localStorage.setItem("token", address.searchParams.get("token"));
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}
const token = () => localStorage.getItem("token") ?? "";

// The address of a picture or video. Those elements cannot send a header, so it holds the token.
export const mediaUrl = (path, query = {}) => `api/${path}?${new URLSearchParams({ ...query, token: token() })}`;

let lasting = false; // news that something was not saved stays until it is dismissed

export function complain(error) {
  lasting = Boolean(error.unsaved);
  $("reason").textContent = error.message;
  ($("viewer").open ? $("viewer") : document.body).append($("alert")); // else a dialog blocks it
  $("alert").showPopover();
}
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  complain(event.reason);
});
addEventListener("error", ({ error }) => error && complain(error)); // as when the first request is refused
$("dismiss").onclick = () => {
  lasting = false;
  $("alert").hidePopover();
};

let waiting = 0;

export async function request(method, path, body, { quiet = false } = {}) {
  const json = body !== undefined && !(body instanceof Blob);
  if (!quiet && !lasting) $("alert").hidePopover();
  $("busy").hidden = !(waiting += !quiet);
  try {
    const response = await fetch(`api/${path}`, {
      method,
      body: json ? JSON.stringify(body) : body,
      headers: { Authorization: `Bearer ${encodeURIComponent(token())}`, ...(json && { "Content-Type": "application/json" }) },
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

let last = Promise.resolve(), unsaved = 0;
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());

// Changes go one after another, so that the last one made is the last one saved.
export function inTurn(work) {
  unsaved++;
  const result = last.then(work).catch((error) => Promise.reject(Object.assign(error, { unsaved: true }))).finally(() => unsaved--);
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
