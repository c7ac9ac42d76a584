// Where the picture lies in the large view: zooming and panning.

import { $ } from "./dom.js";
import { state, watch } from "./state.js";

const MOST_SCREEN_PIXELS = 24; // for one of the picture's
const MARGIN = 14; // screen pixels round a fitted picture, from which a drag can start
const STEP = 1.5;
const PICTURE_SIDE = 1800; // of the server's "picture"; its "full" one is larger

let zoom = 1; // over the fitted size
let centre = [0, 0]; // the point of the picture that is in the middle

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function room() {
  const { width, height } = $("backdrop").getBoundingClientRect();
  return [width, height];
}

const fittedScale = () => Math.min(...room().map((side, axis) => (side - 2 * MARGIN) / state.picture.size[axis]));

// Screen pixels for one of the picture's.
export const scale = () => zoom * fittedScale();

// The point of the picture, which may be outside it, that a pointer is at.
export function pointAt({ clientX, clientY }) {
  const { left, top } = $("canvas").getBoundingClientRect();
  return [(clientX - left) / scale(), (clientY - top) / scale()];
}

// The part of the picture that is on the screen.
export function visiblePart() {
  const { left, top, right, bottom } = $("backdrop").getBoundingClientRect();
  const corners = [...pointAt({ clientX: left, clientY: top }), ...pointAt({ clientX: right, clientY: bottom })];
  return corners.map((value, i) => clamp(value, 0, state.picture.size[i % 2]));
}

function place() {
  if (!state.picture) return;
  const { size, fullUrl } = state.picture;
  const sides = room();
  const factor = scale();
  centre = centre.map((value, axis) => {
    const reach = Math.min(size[axis] / 2, (sides[axis] / 2 - MARGIN) / factor);
    return clamp(value, reach, size[axis] - reach);
  });
  const [left, top] = centre.map((value, axis) => sides[axis] / 2 - value * factor);
  const pixels = { left, top, width: size[0] * factor, height: size[1] * factor };
  for (const [name, value] of Object.entries(pixels)) $("canvas").style[name] = `${value}px`;
  const needsDetail = zoom > 1 && Math.max(...size) * Math.min(1, factor * devicePixelRatio) > PICTURE_SIDE;
  if (needsDetail && $("picture").getAttribute("src") !== fullUrl) $("picture").src = fullUrl;
}

// Zoom, and keep a point of the picture where it is on the screen.
export function zoomBy(factor, point = centre) {
  if (!state.picture) return;
  const before = zoom;
  zoom = clamp(zoom * factor, 1, Math.max(1, MOST_SCREEN_PIXELS / fittedScale()));
  centre = centre.map((value, axis) => point[axis] + ((value - point[axis]) * before) / zoom);
  place();
}

// Move the picture by some screen pixels.
export function panBy(dx, dy) {
  if (!state.picture) return;
  centre = [centre[0] - dx / scale(), centre[1] - dy / scale()];
  place();
}

function fit() {
  zoom = 1;
  place();
}

function onWheel(event) {
  if (!state.picture) return;
  event.preventDefault();
  const pixels = event.deltaMode ? 30 * event.deltaY : event.deltaY;
  zoomBy(STEP ** (-pixels / 150), pointAt(event));
}

$("zoom-in").onclick = () => zoomBy(STEP);
$("zoom-out").onclick = () => zoomBy(1 / STEP);
$("zoom-fit").onclick = fit;
$("backdrop").addEventListener("wheel", onWheel, { passive: false });
new ResizeObserver(place).observe($("backdrop"));
watch(() => [state.picture?.url], fit);
