// Downloads: the open tab's hits, or the project's dataset, concept or detector.

import { isRanking, viewQuery } from "./address.js";
import { inTurn } from "./changes.js";
import { $, make, onSubmit } from "./dom.js";
import { request, waitFor } from "./server.js";
import { openClass, state, watch } from "./state.js";

const ALL = 1_000_000;
const KEEP_FILE_MS = 60_000;

const fields = $("export").elements;

// A list goes out whole, and so does a ranking that has a cut-off.
function render() {
  const kind = fields.kind.value;
  const { tab, min_probability } = state.view;
  const needsCount = ["csv", "files"].includes(kind) && isRanking(tab) && !min_probability;
  $("export").hidden = !openClass();
  $("how-many").hidden = fields.count.disabled = !needsCount;
  $("unfinished-too").hidden = !["coco", "voc", "yolo"].includes(kind);
}

async function download() {
  const query = viewQuery({ count: fields.count.disabled ? ALL : fields.count.value, checked: !fields.unfinished.checked });
  const path = `concepts/${state.view.concept}/export/${fields.kind.value}?${query}`;
  await inTurn(() => {}); // it must hold every change so far
  const response = await request("GET", path);
  const [, name] = response.headers.get("Content-Disposition").match(/filename(?:\*=utf-8''|=")([^"]+)/);
  const href = URL.createObjectURL(await response.blob());
  make("a", { href, download: decodeURIComponent(name) }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_FILE_MS);
}

onSubmit($("export"), () => waitFor(download()));
$("export").onchange = render;
watch(() => [state.view, openClass()?.id], render);
