"""The page in Chromium: work is neither lost nor falsified, nothing misleads, and it is usable."""

import csv
import io
import json
import os
import re
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

import brgpu
from brgpu.app.page import jobs
from brgpu.app.page.labels import Proposal, iou
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store.records import Picture, Record
from tests.helpers import encode_video
from tests.page.driving import (
    BOX,
    OTHER_BOX,
    begin_with,
    come_back,
    download,
    drag,
    expect,
    key_of,
    names,
    open_picture,
    point,
    saved,
    settle,
    tile,
    visit,
    wholly_on_screen,
)
from tests.page.helpers import MARKUP, begin, listed, ok, unzipped


@pytest.fixture
def cups(scenes):
    return [entry.image for entry in scenes.entries if entry.names == ["cup"]]


def propose(site, image, *boxes):
    """Do as a detector's job does."""
    proposal = Proposal(tuple(map(tuple, boxes)), (0.9,) * len(boxes))
    site.session.notes.propose(1, key_of(site, image), {1: proposal})


def drop(page, selector, image):
    content = [*Path(image).read_bytes()]
    transfer = page.evaluate_handle(
        """([bytes, name]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [content, Path(image).name],
    )
    page.dispatch_event(selector, "drop", {"dataTransfer": transfer})


# Work is neither lost nor falsified


def test_undo_and_redo_say_and_show_what_they_change(page, site, cups):
    press = page.keyboard.press
    begin_with(page, site, cups[0])
    expect(tile(page, MARKUP)).to_have_count(1)
    tile(page, cups[1]).get_by_label("no").click()
    open_picture(page, tile(page, cups[0]))
    drag(page, BOX)
    press("n")  # none here, and on to the next picture
    assert saved(page, site, cups[0]) == ("finished", [])
    press("u")
    expect(page.locator("#viewer-said")).to_have_text(
        "Undone · cup: removed 1 box, said no to 1 picture"
    )
    expect(page.locator("#caption")).to_contain_text(Path(cups[0]).name)
    expect(page.locator(".box.accepted")).to_have_count(1)
    assert saved(page, site, cups[0]) == ("proposed", [BOX])

    page.mouse.click(*point(page, 160, 130))
    press("Delete")
    expect(page.locator(".box.accepted")).to_have_count(0)
    for _ in range(5):
        page.keyboard.down("u")  # held
    page.keyboard.up("u")
    expect(page.locator("#viewer-said")).to_have_text("Undone · cup: removed 1 box")
    settle(page)
    assert saved(page, site, cups[0]) == ("proposed", [BOX])
    assert saved(page, site, cups[1]) == ("finished", [])
    page.reload()  # the history outlives that
    expect(page.locator("#yes")).to_be_enabled()
    press("Shift+U")
    expect(page.locator("#viewer-said")).to_have_text("Redone · cup: removed 1 box")
    assert saved(page, site, cups[0]) == ("unseen", [])

    press("Escape")
    page.get_by_label("Remove cup").click()
    expect(page.locator("#classes li")).to_have_count(0)
    page.click("#undo")
    expect(page.locator("#tally")).to_have_text("0 yes · 1 no · 0 boxes")


def test_fixes_are_saved_at_once_and_no_job_overrules_them(page, site, cups):
    begin(site.api, cups[0], "cup")
    for image in cups[:7]:
        propose(site, image, BOX)
    visit(page, site, "1?tab=found")
    order = names(page)
    open_picture(page, tile(page, order[0]))
    for name, key in zip(order, ("y", "ArrowRight", "Escape"), strict=False):
        expect(page.locator("#caption")).to_contain_text(name)
        page.mouse.click(*point(page, 160, 130))
        drag(page, [160, 130, 180, 140])
        drag(page, OTHER_BOX)
        page.keyboard.press(key)
        state = "finished" if key == "y" else "proposed"
        assert saved(page, site, name) == (state, [[120, 70, 240, 210], OTHER_BOX])

    tile(page, order[3]).get_by_label("yes").click()
    tile(page, order[4]).get_by_label("no").click()
    open_picture(page, tile(page, order[5]))
    page.locator("#yes").click()
    expect(page.locator("#caption")).to_contain_text(order[6])
    page.mouse.down(click_count=2)  # the second half of a double click, however slow
    page.mouse.up(click_count=2)
    page.keyboard.press("Escape")
    for image in cups[:7]:
        propose(site, image, [5, 5, 50, 50])
    assert [saved(page, site, name) for name in order[3:]] == [
        ("finished", [BOX]),
        ("finished", []),
        ("finished", [BOX]),
        ("proposed", []),
    ]
    page.reload()
    settle(page)
    assert sorted(names(page)) == sorted([order[1], order[2], order[6]])


def test_a_no_under_to_check_is_taken_back_for_every_class(page, site, cups):
    begin(site.api, cups[0], "cup")
    cat = begin(site.api, cups[0], "cat", project=1)
    ok(site.api.put(f"{cat}/boxes/{key_of(site, cups[1])}", json={"boxes": [BOX]}))
    propose(site, cups[0], BOX)
    visit(page, site, "1?tab=found")
    for answer in ("no", "yes"):
        tile(page, cups[0]).get_by_label("no").click()
        assert saved(page, site, cups[0], concept=2) == ("finished", [])
        tile(page, cups[0]).get_by_label(answer).click()
        assert [saved(page, site, cups[0], n)[0] for n in (1, 2)] == ["proposed", "unseen"]


def test_typing_and_cropping_save_no_label(page, site, cups, scenes):
    begin_with(page, site, cups[0])
    page.fill("#name", "Mug")
    page.locator("#name").blur()
    expect(page.locator("#classes a")).to_have_text("Mug")
    for words in ("CUP", " mug"):
        page.fill("#words", words)
        page.keyboard.type("\n and a tiny box")
        settle(page)
        expect(page.locator("#words")).to_have_value(f"{words} and a tiny box")
        expect(page.locator("#words")).to_be_focused()
    expect(page.locator("#classes a")).to_have_text("Mug")

    open_picture(page, tile(page, cups[0]))
    drag(page, BOX)
    page.click("#crop")
    page.click("#crop-cancel")
    settle(page)
    assert saved(page, site, cups[0]) == ("proposed", [BOX])
    page.keyboard.press("u")
    expect(page.locator(".box.accepted")).to_have_count(0)
    drag(page, BOX)
    page.click("#crop")
    page.click("#crop-add")
    expect(page.locator("#examples li")).to_have_count(2)
    open_picture(page, tile(page, scenes.images[4]))
    page.keyboard.press("c")
    drag(page, BOX)
    page.click("#crop-search")
    expect(page.locator("#name")).to_have_value("Part of 004.jpg")
    assert ok(site.api.get("concepts/2/examples/3"))["size"] == [120, 140]
    assert [concept["marks"] for concept in ok(site.api.get("concepts"))] == [0, 0]


def test_two_tabs_keep_both_boxes_and_a_stale_one_is_refused(new_tab, site, cups):
    begin(site.api, cups[0], "cup")
    first, second = new_tab(), new_tab()
    for page in (first, second):
        visit(page, site, f"1?tab=marked&open={key_of(site, cups[0])}")
        expect(page.locator("#yes")).to_be_enabled()
        # A tab in the background asks for no news of the other.
        page.evaluate("void Object.defineProperty(document, 'hidden', { value: true })")
    drag(first, BOX)
    settle(first)
    expect(second.locator(".box.accepted")).to_have_count(0)
    drag(second, OTHER_BOX)
    expect(second.locator(".box.accepted")).to_have_count(2)
    expect(first.locator(".box.accepted")).to_have_count(1)
    first.keyboard.press("n")
    expect(first.locator("#reason")).to_contain_text("another tab has worked there")
    assert saved(first, site, cups[0]) == ("proposed", [BOX, OTHER_BOX])


def test_a_restart_interrupts_a_job_and_a_failed_save_is_tried_again(page, site, cups):
    begin(site.api, cups[0], "cup")
    ok(site.api.put(f"concepts/1/boxes/{key_of(site, cups[1])}", json={"boxes": [BOX]}))
    visit(page, site)
    bookmark = page.url
    assert bookmark == site.address.partition("?")[0] + "#1"
    assert page.context.cookies() == []
    open_picture(page, tile(page, cups[0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "WORKER", ["-c", "import time; time.sleep(99)"])
        page.locator("#train").dispatch_event("click")
        expect(page.locator("#cancel")).to_have_text("Cancel")
    site.stop()
    drag(page, BOX)
    expect(page.locator(".box.unsaved")).to_contain_text("not saved")
    expect(page.locator("#reason")).to_contain_text("1 change is not saved yet")
    site.start()
    expect(page.locator("#alert")).to_be_hidden()
    expect(page.locator(".box.unsaved")).to_have_count(0)
    assert saved(page, site, cups[0]) == ("proposed", [BOX])
    expect(page.locator("#stage")).to_contain_text("Interrupted")
    page.goto("about:blank")
    page.goto(bookmark)
    expect(page.locator("#tally")).to_have_text("2 yes · 0 no · 2 boxes")

    stranger = page.context.browser.new_page()
    stranger.goto(bookmark)
    expect(stranger.locator("#reason")).to_contain_text("address that brgpu serve printed")
    expect(stranger.locator(".tile")).to_have_count(0)
    stranger.close()


def test_from_two_classes_to_a_detector_and_a_split_dataset(page, host, encoder, scenes, tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    singles = [entry for entry in scenes.entries if len(entry.names) == 1]
    chosen = [e for name in ("cup", "cat") for e in [e for e in singles if e.names == [name]][:4]]
    others = [entry.image for entry in singles if entry.names == ["cup"]][4:]
    images = [*(entry.image for entry in chosen), *others, scenes.images[4]]
    index = brgpu.Index.build(images, tmp_path / "index", encoder=encoder, device="cpu")
    site = host(index, training={"words": 16, "rounds": 1})
    begin(site.api, chosen[0].image, "cup")
    begin(site.api, chosen[4].image, "cat", project=1)
    for entry in chosen[1:4] + chosen[5:]:
        path = f"concepts/{1 + (entry.names == ['cat'])}/boxes/{key_of(site, entry.image)}"
        ok(site.api.put(path, json={"boxes": entry.boxes.tolist()}))
    visit(page, site)
    for entry, pen in ((chosen[0], "1"), (chosen[4], "2")):
        open_picture(page, tile(page, entry.image))
        page.keyboard.press(pen)
        drag(page, entry.boxes[0].tolist())
        page.keyboard.press("Escape")
    expect(page.locator("#advice")).to_contain_text("8 pictures wait under To check")
    expect(page.locator("#train")).to_be_disabled()  # no picture is finished for both classes
    page.click("[data-tab=found]")
    for finished in (6, 8):
        settle(page)
        expect(page.locator("#rest-yes")).to_be_enabled()
        page.keyboard.press("a")
        expect(page.locator("#advice")).to_contain_text(f"in {finished} finished pictures")

    page.click("#train")
    page.click("[data-tab=boxed]")  # the job does not block this
    expect(page.locator(".tile")).to_have_count(4)
    page.fill("#name", "<b>cup</b>")
    page.keyboard.press("Enter")
    page.click("#results", timeout=200_000)
    expect(page.locator(".tile .proposed").first).to_be_attached()
    proposed = {Path(hit["path"]).name: hit for hit in listed(site.api, "found")}
    assert any(
        iou(box, entry.boxes[0].tolist()) > 0.5
        for entry in singles
        if entry.names == ["cup"]
        for box in proposed.get(Path(entry.image).name, {}).get("boxes") or ()
    )

    files = unzipped(download(page, "coco"))
    (tmp_path / "all.json").write_bytes(files["annotations.json"])
    exported = coco.COCO(tmp_path / "all.json")
    (tmp_path / "model").write_bytes(download(page, "detector"))
    detector = brgpu.Detector.load(tmp_path / "model")
    assert detector.label_names == {1: "<b>cup</b>", 2: "cat"}
    assert {number: one["name"] for number, one in exported.cats.items()} == detector.label_names
    truth = {Path(entry.image).name: entry for entry in chosen}
    assert len(exported.anns) == len(exported.imgs) == 8
    for annotation in exported.anns.values():
        entry = truth[exported.imgs[annotation["image_id"]]["file_name"]]
        x, y, width, height = annotation["bbox"]
        assert [x, y, x + width, y + height] == pytest.approx(entry.boxes[0].tolist(), abs=1.5)
        assert annotation["category_id"] == 1 + (entry.names == ["cat"])
    splits = [json.loads(files[f"annotations/instances_{name}.json"]) for name in ("train", "val")]
    assert [len(split["images"]) for split in splits] == [6, 2]


def test_an_edited_picture_needs_a_look(page, site, cups, scenes, tmp_path):
    kept, edited, wrong = cups[0], cups[1], scenes.images[4]
    path = begin(site.api, kept, "cup")
    for image, boxes in ((kept, [BOX]), (edited, [BOX]), (wrong, [])):
        ok(site.api.put(f"{path}/boxes/{key_of(site, image)}", json={"boxes": boxes}))
    for image in (edited, wrong):
        ImageOps.mirror(Image.open(image)).save(tmp_path / "photos" / Path(image).name)
    site.index.add(tmp_path / "photos")
    visit(page, site, "1?tab=found")
    expect(page.locator("#advice")).to_contain_text("1 box in 1 finished picture")
    expect(page.locator(".tile.changed")).to_have_count(2)
    expect(tile(page, wrong).locator("img")).to_have_css("opacity", "1")
    tile(page, wrong).get_by_label("no").click()
    open_picture(page, tile(page, edited))
    expect(page.locator("#hint")).to_contain_text("edited after you worked on it")
    expect(page.locator(".box.edited")).to_have_count(1)
    page.keyboard.press("y")
    expect(page.locator("#advice")).to_have_text("2 boxes in 3 finished pictures to learn from.")


# Nothing misleads


def test_a_picture_starts_a_search_or_joins_one(page, site, cups, scenes, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    cat = next(entry.image for entry in scenes.entries if entry.names == ["cat"])
    begin_with(page, site, cups[0])
    drop(page, "#grid", cat)
    expect(page.locator("#name")).to_have_value(Path(cat).stem)
    expect(page.locator(".tile").first).to_contain_text(Path(cat).name)
    page.go_back()
    expect(page.locator(".tile").first).to_contain_text(Path(cups[0]).name)
    drop(page, "#query", cat)
    expect(page.locator("#examples li")).to_have_count(2)
    settle(page)
    assert set(names(page)[:2]) == {Path(cat).name, Path(cups[0]).name}
    page.get_by_label("Remove this example").first.click()
    expect(page.locator("#examples li")).to_have_count(1)
    expect(page.locator(".tile").first).to_contain_text(Path(cat).name)

    (tmp_path / "notes.jpg").write_text("no picture")
    page.set_input_files("#files", tmp_path / "notes.jpg")
    expect(page.locator("#reason")).to_contain_text("notes.jpg: That picture cannot be used")
    assert len(ok(site.api.get("concepts"))) == 2
    pillow_heif.from_pillow(Image.open(cups[2])).save(tmp_path / "phone.heic", quality=90)
    page.set_input_files("#files", tmp_path / "phone.heic")
    expect(page.locator("#name")).to_have_value("phone")
    expect(page.locator(".tile").first).to_contain_text(Path(cups[2]).name)
    expect(page.locator("#alert")).to_be_hidden()
    page.locator("#examples img").evaluate("image => image.decode()")


def test_the_address_holds_the_view_and_filters_act_everywhere(page, site, cups, scenes, tmp_path):
    def chosen_meaning():
        expect(pictures := page.locator("#senses [aria-pressed=true] img")).to_have_count(4)
        return pictures.evaluate_all("images => images.map((image) => image.src)")

    album = tmp_path / "photos/album"
    album.mkdir()
    moved = [(album.parent / Path(i).name).rename(album / Path(i).name) for i in cups[:3]]
    site.index.add(tmp_path / "photos")
    path = begin(site.api, cups[0], "cup")
    ok(site.api.post(f"{path}/examples", json={"key": key_of(site, scenes.images[3])}))
    for image in cups[1:5]:
        ok(site.api.put(f"{path}/boxes/{key_of(site, image)}", json={"boxes": [BOX]}))
    for image in (cups[0], cups[5]):
        propose(site, image, BOX)
    visit(page, site)
    page.click("#ask-senses")
    page.click("#sense-1")
    expect(page.locator("#sense-1")).to_have_attribute("aria-pressed", "true")
    meaning = chosen_meaning()
    page.click("#show-filters")
    page.select_option("[name=folder]", label="album (3)")
    for tab, shown in (("best", moved), ("found", moved[:1]), ("boxed", moved[1:])):
        page.click(f"[data-tab={tab}]")
        settle(page)
        assert sorted(names(page)) == [file.name for file in shown]
    senses = ok(site.api.get(f"{path}/senses", params={"folder": str(album)}))
    assert {key for keys in senses for key in keys} <= {key_of(site, file) for file in moved}
    page.click("[data-tab=marked]")
    open_picture(page, tile(page, cups[1]))

    Image.open(scenes.images[4]).rotate(45).save(tmp_path / "photos/new.jpg")
    site.index.add(tmp_path / "photos")
    page.reload()
    expect(page.locator("#caption")).to_contain_text(Path(cups[1]).name)
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator("[data-tab=marked]")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("[name=folder]")).to_have_value(str(album))
    expect(page.locator(".tile")).to_have_count(2)
    assert "meaning=sense-" in page.url
    assert chosen_meaning() == meaning


def test_counts_tiles_and_exports_agree_after_a_file_goes(page, site, cups, tmp_path):
    for number in range(35):
        Image.open(cups[0]).resize((40 + number, 30)).save(tmp_path / f"photos/small{number}.jpg")
    site.index.add(tmp_path / "photos")
    hits = [hit for hit in site.index.items() if "caf" not in hit.path][-75:]
    marks = {hit.key: "right" if hit.id % 3 else "wrong" for hit in hits}
    ok(site.api.post(f"{begin(site.api, cups[0], 'cup')}/marks", json=marks))
    visit(page, site, "1?tab=best")
    page.fill("#export [name=count]", "")  # which Marked hides
    page.click("[data-tab=marked]")
    os.remove(hits[-1])
    del marks[hits[-1].key]
    site.index.add(tmp_path / "photos")
    come_back(page)
    right = [*marks.values()].count("right")
    expect(page.locator("#tally")).to_have_text(f"{right} yes · {74 - right} no · 0 boxes")
    expect(page.locator("#collection")).to_have_text(f"index · {len(site.index)} items")
    settle(page)
    page.keyboard.press("End")
    expect(page.locator(".tile")).to_have_count(74)
    rows = list(csv.DictReader(io.StringIO(download(page, "csv").decode())))
    assert [Path(row["path"]).name for row in rows] == names(page)
    assert {int(row["id"]): row["mark"] for row in rows} == {h.id: marks[h.key] for h in hits[:-1]}


def test_a_video_plays_or_says_why_not(page, site, cups, tmp_path):
    frames = [np.array(Image.open(cups[0]).resize((160, 120)))] * 75
    encode_video(tmp_path / "photos/web.webm", frames, "libvpx", pix_fmt="yuv420p")
    site.index.add(tmp_path / "photos")
    begin(site.api, cups[0], "cup")
    visit(page, site, "1?media=video")
    open_picture(page, tile(page, "web.webm").first)
    page.keyboard.press("p")
    page.wait_for_function("() => !video.paused && video.videoWidth && video.played.length")
    page.keyboard.press("Escape")
    open_picture(page, tile(page, "clip.mp4").first)  # MPEG-4 part 2, which browsers lack
    with page.expect_response("**/video?*") as video:
        page.click("#play")
    assert video.value.status == 206
    expect(page.locator("#hint")).to_contain_text("This browser cannot play")
    expect(page.locator("#picture")).to_be_visible()


# It is usable


def test_tiles_stay_put_and_the_ranking_follows_below(page, site, cups):
    places = "tiles => tiles.map((tile) => [tile.id, tile.offsetLeft, tile.offsetTop])"
    begin_with(page, site, cups[0])
    before = page.locator(".tile").evaluate_all(places)
    on_screen = sum(top < 850 for _, _, top in before)
    for place, answer in ((1, "no"), (7, "yes"), (3, "no")):
        page.locator(".tile").nth(place).get_by_label(answer).click()
    settle(page)
    after = page.locator(".tile").evaluate_all(places)
    assert after[:on_screen] == before[:on_screen]
    ranking = [f"tile-{hit['id']}" for hit in listed(site.api, "best")]
    below = [name for name, _, _ in after[on_screen:]]
    assert below == [name for name in ranking if name in below]
    assert after[on_screen:] != before[on_screen:]

    whole = wholly_on_screen(page)
    page.keyboard.press("x")
    page.wait_for_function("() => scrollY > 300")
    expect(page.locator("#said")).to_have_text(f"cup: said no to {whole - 3} pictures")
    page.click("#rank-again")
    settle(page)
    assert page.evaluate("scrollY") == 0


def test_small_and_nested_boxes_zoom_and_the_edge(page, site, cups):
    small = [150, 120, 154, 124]
    begin_with(page, site, cups[0])
    open_picture(page, tile(page, cups[0]))
    drag(page, [-4, -4, 300, 250])
    page.mouse.move(*point(page, 152, 122))
    width = page.locator("#canvas").bounding_box()["width"]
    page.mouse.wheel(0, -600)
    page.wait_for_function("width => canvas.offsetWidth > 4 * width", arg=width)
    left = page.locator("#canvas").bounding_box()["x"]
    page.keyboard.down("Space")
    drag(page, [152, 122, 142, 122])
    page.keyboard.up("Space")
    assert page.locator("#canvas").bounding_box()["x"] < left - 50
    page.keyboard.down("Shift")  # or the drag would move the chosen box
    drag(page, small)
    page.keyboard.up("Shift")
    page.click("#zoom-fit")
    for place, chosen in (((50, 50), 0), ((152, 122), 1)):
        page.mouse.click(*point(page, *place))
        assert "chosen" in page.locator(".box.accepted").nth(chosen).get_attribute("class")
    assert saved(page, site, cups[0]) == ("proposed", [[0, 0, 300, 250], small])


def test_a_narrow_screen_hides_neither_the_tile_nor_the_words(page, site, cups):
    page.set_viewport_size({"width": 380, "height": 700})
    begin_with(page, site, cups[0])
    page.locator("#words").press("ArrowDown")
    for key in ["ArrowDown"] * 5 + ["ArrowUp"] * 4:
        page.keyboard.press(key)
        place = page.locator(".tile:focus").bounding_box()
        assert 0 <= place["y"] <= page.locator("#bar").bounding_box()["y"] - place["height"]
    page.set_viewport_size({"width": 320, "height": 700})
    assert page.locator("#words").bounding_box()["width"] > 180
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.click("#show-panel")
    expect(page.locator("#export button")).to_be_visible()


def test_by_keyboard_alone(page, site, cups):
    def tab_to(selector):
        for _ in range(60):
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
            press("Tab")
        pytest.fail(f"{selector} cannot be reached")

    press = page.keyboard.press
    page.on("filechooser", lambda _: None)  # Playwright takes a moment to start listening
    page.goto(site.address)
    expect(page.locator("#collection")).to_contain_text("items")
    tab_to("#words")
    page.keyboard.type("a cup\n")
    expect(page.locator("#nothing")).to_contain_text("cannot read words")
    tab_to("#add-example")
    with page.expect_file_chooser() as chooser:
        press("Enter")
    chooser.value.set_files(cups[0])
    expect(page.locator(".tile")).to_have_count(len(site.index))
    tab_to(".tile")
    for key in ("y", "n", "n", "u"):
        press(key)
    expect(page.locator("#said")).to_contain_text("Undone")
    expect(page.locator("#tally")).to_have_text("1 yes · 1 no · 0 boxes")
    expect(page.locator(".tile.is-no")).to_have_count(1)
    name = page.locator(".tile:focus").get_attribute("title")
    press("Enter")
    expect(page.locator("#yes")).to_be_enabled()
    for key in ("b", "ArrowLeft", "Shift+ArrowDown", "y", "Escape"):
        press(key)
    assert saved(page, site, name) == ("finished", [[98, 75, 298, 227]])
    tab_to("#train")
    press("Enter")
    expect(page.locator("#cancel")).to_have_text("Cancel")
    tab_to("#cancel")
    press("Enter")
    expect(page.locator("#stage")).to_have_text("Cancelled.")
    tab_to("#export button")
    with page.expect_download() as started:
        press("Enter")
    assert started.value.suggested_filename == "a-cup.csv"


def test_progress_dates_and_duplicates(page, site, cups, tmp_path):
    (exif := Image.Exif()).get_ifd(0x8769)[0x9003] = "2019:07:04 12:00:00"
    Image.open(cups[0]).resize((300, 225)).save(tmp_path / "photos/july.jpg", exif=exif)
    site.index.add(tmp_path / "photos")
    begin_with(page, site, cups[0])
    tile(page, cups[1]).get_by_label("yes").click()
    expect(page.locator("#estimate")).to_contain_text("of which 1 is accepted")
    count = site.index.count(site.index.refine(site.index.learn(None, cups[0]), cups[1]))
    expect(page.locator("#estimate")).to_contain_text(f"About {count.estimate} ({count.low} to")
    expect(page.locator(".tile:not(.is-yes) b").first).to_have_text(re.compile(r"^\d+%$"))
    page.click("#show-filters")
    page.select_option("[name=min_probability]", "0.5")
    likely = [hit for hit in listed(site.api, "best") if hit["probability"] >= 0.5]
    assert len(likely) < 30
    expect(page.locator(".tile")).to_have_count(len(likely))
    page.check("[name=fold]")
    expect(page.locator(".tile")).to_have_count(len(likely) - 1)
    page.click("[data-tab=duplicates]")
    for image in (cups[0], "july.jpg"):
        expect(tile(page, image).locator("b")).to_contain_text("Set")
    page.click("#narrow")
    page.fill("[name=since]", "2019-07-04")
    expect(page.locator(".tile .name")).to_contain_text(["july.jpg"])
    expect(page.locator(".tile")).to_have_count(1)


def test_objects_words_and_examples(data, page, host, scenes, tmp_path):
    entries = scenes.entries[:8]
    site = host(brgpu.Index.build([e.image for e in entries], tmp_path / "index", device="cpu"))
    truth = {
        Path(entry.image).name: entry.boxes[entry.names.index("cat")].tolist()
        for entry in entries
        if "cat" in entry.names
    }
    page.goto(site.address)
    page.locator("#words").fill("cat")
    page.keyboard.press("Enter")
    settle(page)
    expect(page.locator(".tile rect.offered").first).to_be_attached()
    first, second, skipped = listed(site.api, "objects")[:3]
    page.locator(".tile").nth(1).get_by_label("yes").click(modifiers=["Shift"])
    expect(page.locator("#said")).to_have_text("cat: accepted 2 boxes")
    page.locator(".tile").nth(2).get_by_label("skip").click()
    whole = wholly_on_screen(page)
    page.keyboard.press("x")
    expect(page.locator("#said")).to_have_text(f"cat: rejected {whole - 3} boxes")
    for hit in (first, second):
        assert iou(hit["box"], truth[Path(hit["path"]).name]) > 0.5
        assert saved(page, site, hit["path"]) == ("proposed", [[*map(round, hit["box"])]])
    asked = [hit["box"] for hit in listed(site.api, "objects")]
    assert [hit["box"] in asked for hit in (first, second, skipped)] == [False, False, True]

    # A click takes a box in the large view, and a detector's boxes lead the grid.
    name = min(truth.keys() - {Path(hit["path"]).name for hit in (first, second)})
    x0, y0, x1, y1 = truth[name]
    propose(site, entries[4].image, BOX)
    visit(page, site, f"1?open={key_of(site, name)}")
    expect(page.locator("#yes")).to_be_enabled()
    expect(page.locator("#hint")).to_contain_text("a yes leaves them out")
    chances = [int(text.strip("<%")) for text in page.locator("#boxes .offered").all_inner_texts()]
    assert sum(chance < 30 for chance in chances) <= 1  # not every box that the grid lists
    page.mouse.click(*point(page, (x0 + x1) / 2, (y0 + y1) / 2))
    page.keyboard.press("y")
    state, (box,) = saved(page, site, name)
    assert (state, iou(box, truth[name]) > 0.5) == ("finished", True)
    visit(page, site, "1")
    page.click("#rank-again")
    page.locator(".tile:has(rect.proposed)").get_by_label("yes").click()
    assert saved(page, site, entries[4].image) == ("proposed", [BOX])

    # One example counts beside words, and "without" pushes down what it names.
    def place_of(entry):
        settle(page)
        return names(page).index(Path(entry.image).name)

    def chance_of(entry):
        settle(page)
        return int(tile(page, entry.image).locator("b").inner_text().strip("<%"))

    page.locator("#words").fill("a cat")
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_value("a cat")
    page.click("[data-tab=best]")
    both = next(entry for entry in entries if sorted(entry.names) == ["astronaut", "cat"])
    before = chance_of(both)
    page.fill("#without", "astronaut")
    page.keyboard.press("Enter")
    expect(page.locator("#said")).to_have_text("a cat: left out astronaut")
    hits = site.index.search(site.index.learn("a cat", without="astronaut"))
    (chance,) = (hit.probability for hit in hits if hit.path == str(both.image))
    assert chance_of(both) == round(100 * chance) < before
    cup = next(entry for entry in entries if entry.names == ["cup"])
    before = place_of(cup)
    drop(page, "#query", cup.image)
    expect(page.locator("#examples li")).to_have_count(1)
    assert place_of(cup) < min(before, 3)


# Parts that meet only here


def test_examples_from_a_local_web_source(page, host, collection, monkeypatch):
    from tests.retrieval.test_web import Handler

    source = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    base = f"http://127.0.0.1:{source.server_port}"
    source.seen, source.script = [], []
    source.links = [f"{base}/image?n={n}" for n in range(5)]
    threading.Thread(target=source.serve_forever, args=[0.01], daemon=True).start()
    worker = (  # for which this test's server counts as public
        "from brgpu.retrieval.learn.web import http; from brgpu.app.page import worker;"
        "http.is_public = lambda address: address == '127.0.0.1'; worker.main()"
    )
    monkeypatch.setattr(jobs, "WORKER", ["-c", worker])
    monkeypatch.setenv("no_proxy", "*")
    site = host(collection, web=[f"searxng:{base}"])
    try:
        ok(site.api.post("concepts", json={"text": "noise"}))
        visit(page, site)
        expect(page.locator("#source")).to_have_value(f"searxng:{base}")
        page.click("#fetch")
        expect(page.locator("#examples li")).to_have_count(5, timeout=100_000)
    finally:
        source.shutdown()
        source.server_close()
    expect(page.locator(".tile")).to_have_count(len(collection))
    page.click("#undo")
    expect(page.locator("#said")).to_have_text("Undone · noise: added 5 examples")
    expect(page.locator("#examples li")).to_have_count(0)


def test_an_index_with_the_cascade(page, host, collection, cups):
    real = collection.vectors(range(len(collection)))
    ids = range(len(real), 20_000)
    with store.writing(collection.path) as writer:
        mixtures = real[torch.randint(len(real), (len(ids), 3))].mul(torch.rand(len(ids), 3, 1))
        writer.vectors.append(F.normalize(mixtures.sum(1), dim=1))
        writer.colours.append(torch.zeros(len(ids), 11, dtype=torch.uint8))
        writer.catalogue.put(Record(i, 1, b"/gone/%d.jpg" % i, key=i.to_bytes(16)) for i in ids)
        writer.catalogue.put_pictures(Picture(i, width=400, height=300) for i in ids)
        writer.commit()
    collection.compress()
    assert collection.info()["cascade"]
    begin_with(page, host(collection), cups[0])
    concept = collection.learn(None, cups[0])
    wrong = collection.search(concept, 3)[2]
    page.locator(".tile").nth(2).get_by_label("no").click()
    page.keyboard.press("r")
    settle(page)
    page.keyboard.press("r")
    settle(page)
    page.keyboard.press("End")
    expect(page.locator(".tile")).to_have_count(120)
    best = collection.search(collection.refine(concept, wrong=wrong), 120, exact=True)
    assert len({Path(hit.path).name for hit in best} & set(names(page))) >= 115
