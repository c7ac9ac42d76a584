"""The whole loop, in headless Chromium."""

import shutil
import zipfile
from pathlib import Path

import httpx
import pytest
from PIL import Image, ImageOps

import brgpu
from brgpu.boxes import paired_box_iou
from tests.app.conftest import MARKUP

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, as the command chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page, faults = browser.new_page(viewport={"width": 1300, "height": 850}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
        expect.set_options(timeout=30_000)
        yield page
        browser.close()
    assert not faults


def tile(page, image):
    return page.locator(".tile").filter(has_text=Path(image).name)


def draw(page, box, size):
    expect(page.locator("#accept")).to_be_enabled()
    frame = page.locator("#canvas").bounding_box()
    x0, y0, x1, y1 = (
        frame["xy"[i % 2]] + value * frame["width"] / size[0]
        for i, value in enumerate(box.tolist())
    )
    page.mouse.move(x0, y0)
    page.mouse.down()
    page.mouse.move(x1, y1, steps=2)
    page.mouse.up()


def test_from_a_picture_to_exported_boxes(page, serve, collection, scenes, tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    cups = [entry for entry in scenes.entries if entry.names == ["cup"]]
    with serve(collection, "--set", "words=32", "--set", "rounds=2") as address:
        page.goto(address)
        page.set_input_files("#files", cups[0].image)
        expect(page.locator(".tile").first).to_contain_text(Path(cups[0].image).name)
        expect(page.locator("#timing")).to_contain_text("search")
        expect(tile(page, MARKUP)).to_have_count(1)
        page.fill("#name", "<b>cup</b>")
        tile(page, scenes.images[4]).get_by_label("Mark wrong").click()
        expect(page.locator("#tally")).to_have_text("0 right · 1 wrong")
        for entry in cups[:6]:
            tile(page, entry.image).locator(".frame").click()
            draw(page, entry.boxes[0], entry.size)
            page.click("#close")
        expect(page.locator("#advice")).to_contain_text("6 boxes")
        page.reload()
        expect(page.locator("#tally")).to_have_text("6 right · 1 wrong")
        expect(page.locator("#concepts a")).to_have_text("<b>cup</b>")

        page.click("#train")
        expect(page.locator("#cancel")).to_be_visible()
        page.click("[data-view=marked]")  # the job does not block this
        expect(page.locator(".tile")).to_have_count(7)
        expect(page.locator("#stage")).to_contain_text("Done in", timeout=200_000)
        expect(page.locator("[data-view=found]")).to_have_attribute("aria-pressed", "true")
        expect(page.locator(".tile .proposed").first).to_be_visible()
        page.locator(".tile .frame").first.click()
        expect(page.locator(".box.proposed").first).to_be_visible()
        page.click("#accept")
        page.keyboard.press("Escape")
        expect(page.locator("#tally")).to_have_text("7 right · 1 wrong")

        page.select_option("#export [name=kind]", "coco")
        with page.expect_download() as download:
            page.get_by_text("Download").click()
        zipfile.ZipFile(download.value.path()).extractall(tmp_path / "zip")
    (top,) = (tmp_path / "zip").iterdir()
    top.rename(tmp_path / "out")
    saved = coco.COCO(tmp_path / "out/annotations.json")
    assert [category["name"] for category in saved.cats.values()] == ["<b>cup</b>"]
    truth = {Path(entry.image).name: entry for entry in scenes.entries}
    exported = {Path(e.image).name: e.boxes for e in brgpu.Dataset.open(tmp_path / "out").entries}
    assert sum(map(len, exported.values())) == len(saved.anns) > 6
    for entry in cups[:6]:
        assert (exported.pop(Path(entry.image).name) - entry.boxes).abs().max() < 1.5
    assert any(
        paired_box_iou(boxes[0], truth[name].boxes[truth[name].names.index("cup")]) > 0.5
        for name, boxes in exported.items()
        if "cup" in name
    )


def test_a_tab_and_a_bookmark_outlive_a_restart_and_a_stranger_sees_nothing(
    page, serve, collection, scenes
):
    with serve(collection) as address:
        page.goto(address)
        page.set_input_files("#files", scenes.images[0])
        for picture in (".tile img", "#examples img"):
            page.wait_for_selector(picture).evaluate("image => image.decode()")
        bookmark = page.url
        assert bookmark == str(httpx.URL(address).join("/#1"))
        assert page.context.cookies() == []
    with serve(collection, "--port", str(httpx.URL(address).port)):
        tile(page, scenes.images[4]).get_by_label("Mark wrong").click()
        expect(page.locator("#tally")).to_have_text("0 right · 1 wrong")
        page.goto("about:blank")
        page.goto(bookmark)
        expect(page.locator("#tally")).to_have_text("0 right · 1 wrong")
        with page.expect_response("**/video?*") as video:
            tile(page, "clip.mp4").first.locator(".frame").click()
        page.locator("#picture").evaluate("image => image.decode()")
        assert video.value.status == 206

        stranger = page.context.browser.new_page()
        stranger.goto(bookmark)
        expect(stranger.locator("#reason")).to_contain_text("address that brgpu serve printed")
        expect(stranger.locator(".tile")).to_have_count(0)


def test_an_edited_picture_needs_a_look(page, serve, collection, scenes, tmp_path):
    kept, edited = [entry for entry in scenes.entries if entry.names == ["cup"]][:2]
    with serve(collection) as address:
        page.goto(address)
        page.set_input_files("#files", kept.image)
        for entry in (kept, edited):
            tile(page, entry.image).locator(".frame").click()
            draw(page, entry.boxes[0], entry.size)
            drawn = page.locator(".box").evaluate("box => getComputedStyle(box).borderTopColor")
            page.click("#close")
        tile(page, scenes.images[4]).get_by_label("Mark wrong").click()
        expect(page.locator("#tally")).to_have_text("2 right · 1 wrong")
    for image in (edited.image, scenes.images[4]):
        ImageOps.mirror(Image.open(image)).save(tmp_path / "photos" / Path(image).name)
    index = brgpu.Index.build(tmp_path / "photos", collection.path, device="cpu")
    with serve(index, "--port", str(httpx.URL(address).port)):
        page.reload()
        expect(page.locator("#advice")).to_have_text(
            "1 box to learn from. Pictures marked wrong teach it too."
        )
        page.click("[data-view=found]")
        expect(page.locator(".tile.changed")).to_have_count(2)
        expect(tile(page, scenes.images[4]).locator("img")).to_have_css("opacity", "1")
        tile(page, edited.image).locator(".frame").click()
        expect(page.locator("#hint")).to_contain_text("accept them, or mark it wrong")
        expect(page.locator(".box")).not_to_have_css("border-top-color", drawn)
        page.locator(".box").press("ArrowRight")
        expect(page.locator(".box")).to_have_css("border-top-color", drawn)
        expect(page.locator("#advice")).to_contain_text("2 boxes")


def test_by_keyboard_alone(page, serve, collection, scenes):
    def tab_to(selector):
        for _ in range(60):
            if page.locator(f"{selector}:focus").count():
                return
            page.keyboard.press("Tab")
        pytest.fail(f"{selector} cannot be reached")

    press = page.keyboard.press
    page.on("filechooser", lambda _: None)  # Playwright takes a moment to start listening
    with serve(collection) as address:
        page.goto(address)
        expect(page.locator("#collection")).to_contain_text("items")
        tab_to("#words")
        page.keyboard.type("a cup\n")
        expect(page.locator("#nothing")).to_contain_text("cannot read words")
        tab_to("#pick")
        with page.expect_file_chooser() as chooser:
            press("Enter")
        chooser.value.set_files(scenes.images[0])
        expect(page.locator(".tile")).to_have_count(len(collection))
        tab_to(".tile")
        for key in ("y", "n", "n", "u"):
            press(key)
        expect(page.locator("#tally")).to_have_text("1 right · 1 wrong")
        expect(page.locator(".tile.wrong")).to_have_count(1)
        press("Enter")
        expect(page.locator("#accept")).to_be_enabled()
        for key in ("b", "ArrowLeft", "Shift+ArrowDown", "Escape"):
            press(key)
        expect(page.locator("#advice")).to_contain_text("1 box ")
        expect(page.locator(".tile:focus rect")).to_have_attribute("x", "96")
        expect(page.locator(".tile:focus rect")).to_have_attribute("height", "154")
        tab_to("#train")
        press("Enter")
        expect(page.locator("#cancel")).to_be_visible()
        tab_to("#cancel")
        press("Enter")
        expect(page.locator("#stage")).to_have_text("Cancelled.")
        tab_to("#export button")
        with page.expect_download() as download:
            press("Enter")
        assert download.value.suggested_filename == "a-cup.csv"
