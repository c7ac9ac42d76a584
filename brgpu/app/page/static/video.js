// Playing the video that a frame is from, or saying why that cannot be done.

import { setEditor } from "./boxes.js";
import { $, clock } from "./dom.js";
import { itemPath, mediaUrl } from "./server.js";
import { state, watch } from "./state.js";

const video = $("video");

function giveUp() {
  if (!state.editor?.isPlaying) return;
  setEditor({ isPlaying: false, trouble: `This browser cannot play the file's format. This is its frame at ${clock(state.picture.time)}.` });
}

function render() {
  const isPlaying = Boolean(state.editor?.isPlaying);
  video.hidden = !isPlaying;
  $("canvas").hidden = isPlaying;
  $("play").hidden = (state.picture?.time ?? null) === null;
  $("play").firstChild.textContent = isPlaying ? "Show the frame " : "Play ";
  if (isPlaying) {
    video.src = `${mediaUrl(`${itemPath(state.picture.key)}/video`)}#t=${state.picture.time}`;
    video.play().catch(() => {}); // a failure also comes as an event
  } else if (video.hasAttribute("src")) {
    video.removeAttribute("src");
    video.load();
  }
}

video.onerror = giveUp;
video.onloadedmetadata = () => video.videoWidth || giveUp(); // it has only the sound's codec
$("play").onclick = () => setEditor({ isPlaying: !state.editor.isPlaying, trouble: null });
watch(() => [state.editor?.isPlaying, state.picture?.url], render);
