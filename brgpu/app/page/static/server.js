// Talking to the server.

import { state, update } from "./state.js";

// The token moves from the address to localStorage, which only this host and port can read.
const address = new URL(location);
if (address.searchParams.has("token")) {
  localStorage.setItem("token", address.searchParams.get("token"));
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}
const token = () => localStorage.getItem("token") ?? "";

export const OFFLINE = "The server does not answer. Is brgpu serve still running?";

// The address of a picture or video. Those elements cannot send a header, so it holds the token.
export const mediaUrl = (path, query = {}) => `api/${path}?${new URLSearchParams({ ...query, token: token() })}`;
export const itemPath = (key) => `items/${encodeURIComponent(key)}`;

// An error has the response's `status`, or 0 if there was none.
const failure = (message, status) => Object.assign(new Error(message), { status });

export async function request(method, path, body) {
  const isJson = body !== undefined && !(body instanceof Blob);
  const headers = { Authorization: `Bearer ${encodeURIComponent(token())}` };
  if (isJson) headers["Content-Type"] = "application/json";
  const options = { method, headers, body: isJson ? JSON.stringify(body) : body };
  const response = await fetch(`api/${path}`, options).catch(() => null);
  if (state.isOffline !== !response) update({ isOffline: !response });
  if (!response) throw failure(OFFLINE, 0);
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw failure(detail ?? `The server failed (${response.status}).`, response.status);
}

export async function api(method, path, body) {
  const response = await request(method, path, body);
  return response.json().catch(() => Promise.reject(failure(OFFLINE, 0)));
}

// A notice goes when the person does something else, unless it lasts.
export const dropOldNotice = () => state.notice?.lasts || update({ notice: null });

// Show that the person is waiting for something.
export async function waitFor(promise) {
  dropOldNotice();
  update({ waitingFor: state.waitingFor + 1 });
  try {
    return await promise;
  } finally {
    update({ waitingFor: state.waitingFor - 1 });
  }
}
