// Training, finding boxes and fetching examples, which the server does in the background.

import { firstTab, go, viewQuery } from "./address.js";
import { change } from "./changes.js";
import { $, plural, setText } from "./dom.js";
import { poll } from "./project.js";
import { rankAfresh } from "./ranking.js";
import { openClass, state, update, watch } from "./state.js";

async function start(order) {
  await change("POST", `concepts/${state.view.concept}/job?${viewQuery()}`, order);
  $("job").focus();
  poll();
}

function advice({ finished, boxes, unfinished }) {
  const waiting = `${plural(unfinished, "picture")} ${unfinished === 1 ? "waits" : "wait"} under To check.`;
  if (!boxes) return unfinished ? `It learns from finished pictures. ${waiting}` : "Box five to ten pictures of each class, and finish them.";
  return `${plural(boxes, "box", "boxes")} in ${plural(finished, "finished picture")} to learn from. ${unfinished ? waiting : ""}`.trim();
}

function stageOf(job) {
  return {
    running: job.total ? `${job.stage}: ${job.done} of ${job.total}` : `${job.stage}…`,
    done: `Done in ${job.seconds?.toFixed(0)} s.`,
    cancelled: "Cancelled.",
    interrupted: "Interrupted, as the server stopped. What it had found is kept.",
    failed: job.error,
  }[job.state];
}

function render() {
  const project = openClass() && state.project;
  const job = project?.job;
  const isRunning = job?.state === "running";
  $("detector").hidden = !project;
  $("job").hidden = !job;
  if (!project) return;
  setText($("advice"), advice(project));
  $("train").disabled = isRunning || !project.boxes;
  $("detect").disabled = isRunning || !project.detector;
  $("fetch").disabled = isRunning;
  if (!job) return;
  $("job").className = job.state;
  setText($("stage"), stageOf(job));
  setText($("cancel"), isRunning ? "Cancel" : "Dismiss");
  $("results").hidden = job.state !== "done";
  $("done").hidden = !isRunning;
  if (job.total) Object.assign($("done"), { max: job.total, value: job.done });
  else $("done").removeAttribute("value");
}

for (const kind of ["train", "detect"]) $(kind).onclick = () => start({ kind, count: Number($("reach").value) || null });
$("fetch").onclick = async () => {
  await start({ kind: "web", source: $("source").value });
  go({ meaning: "" }, { inPlace: true }); // it would hide the new examples
};
$("cancel").onclick = () => change("DELETE", `concepts/${state.view.concept}/job`);
$("results").onclick = () => {
  const tab = state.project.job.kind === "web" ? firstTab() : "found";
  update({ showsPanel: false });
  if (tab === state.view.tab) rankAfresh();
  else go({ tab });
};

watch(() => [state.project, state.view.concept], render);
