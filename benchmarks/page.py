"""From a click on the page until its new ranking is drawn, against the same steps in Python."""

from itertools import count

import brgpu
from benchmarks.harness import Row
from benchmarks.inputs import photos
from benchmarks.regions import collages
from brgpu.experiments.labelling import opened_page

_WORD = "dog"
_HITS = 60

_READY = "() => grid.ariaBusy === 'false' && grid.children.length > 0"
_ANSWER_AND_WAIT = """([place, answer]) => new Promise((resolve) => {
    const observer = new MutationObserver(() => {
        if (grid.ariaBusy !== "false") return;
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(resolve));
    });
    grid.children[place].querySelector(`.${answer}`).click();
    observer.observe(grid, { attributeFilter: ["aria-busy"] });
})"""


def marks(index):
    """Each round answers one more of the best hits: yes and no in turn."""
    with opened_page(index.path, "--device", str(index.device)) as tab:
        for name, objects in (("objects", True), ("best", False)):
            words = f"{_WORD}s" if objects else _WORD  # a new class
            tab.fill("#words", words)
            tab.keyboard.press("Enter")
            tab.wait_for_function("words => document.title.startsWith(`${words} `)", arg=words)
            tab.click(f"[data-tab={name}]")
            tab.wait_for_function(_READY)
            concepts = [index.learn(words)]
            hits = index.search(concepts[0], _HITS, objects=objects)
            rounds = count()

            def on_the_page(rounds=rounds):
                place = next(rounds)
                tab.evaluate(_ANSWER_AND_WAIT, [place, "no" if place % 2 else "yes"])

            def in_python(concepts=concepts, hits=hits, objects=objects):
                place = len(concepts) - 1
                mark = {"wrong" if place % 2 else "right": hits[place]}
                concepts.append(index.refine(concepts[-1], **mark))
                return index.search(concepts[-1], _HITS, objects=objects)

            what = "an object" if objects else "a picture"
            job = f"a mark on {what} in Chromium, {len(index):,} pictures"
            yield Row(job, on_the_page, "`refine` and `search`", in_python)


def page(device, work):
    """Not run by default: it needs Chromium and SigLIP 2, and writes 1 GB."""
    real = brgpu.Index.build(photos(work, 700), work / "real", device=device)
    yield from marks(collages(real, 100_000, work / "large"))
