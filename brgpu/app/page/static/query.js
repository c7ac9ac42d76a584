// The head of a class: its name, its progress, its examples, and what it is to do without.

import { go, openPicture } from "./address.js";
import { change } from "./changes.js";
import { $, make, numeral, plural, refill, setField, setText } from "./dom.js";
import { mediaUrl } from "./server.js";
import { openClass, state, watch } from "./state.js";

const classPath = (step = "") => `concepts/${state.view.concept}${step}`;

// Change what the open class is learned from. A meaning was one of the earlier query's.
export async function changeQuery(method, step, body) {
  const { id } = await change(method, classPath(step), body);
  if (id === state.view.concept) go({ meaning: "" }, { inPlace: true });
}

function exampleItem({ id, crop, struck }, place) {
  const step = `/examples/${id}`;
  const picture = make("img", { src: mediaUrl(classPath(`${step}/thumbnail`), { crop }), alt: "Crop this example", loading: "lazy" });
  const open = make("button", { id: `example-${id}`, className: "open", tabIndex: place ? -1 : 0, onclick: () => openPicture({ example: id }) }, picture);
  const tool = (name, title, sign, onclick) => make("button", { id: `${name}-${id}`, className: name, tabIndex: -1, title, ariaLabel: title, onclick }, sign);
  const strikeTitle = struck ? "Use this example again" : "Leave this example out";
  const strike = tool("strike", strikeTitle, struck ? "↺" : "−", () => changeQuery("PUT", step, { crop, struck: !struck }));
  const remove = tool("remove", "Remove this example", "✕", () => changeQuery("DELETE", step));
  return make("li", { className: struck ? "struck" : "" }, open, strike, remove);
}

function renderTally() {
  const one = openClass();
  if (!one) return;
  const parts = [`${one.right} yes`, `${one.wrong} no`, plural(one.drawn, "box", "boxes")];
  if (one.changed) parts.push(`${one.changed} edited since`);
  setText($("tally"), parts.join(" · "));
  const { count } = state;
  const figure = (number) => numeral(Math.max(number, count.accepted));
  const accepted = count?.accepted ? `, of which ${numeral(count.accepted)} ${count.accepted === 1 ? "is" : "are"} accepted` : "";
  setText($("estimate"), count ? `About ${figure(count.estimate)} (${figure(count.low)} to ${figure(count.high)})${accepted}` : "");
  $("narrow").hidden = !count;
  $("estimate").title = "How many pictures show it, with a 90% interval";
}

function render() {
  const one = openClass();
  $("work").hidden = !one;
  document.title = one ? `${one.name} · brgpu` : "brgpu";
  if (!one) return;
  setField($("name"), one.name);
  setField($("without"), one.without ?? "");
  $("without").hidden = !state.index.reads_text;
  $("web").hidden = !one.text;
}

// A field goes back to what is saved if its change is refused.
export function saveOnChange(input, save) {
  input.onchange = async () => {
    try {
      await save(input.value.trim());
    } finally {
      input.value = input.defaultValue;
    }
  };
}

saveOnChange($("name"), (name) => name && change("PATCH", classPath(), { name }));
saveOnChange($("without"), (words) => changeQuery("PATCH", "", { without: words || null }));
$("examples").onkeydown = (event) => {
  const buttons = [...$("examples").querySelectorAll("button")];
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) buttons[buttons.indexOf(event.target) + step]?.focus();
};

watch(() => [openClass()], render);
watch(() => [openClass(), state.count], renderTally);
watch(
  () => [openClass()?.id, JSON.stringify(openClass()?.examples)],
  () => refill($("examples"), openClass()?.examples.map(exampleItem) ?? []),
);
watch(
  () => [state.index.sources.join()],
  () => $("source").replaceChildren(...state.index.sources.map((name) => make("option", {}, name))),
);
