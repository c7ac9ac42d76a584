// Changes go to the server one after another, so that the last one made is the last one saved.

import { pause, plural } from "./dom.js";
import { labelOf } from "./labels.js";
import { notify } from "./notices.js";
import { refreshProject, takeNews } from "./project.js";
import { api, dropOldNotice, waitFor } from "./server.js";
import { state, update } from "./state.js";

const FIRST_RETRY_MS = 300;
const LONGEST_RETRY_MS = 3000;

let last = Promise.resolve();
let inLine = 0;
addEventListener("beforeunload", (event) => inLine && event.preventDefault());

export function inTurn(work) {
  inLine++;
  const result = last.then(work).finally(() => inLine--);
  last = result.catch(() => {});
  return result;
}

const mayPass = ({ status }) => status === 0 || status === 401 || status >= 500;

// The server takes the same edits twice as once, so a lost answer does no harm.
async function sendUntilAnswered(project, edits) {
  for (let wait = FIRST_RETRY_MS; ; wait = Math.min(2 * wait, LONGEST_RETRY_MS)) {
    try {
      return await api("POST", `projects/${project}/labels`, { edits });
    } catch (error) {
      if (!mayPass(error)) throw error;
      update({ saveFailure: error.message });
      await pause(wait);
    }
  }
}

async function send(project, edits) {
  const settled = () => ({ unsaved: state.unsaved.filter((other) => other !== edits), saveFailure: null });
  try {
    const news = await sendUntilAnswered(project, edits);
    const isSaved = edits.some((edit) => !news.refused.includes(edit.key));
    takeNews(news, { ...settled(), said: isSaved ? (news.project.undo?.words ?? "") : "" });
    if (news.refused.length) {
      const pictures = plural(news.refused.length, "picture");
      notify(`Your change to ${pictures} was not saved: another tab has worked there since. Its work is now shown.`, { isError: true, lasts: true });
    }
    return isSaved ? news.project.undo : null;
  } catch (error) {
    update(settled());
    notify(`That was not saved. ${error.message}`, { isError: true, lasts: true });
    return null;
  }
}

// Change labels as one step, which shows at once. Each of `wishes` has a `concept`, a `key`, a
// function `change` from label to label, and for a video hit its `span`. Resolves to the step.
export function edit(wishes) {
  const edits = new Map();
  for (const { concept, key, change, span } of wishes) {
    const before = labelOf(concept, key);
    const soFar = edits.get(`${concept} ${key}`)?.after ?? before;
    edits.set(`${concept} ${key}`, { concept, key, before, after: { ...change(soFar), span: soFar.span ?? span ?? null } });
  }
  const real = [...edits.values()].filter(({ before, after }) => JSON.stringify(before) !== JSON.stringify(after));
  if (!real.length) return Promise.resolve(null);
  const project = state.project.id;
  dropOldNotice();
  update({ unsaved: [...state.unsaved, real] });
  return inTurn(() => send(project, real));
}

// Make any other change, and resolve to the server's answer.
export function change(method, path, body) {
  const work = async () => {
    const before = state.project?.undo?.id;
    const answer = await api(method, path, body);
    await refreshProject();
    if (state.project?.undo && state.project.undo.id !== before) update({ said: state.project.undo.words });
    return answer;
  };
  return waitFor(inTurn(work));
}

// Undo or redo the step that the page shows, or `only` that of an earlier `edit`, given as its
// promise. Resolves to the news, if any.
export function travel(direction, only = null) {
  const project = state.project.id;
  const work = async () => {
    if (state.project?.id !== project) return null;
    const step = state.project[direction];
    if (only && step?.id !== (await only)?.id) return null;
    if (!step) {
      update({ said: `Nothing to ${direction}.` });
      return null;
    }
    try {
      const news = await api("POST", `projects/${project}/${direction}`, { step: step.id });
      takeNews(news, { said: `${direction === "undo" ? "Undone" : "Redone"} · ${step.words}` });
      return news;
    } catch (error) {
      if (error.status === 409) await refreshProject();
      throw error;
    }
  };
  return waitFor(inTurn(work));
}
