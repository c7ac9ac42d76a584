// Keeping the open project, and the labels on the screen, as the server has them.

import { go } from "./address.js";
import { api } from "./server.js";
import { classById, state, update, watch } from "./state.js";

const POLL_MS = 2000;
const POLL_DURING_JOB_MS = 600;

const json = JSON.stringify;
let lookedAt = ""; // the revision and commit at which all labels on the screen were last read
let timer;

// Take in the open project's description. Answers may arrive out of order.
export function takeProject(project) {
  const known = state.project;
  if (known?.id !== project.id || project.revision < known.revision || json(project) === json(known)) return;
  update({ project });
}

// Return the saved labels with these, which are by key, in place of any that are older.
export function withLabels(labelsByKey, revision) {
  const saved = new Map(state.saved);
  for (const [key, labels] of labelsByKey) {
    if (!(saved.get(key)?.revision > revision)) saved.set(key, { labels, revision });
  }
  return saved;
}

// Take in an answer with a project and labels, and make other changes to the state along with it.
export function takeNews({ project, labels }, changes = {}) {
  if (project.id !== state.project?.id) return update(changes);
  const newest = project.revision < state.project.revision ? state.project : project;
  update({ ...changes, project: newest, saved: withLabels(Object.entries(labels), project.revision) });
}

export async function lookUp(keys) {
  takeNews(await api("POST", `projects/${state.project.id}/look`, { keys }));
}

export async function refreshProject() {
  if (state.project) takeProject(await api("GET", `projects/${state.project.id}`));
}

export async function listProjects() {
  const projects = await api("GET", "projects");
  if (json(projects) !== json(state.projects)) update({ projects });
}

function leave(error) {
  if (error.status === 404) go({ concept: null, project: "", open: "", example: "" }, { inPlace: true });
  throw error;
}

// Open the project that the address leads to.
async function arrive() {
  const { concept, project: named } = state.view;
  if (concept ? classById(concept) : state.project?.id === Number(named)) return;
  update({ project: null, saved: new Map(), said: "" });
  if (!concept && !named) return;
  const isWanted = () => state.view.concept === concept && state.view.project === named;
  try {
    const id = concept ? (await api("GET", `concepts/${concept}`)).project : Number(named);
    const project = await api("GET", `projects/${id}`);
    if (isWanted()) update({ project });
  } catch (error) {
    if (isWanted()) leave(error);
  }
}

// If the open class has gone, or a project is named that has classes, open its newest.
function settleOnClass() {
  if (!state.project || classById(state.view.concept)) return;
  const last = state.project.concepts.at(-1);
  const place = last ? { concept: last.id, project: "" } : { concept: null, project: state.project.id };
  go({ ...place, meaning: last?.meaning ?? "", open: "", example: "" }, { inPlace: true });
}

// Notice what jobs, other tabs and `brgpu index` have done.
async function catchUp() {
  await listProjects();
  if (!state.project) {
    const index = await api("GET", "index");
    if (json(index) !== json(state.index)) update({ index });
    return arrive();
  }
  await refreshProject().catch(leave);
  const now = state.project && `${state.project.id} ${state.project.revision} ${state.project.commit}`;
  if (!now || now === lookedAt) return;
  await lookUp([...new Set([state.view.open, ...state.hits.map((hit) => hit.key)])].filter(Boolean));
  lookedAt = now;
}

export async function poll() {
  clearTimeout(timer);
  try {
    if (!document.hidden) await catchUp();
    update({ pollFailure: null });
  } catch (error) {
    update({ pollFailure: error.status ? error.message : null });
    if (error.status === undefined) throw error;
  } finally {
    clearTimeout(timer);
    timer = setTimeout(poll, state.project?.job?.state === "running" ? POLL_DURING_JOB_MS : POLL_MS);
  }
}

document.addEventListener("visibilitychange", () => state.index && poll());
watch(() => [state.view.concept, state.view.project], arrive);
watch(() => [state.project, state.view.concept], settleOnClass);
watch(() => [state.project?.id, state.project?.name], listProjects);
