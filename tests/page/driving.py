"""Using the page in a browser, as a person does."""

from pathlib import Path

import pytest

from tests.page.helpers import begin, ok

expect = pytest.importorskip("playwright.sync_api").expect

SIZE = (400, 300)  # of a scene
BOX = [100, 60, 220, 200]
OTHER_BOX = [260, 100, 380, 280]


def visit(page, site, view="1"):
    page.goto(f"{site.address}#{view}")
    settle(page)


def settle(page):
    """Wait until all is saved, ranked and shown."""
    page.wait_for_function(
        """() => !work.hidden && busy.hidden && grid.ariaBusy === "false"
            && said.textContent !== "Saving…" && [...grid.querySelectorAll("img")].every(
                (image) => image.complete || image.getBoundingClientRect().top > innerHeight)""",
        polling=20,
    )


def begin_with(page, site, example, text="cup"):
    """Open a new class, which has one example."""
    path = begin(site.api, example, text)
    visit(page, site, path.partition("/")[2])


def tile(page, image):
    return page.locator(".tile").filter(has_text=Path(image).name)


def names(page):
    """The file of each tile, in order."""
    paths = page.locator(".tile").evaluate_all("tiles => tiles.map((tile) => tile.title)")
    return [Path(path).name for path in paths]


def wholly_on_screen(page):
    """How many tiles are clear of the bar, before any scrolling."""
    bottoms = "tiles => tiles.map((tile) => tile.offsetTop + tile.offsetHeight)"
    bar = page.locator("#bar").bounding_box()["y"]
    return sum(bottom <= bar for bottom in page.locator(".tile").evaluate_all(bottoms))


def open_picture(page, target):
    target.locator(".frame").click()
    expect(page.locator("#yes")).to_be_enabled()


def point(page, x, y):
    """Where a point of a scene is on the screen."""
    frame = page.locator("#canvas").bounding_box()
    return frame["x"] + x * frame["width"] / SIZE[0], frame["y"] + y * frame["height"] / SIZE[1]


def drag(page, box):
    start = point(page, *box[:2])
    end = point(page, *box[2:])
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end)
    page.mouse.up()


def key_of(site, image):
    return next(hit.key for hit in site.index.items() if Path(hit).name == Path(image).name)


def saved(page, site, image, concept=1):
    """A picture's state and its boxes in whole pixels, once the page has sent all it has."""
    expect(page.locator("#said")).not_to_have_text("Saving…")
    key = key_of(site, image)
    known = ok(site.api.post("projects/1/look", json={"keys": [key]}))["labels"][key]
    labelling = known.get(str(concept), {"state": "unseen", "label": {"boxes": []}})
    return labelling["state"], [[*map(round, box)] for box in labelling["label"]["boxes"]]


def come_back(page):
    """Return to a tab, which then asks for news at once."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def download(page, kind):
    page.select_option("#export [name=kind]", kind)
    with page.expect_download() as started:
        page.click("#export button")
    return Path(started.value.path()).read_bytes()
