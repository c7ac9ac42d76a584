// The one state of the page. Modules change it with `update`, and follow it with `watch`.
// A value in it is replaced, and never changed in place.

export const state = {
  index: null, // the collection, from the server
  folders: [],
  projects: [], // all of them, by name
  view: null, // what the address holds: see address.js
  project: null, // the open one, from the server
  saved: new Map(), // key -> the picture's labels by class, and the revision that they are from
  unsaved: [], // the edits on their way to the server, in order
  saveFailure: null, // why saving has failed, while it is being tried again
  pollFailure: null, // why the server refuses to give news, for as long as it does
  isOffline: false,
  waitingFor: 0, // requests that the person asked for
  hits: [], // those in the grid
  ranking: { isLoading: false, isEnded: true, error: null, timing: "" },
  skipped: new Set(), // the ids of the tiles that an answer to many leaves open
  isTurningPage: false, // after an answer to a whole screenful
  count: null, // how many pictures show the class
  showsMeanings: false,
  showsFilters: false, // they also show while any is set
  showsPanel: false, // on a narrow screen
  picture: null, // the one in the large view, once it can be shown
  editor: null, // what is being done in the large view: see viewer.js
  said: "", // what the last change did
  notice: null, // { text, isError, lasts, remedies }
};

const watchers = [];
let isRunning = false;
let isStale = false;

// Run `effect` whenever one of the values that `select` lists is not the one that it was.
export function watch(select, effect) {
  watchers.push({ select, effect, seen: null });
}

export function update(changes) {
  Object.assign(state, changes);
  isStale = true;
  if (isRunning || !state.index || !state.view) return;
  isRunning = true;
  try {
    while (isStale) {
      isStale = false;
      watchers.forEach(runIfChanged);
    }
  } finally {
    isRunning = false;
  }
}

function runIfChanged(watcher) {
  const values = watcher.select();
  if (watcher.seen?.every((value, i) => value === values[i])) return;
  watcher.seen = values;
  watcher.effect();
}

export const classes = () => state.project?.concepts ?? [];
export const classById = (id) => classes().find((one) => one.id === id);
export const openClass = () => classById(state.view.concept);
export const colourOf = (id) => `var(--class-${classes().findIndex((one) => one.id === id) % 8})`;
