"""How many clicks and keys the page takes to label some classes, against drawing every box.

    python -m brgpu.experiments.labelling INDEX DATASET umbrella laptop kite --export yolo.zip

A script stands in for the person, in Chromium. It knows the true boxes, sees only what is on the
screen, and calls a box right at an IoU of 0.5. A click or a key counts one, Shift included, and a
drag two. Pointing and scrolling are free. It needs the package playwright.
"""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from brgpu.boxes import paired_box_iou
from brgpu.datasets.dataset import Dataset

if TYPE_CHECKING:
    from playwright.sync_api import Page

Box = Sequence[float]

RECALL = 0.7  # of each class, at which the person stops looking for more
_FITS = 0.5  # IoU
_WORTH_GOING_ON = 3  # right boxes in a screenful of objects
_WORTH_FIXING = 2  # things without a box in a picture, before the detector has looked
_SPOTS = ((0.5, 0.5), (0.4, 0.5), (0.6, 0.5), (0.5, 0.4), (0.5, 0.6))  # to point at, in a thing

_SETTLED = """() => !work.hidden && busy.hidden && grid.ariaBusy === "false"
    && !document.getElementById("rest-yes").disabled && said.textContent !== "Saving…"
    && [...grid.querySelectorAll("img")].every((image) => {
        const { top, bottom } = image.getBoundingClientRect();
        return image.complete || top > innerHeight || bottom < 0;
    })"""
_ON_SCREEN = """() => [...grid.children].filter((tile) => {
        const { top, bottom } = tile.getBoundingClientRect();
        return top >= 60 && bottom <= bar.getBoundingClientRect().top + 1;
    }).map((tile) => [tile.id, tile.title, tile.hit.box, tile.matches(".is-yes, .is-no"),
        tile.hit.region === null])"""


@dataclass
class Thing:
    """A true object, and whether the person has given it a box."""

    name: str
    box: Box
    is_boxed: bool = False


class Tile(NamedTuple):
    id: str
    path: str
    box: Box
    is_answered: bool
    is_proposed: bool


def _iou(a: Box, b: Box) -> float:
    return float(paired_box_iou(torch.tensor(a).double(), torch.tensor(b).double()))


def _match(things: Sequence[Thing], name: str, box: Box) -> Thing | None:
    """Return the thing of a class, still without a box, that a box fits best, if it fits one."""
    open_ones = [thing for thing in things if thing.name == name and not thing.is_boxed]
    best = max(open_ones, key=lambda thing: _iou(thing.box, box), default=None)
    return best if best and _iou(best.box, box) >= _FITS else None


class Person:
    """Labels classes on the page.

    Attributes:
        things: The true objects in each picture, by its file's name.
        actions, boxes: How many clicks and keys each step took, and how each box was made.
    """

    def __init__(self, page: "Page", truth: Dataset) -> None:
        self.page = page
        self.classes = truth.classes
        self.things = true_things(truth)
        self.actions: Counter[str] = Counter()
        self.boxes: Counter[str] = Counter()
        self._sizes = {Path(str(entry.image)).name: entry.size for entry in truth.entries}
        self._step = ""
        self._pen = ""

    def begin(self) -> None:
        """Search for each class, answer its best objects, and finish their pictures."""
        for place, name in enumerate(self.classes):
            self._step = "typing the names"
            if place:
                self._press("/")  # which selects the earlier words
            for key in [*name, "Enter"]:
                self._press(key)
            self.page.wait_for_function("name => document.title.startsWith(name)", arg=name)
            self._step = "answering objects"
            while self._answer_objects(name):
                pass
        self.finish()

    def train(self) -> None:
        """Train a detector, and wait for its boxes."""
        self._step = "answering the detector"
        self._click("#train")
        self.page.wait_for_selector("#job.done", timeout=0)

    def answer_detector(self) -> None:
        """Answer all the detector's boxes, under Objects."""
        self._step = "answering the detector"
        for name in reversed(self.classes):
            self._open(name, "objects")
            while self._answer_objects(name):
                pass

    def complete(self) -> None:
        """Box things by hand until each class has its recall, and finish their pictures."""
        self._step = "boxing by hand"
        for name in self.classes:
            self._box_the_rest(name)
        self.finish()

    def _open(self, name: str, tab: str) -> None:
        if self.page.input_value("#name") != name:
            self._click(f"#classes a:text-is({json.dumps(name)})")
            self.page.wait_for_function("name => document.title.startsWith(name)", arg=name)
        if self.page.get_attribute(f"[data-tab={tab}]", "aria-pressed") != "true":
            self._click(f"[data-tab={tab}]")

    def _click(self, selector: str, *, shift: bool = False) -> None:
        self.page.click(selector, modifiers=["Shift"] if shift else [])
        self.actions[self._step] += 1 + shift

    def _press(self, key: str) -> None:
        self.page.keyboard.press(key)
        self.actions[self._step] += 1

    def _look(self) -> list[Tile]:
        self.page.wait_for_function(_SETTLED)
        return [Tile(*values) for values in self.page.evaluate(_ON_SCREEN)]

    def _things_in(self, path: str) -> list[Thing]:
        return self.things[Path(path).name]

    def _lacks(self, name: str) -> bool:
        """Whether a class is short of the recall, in the pictures that can be finished."""
        flags = [
            all(other.is_boxed for other in things)
            for things in self.things.values()
            for thing in things
            if thing.name == name
        ]
        return sum(flags) < RECALL * len(flags)

    def _answer_objects(self, name: str) -> bool:
        """Answer one screenful with the fewest clicks, and tell whether another is worth it."""
        tiles = [tile for tile in self._look() if not tile.is_answered]
        answers = []
        for tile in tiles:
            if thing := _match(self._things_in(tile.path), name, tile.box):
                thing.is_boxed = True
            answers.append("yes" if thing else "no")
        plan = _cheapest_plan(answers)
        for place, shift in plan.clicks:
            self._click(f"#{tiles[place].id} .{answers[place]}", shift=shift)
        has_proposals = any(tile.is_proposed for tile in tiles)
        goes_on = has_proposals or answers.count("yes") >= _WORTH_GOING_ON
        if goes_on or plan.rest == "yes":
            self._click(f"#rest-{plan.rest}")
        self.boxes["accepted in the grid"] += answers.count("yes")
        return goes_on

    def _scroll_through(self) -> Iterator[Tile]:
        """Yield the grid's tiles in order, scrolling as need be."""
        seen = set()
        while True:
            if new := next((tile for tile in self._look() if tile.id not in seen), None):
                seen.add(new.id)
                yield new
                continue
            before = self.page.evaluate("scrollY")
            self.page.evaluate("scrollBy(0, 300)")
            self.page.wait_for_timeout(100)
            self._look()
            if self.page.evaluate("scrollY") == before:
                return

    def _box_the_rest(self, name: str) -> None:
        """Go down a class's pictures, and open those in which a thing has no box."""
        if not self._lacks(name):
            return
        self._open(name, "best")

        def needs_work(path: str) -> bool:
            things = self._things_in(path)
            return any(t.name == name for t in things) and not all(t.is_boxed for t in things)

        for tile in self._scroll_through():
            if not needs_work(tile.path):
                continue
            self._click(f"#{tile.id} .frame")
            self._pen = name
            path = tile.path
            while path:
                self._complete(path)
                following = self.page.evaluate(
                    "path => [...grid.children].find((tile) => tile.title === path)"
                    ".nextSibling?.title",
                    path,
                )
                path = (
                    following if following and needs_work(following) and self._lacks(name) else ""
                )
                self._press("ArrowRight" if path else "Escape")
            if not self._lacks(name):
                return

    def _complete(self, path: str) -> None:
        """Box every thing in the open picture: by a click if an offer fits, or by a drag."""
        page = self.page
        page.wait_for_function("path => caption.textContent === path && !yes.disabled", arg=path)
        for thing in self._things_in(path):
            if thing.is_boxed:
                continue
            if thing.name != self._pen:
                with page.expect_response("**/candidates/*"):
                    self._click(f"#pens button:has-text({json.dumps(thing.name)})")
                self._pen = thing.name
            before = page.locator(".box.accepted").count()
            box = self._on_screen(path, thing.box)
            if self._point_at_offer(box):
                page.mouse.down()
                page.mouse.up()
                self.actions[self._step] += 1
                self.boxes["taken by a click"] += 1
            else:
                self._draw(box)
            assert page.locator(".box.accepted").count() == before + 1, f"no new box in {path}"
            thing.is_boxed = True

    def _on_screen(self, path: str, box: Box) -> Box:
        frame = self.page.locator("#canvas").bounding_box()
        assert frame
        scale = frame["width"] / self._sizes[Path(path).name][0]
        return [(frame["x"], frame["y"])[i % 2] + scale * value for i, value in enumerate(box)]

    def _point_at_offer(self, box: Box) -> bool:
        """Point here and there in a thing, and stay where the box that lights up fits it."""
        x0, y0, x1, y1 = box
        for across, down in _SPOTS:
            self.page.mouse.move(x0 + across * (x1 - x0), y0 + down * (y1 - y0))
            offer = self.page.evaluate(
                """() => { const { left, top, right, bottom } = preview.getBoundingClientRect();
                    return !preview.hidden && [left, top, right, bottom]; }"""
            )
            if offer and _iou(offer, box) >= _FITS:
                return True
        return False

    def _draw(self, box: Box) -> None:
        """Drag a box. That takes Shift too if it starts on a handle, or in the chosen box."""
        page = self.page
        page.mouse.move(box[0], box[1])
        needs_shift = page.evaluate(
            "() => !!document.querySelector('.chosen.hovered, .box i:hover')"
        )
        if needs_shift:
            page.keyboard.down("Shift")
        page.mouse.down()
        page.mouse.move(box[2] + 20, box[3] + 20)
        page.mouse.move(box[2], box[3])
        page.mouse.up()
        page.keyboard.up("Shift")
        self.actions[self._step] += 2 + needs_shift
        self.boxes["drawn"] += 1

    def finish(self) -> None:
        """Under To check, box the few things that a picture lacks or skip it, and say yes."""
        self._step = "finishing"
        self._open(name := self.page.input_value("#name"), "found")
        seen: set[str] = set()
        while tiles := [tile for tile in self._look() if tile.id not in seen]:
            seen.update(tile.id for tile in tiles)
            for tile in tiles:
                lacking = [thing for thing in self._things_in(tile.path) if not thing.is_boxed]
                if len(lacking) > _WORTH_FIXING or not any(self._lacks(t.name) for t in lacking):
                    if lacking:
                        self._click(f"#{tile.id} .skip")
                    continue
                self._step = "boxing by hand"
                self._click(f"#{tile.id} .frame")
                self._pen = name
                self._complete(tile.path)
                self._press("Escape")
                self._step = "finishing"
            self._look()
            self._press("a")


class _Plan(NamedTuple):
    """The tiles to click, each with Shift or without, and the answer for the rest."""

    clicks: list[tuple[int, bool]]
    rest: str


def _cheapest_plan(answers: Sequence[str]) -> _Plan:
    """Answer the exceptions one by one, perhaps a first stretch with Shift, and then the rest."""
    plans = []
    for rest, other in (("no", "yes"), ("yes", "no")):
        plans.append(_Plan([(i, False) for i, a in enumerate(answers) if a == other], rest))
        for end in (i for i, answer in enumerate(answers) if answer == other):
            before = [(i, False) for i in range(end) if answers[i] == rest]
            after = [(i, False) for i in range(end + 1, len(answers)) if answers[i] == other]
            plans.append(_Plan([*before, (end, True), *after], rest))
    return min(plans, key=lambda plan: sum(1 + shift for _, shift in plan.clicks))


def true_things(data: Dataset) -> dict[str, list[Thing]]:
    """Return the objects in each picture, by its file's name."""
    things: dict[str, list[Thing]] = defaultdict(list)
    for entry in data.entries:
        pairs = zip(entry.names, entry.boxes.tolist(), strict=True)
        things[Path(str(entry.image)).name] += [Thing(name, box) for name, box in pairs]
    return things


def precision_and_recall(made: Dataset, truth: Dataset) -> dict[str, tuple[float, float]]:
    """Score a dataset's boxes of each class against the true ones, matched one to one."""
    things = true_things(truth)
    right: Counter[str] = Counter()
    for file, boxes in true_things(made).items():
        for box in boxes:
            if thing := _match(things[file], box.name, box.box):
                thing.is_boxed = True
                right[box.name] += 1
    given = made.counts()
    return {
        name: (right[name] / given[name], right[name] / n) for name, n in truth.counts().items()
    }


@contextmanager
def opened_page(index: Path, *options: str) -> Iterator["Page"]:
    """Serve an index with empty notes, and give a tab of 1440 x 900 pixels that shows it."""
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as notes:
        command = [sys.executable, "-m", "brgpu", "serve", str(index), "--port", "0"]
        with subprocess.Popen(
            [*command, "--notes", notes, *options], stdout=subprocess.PIPE
        ) as server:
            try:
                assert server.stdout
                address = server.stdout.readline().split()[-1].decode()
                with sync_playwright() as driver:
                    chromium = shutil.which("chromium")
                    browser = driver.chromium.launch(
                        executable_path=chromium, args=["--disable-gpu"]
                    )
                    page = browser.new_page(viewport={"width": 1440, "height": 900})
                    page.set_default_timeout(60_000)
                    page.goto(address)
                    page.wait_for_selector("#welcome")
                    yield page
            finally:
                server.terminate()


def main() -> None:
    """Label the classes, export them, and print the score and the cost."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path, help="an index of the dataset's photos")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("classes", nargs="+")
    parser.add_argument("--train", action="store_true", help="train a detector on the way")
    parser.add_argument("--export", type=Path, help="where to keep the zip of the YOLO dataset")
    options = parser.parse_args()
    truth = Dataset.open(options.dataset).only(options.classes)
    with opened_page(options.index) as page:
        person = Person(page, truth)
        person.begin()
        if options.train:
            person.train()
            person.answer_detector()
        person.complete()
        page.select_option("#export [name=kind]", "yolo")
        with page.expect_download() as download:
            page.click("#export button")
        content = Path(download.value.path()).read_bytes()
    if options.export:
        options.export.write_bytes(content)
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(content)).extractall(folder)
        made = Dataset.open(next(Path(folder).iterdir()))
    for name, (precision, recall) in precision_and_recall(made, truth).items():
        print(f"{name}: precision {precision:.2f}, recall {recall:.2f}")
    total = person.actions.total()
    print(f"boxes: {dict(person.boxes)}\nclicks and keys: {total}, {dict(person.actions)}")
    boxes = sum(truth.counts().values())
    for photos in (len(truth), sum(map(bool, truth.labels))):
        drawing = 2 * boxes + photos
        print(f"{total / drawing:.2f} of the {drawing} to draw {boxes} boxes in {photos} photos")


if __name__ == "__main__":
    main()
