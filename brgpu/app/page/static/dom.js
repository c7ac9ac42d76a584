// Making elements, and wording. Text is only ever set as text.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function makeShape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Replace an element's children. If one had the focus, the new one with its id gets it.
export function refill(parent, children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...children);
  if (focused) $(focused)?.focus({ preventScroll: true });
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Show a saved value in a field, unless the person is typing another.
export function setField(input, value) {
  const isTyping = document.activeElement === input && input.value !== input.defaultValue;
  input.defaultValue = value;
  if (!isTyping) input.value = value;
}

export function onSubmit(form, action) {
  form.onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

// For a button whose target changes when it is pressed: a double click counts once.
export function onSingleClick(button, action) {
  button.onclick = (event) => event.detail <= 1 && action();
}

// The key of an event that is a shortcut, or "" if it is typing.
export function shortcut(event) {
  const isTyping = event.target.matches("input:not([type=checkbox]), select, video");
  return isTyping || event.ctrlKey || event.metaKey || event.altKey ? "" : event.key.toLowerCase();
}

export const numeral = new Intl.NumberFormat("en").format;
export const plural = (n, thing, many = `${thing}s`) => `${numeral(n)} ${n === 1 ? thing : many}`;
export const listed = new Intl.ListFormat("en-GB");
export const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
export const percent = (chance) => (chance < 0.005 ? "<1%" : `${Math.min(99, Math.round(100 * chance))}%`);
export const nameOf = (item) => item.path ?? `item ${item.id}`;
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
