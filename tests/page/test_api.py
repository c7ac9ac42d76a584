"""The page's JSON API."""

import csv
import io
import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import brgpu
from brgpu.app.page import guard
from brgpu.app.page.jobs import Order
from tests.helpers import ROOT, add_comment, write_fixed_camera
from tests.page.helpers import begin, client_of, listed, ok, unzipped


def ranking(response):
    assert response.is_success, response.text
    return [hit["id"] for hit in response.json()["hits"]]


def test_marks_give_the_apis_ranking_and_survive(connect, collection, scenes):
    client = connect()
    path, other = begin(client, scenes.images[0]), begin(client, scenes.images[1])
    concept, apart = collection.learn(None, scenes.images[0]), ranking(client.get(f"{other}/hits"))
    hits = collection.search(concept, 60)
    pages = [ranking(client.get(f"{path}/hits?offset={n}&limit=20")) for n in (0, 20, 40)]
    assert [i for page in pages for i in page] == [hit.id for hit in hits]
    good, bad = hits[9], hits[1]
    client.post(f"{path}/marks", json={bad.key: "right", good.key: "right"})
    before = ranking(client.get(f"{path}/hits"))
    expected = [h.id for h in collection.search(collection.refine(concept, good, bad), 60)]
    assert bad.id not in expected
    assert ranking(client.post(f"{path}/marks", json={bad.key: "wrong"})) == expected
    client = connect()  # a restart
    assert ranking(client.get(f"{path}/hits")) == expected
    assert ranking(client.get(f"{other}/hits")) == apart
    assert ranking(client.post(f"{path}/undo")) == before


def test_marks_follow_content_through_a_move_and_a_prune(connect, collection, scenes, tmp_path):
    client, hit = connect(), [*collection.items()][20]
    path = begin(client, scenes.images[0])
    client.put(f"{path}/boxes/{hit.key}", json={"boxes": [[-5, 2, 30, 40]]})
    Path(hit).rename(moved := tmp_path / "photos/moved.jpg")
    Path(next(collection.items())).unlink()
    brgpu.Index.build(tmp_path / "photos", collection.path, prune=True)
    for view in ("marked", "boxed"):
        (row,) = client.get(f"{path}/hits?view={view}").json()["hits"]
        assert (row["path"], row["id"], row["boxes"]) == (str(moved), 20, [[0, 2, 30, 40]])


def test_every_item_has_a_picture_and_only_a_video_is_sent_whole(connect, collection):
    client = connect()
    for hit in collection.items():
        picture = np.array(Image.open(io.BytesIO(client.get(f"items/{hit.key}/thumbnail").content)))
        assert 5 < picture.mean() < 250
        assert client.get(f"items/{hit.key}").json()["path"] == hit.path
        video = client.get(f"items/{hit.key}/video", headers={"Range": "bytes=0-9"})
        assert video.status_code == (404 if hit.time is None else 206)
    os.remove(hit)
    assert client.get(f"items/{hit.key}/thumbnail").status_code == 404


def test_crops_strikes_senses_and_filters(connect, collection, scenes):
    client = connect()
    path, box = begin(client, scenes.images[0]), scenes.boxes[0][0].tolist()
    client.put(f"{path}/examples/1", json={"crop": box})
    cropped = collection.learn(None, brgpu.Crop(scenes.images[0], box))
    assert ranking(client.get(f"{path}/hits")) == [hit.id for hit in collection.search(cropped, 60)]
    other = [*collection.items()][7]
    client.post(f"{path}/examples", json={"key": other.key})
    client.put(f"{path}/examples/1", json={"struck": True})
    assert ranking(client.get(f"{path}/hits"))[0] == other.id
    assert len(ranking(client.get(f"{path}/hits?media=video&colour="))) == 2
    keys = client.get(f"{path}/senses").json()[-1]
    client.put(f"{path}/sense", json={"sense": len(client.get(f"{path}/senses").json()) - 1})
    assert [hit["key"] for hit in client.get(f"{path}/hits?limit=4").json()["hits"]] == keys


def test_bad_requests_say_why(connect, collection, scenes, monkeypatch):
    client, key = connect(), next(collection.items()).key
    path = begin(client, scenes.images[0])
    monkeypatch.setattr(guard, "MAX_UPLOAD", 1000)
    words = f"concepts/{client.post('concepts', json={'text': 'cat'}).json()['id']}"
    for response, status, message in [
        (client.post(f"{path}/uploads", content=b"text"), 400, "not an image"),
        (client.post(f"{path}/uploads", content=iter([bytes(600)] * 9)), 413, "limit"),
        (client.get(f"{words}/hits"), 400, "cannot read words"),
        (client.get("concepts/99/hits"), 404, "no concept 99"),
        (client.post("concepts/99/marks", json={key: "right"}), 404, "no concept 99"),
        (client.post(f"{path}/marks", json={"0" * 32: "right"}), 404, "no such item"),
        (client.post(f"{path}/marks", json={key: "maybe"}), 422, "right"),
        (client.put(f"{path}/boxes/{key}", json={"boxes": [[9, 9, 1, 1]]}), 400, "inverted"),
        (client.get(f"{path}/export/coco"), 400, "no boxes"),
        (client.post(f"{path}/job", json={"kind": "web", "source": "searxng:x"}), 400, "offers"),
        (client.get("items/..%2F..%2Fcatalogue.sqlite/video"), 404, ""),
        (client.get("http://localhost/..%2Fapi.py"), 404, ""),
    ]:
        assert (response.status_code, message in response.json()["detail"]) == (status, True)
    assert len(list((collection.path / "page/files").glob("[!.]*"))) == 1


def test_other_sites_and_hosts_are_refused(connect):
    client = connect()
    for headers in (
        {"Host": "other.test"},
        {"Host": "localhost.other.test"},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert client.post("concepts", json={}, headers=headers).status_code == 403
    assert client.get("concepts", headers={"Host": "[::1]:8000"}).json() == []
    assert (
        "default-src 'self'" in client.get("http://localhost/").headers["content-security-policy"]
    )


def test_every_zip_has_one_top_folder_and_hides_no_photos(connect, collection, scenes, tmp_path):
    client = connect()
    path = begin(client, scenes.images[0], "a cup?")
    hit = collection.search(collection.learn(None, scenes.images[0]), 1)[0]
    client.put(f"{path}/boxes/{hit.key}", json={"boxes": [[5, 2, 30, 40]]})
    for kind in ("files", "coco", "voc", "yolo"):
        archive = zipfile.ZipFile(io.BytesIO(client.get(f"{path}/export/{kind}").content))
        assert {name.split("/")[0] for name in archive.namelist()} == {f"a-cup-{kind}"}
        archive.extractall(tmp_path / ("photos" if kind == "files" else "boxes"))
    for folder in (tmp_path / "boxes").iterdir():
        (boxes,) = brgpu.Dataset.open(folder).boxes
        assert boxes.tolist() == [pytest.approx([5, 2, 30, 40], abs=0.01)]
    again = brgpu.Index.build(tmp_path / "photos", tmp_path / "again", encoder=collection.encoder)
    assert {hit.path for hit in again.items()} == {hit.path for hit in collection.items()}


def test_exports_keep_awkward_names(connect, collection, scenes):
    client = connect()
    path = begin(client, scenes.images[0])
    client.patch(path, json={"name": '=a/"b"\r\né'})
    table = client.get(f"{path}/export/csv").content.decode(errors="surrogateescape")
    rows = csv.DictReader(io.StringIO(table, newline=""))
    assert {row["path"] for row in rows} == {hit.path for hit in collection.items()}
    files = client.get(f"{path}/export/files")
    assert "%C3%A9-files.zip" in files.headers["content-disposition"]
    assert len(zipfile.ZipFile(io.BytesIO(files.content)).namelist()) == len(collection) + 1


def test_a_job_can_fail_or_be_cancelled(connect, collection, scenes):
    client = connect()
    path = begin(client, scenes.images[0])
    client.post(f"{path}/job", json={"kind": "detect"})
    assert "Another job" in client.post(f"{path}/job", json={"kind": "train"}).json()["detail"]
    assert client.delete(f"{path}/job").json()["job"]["state"] == "cancelled"
    client.post(f"{path}/job", json={"kind": "detect"})
    while (job := client.get(path).json()["job"])["state"] == "running":
        time.sleep(0.1)
    assert (job["state"], "no detector yet" in job["error"]) == ("failed", True)


def test_the_worker_leaves_stdin_alone_and_ends_with_its_reader():
    endless_job = (
        "import brgpu, threading; from brgpu.app.page import worker;"
        "brgpu.Index.open = lambda *_, **__: threading.Event().wait(); worker.main()"
    )
    order = Order(kind="train", project=1, concept=1, index="", notes="", device="cpu")
    command = [sys.executable, "-c", endless_job, order.model_dump_json()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as worker:
        try:
            worker.stdin.close()  # a pending read would return, and end the worker
            assert worker.stdout.read(3) == b"   "
            worker.stdout.close()  # as the server's death does
            assert worker.wait(60) == 1
        finally:
            worker.kill()


def test_eight_clients_at_once_get_their_own_answers(serve, collection, scenes):
    def person(number):
        with client_of(address) as client:
            path, marks = begin(client, scenes.images[number]), hits[number : number + 15 : 3]
            for hit in marks:
                answer = client.post(f"{path}/marks", json={hit.key: "right"})
            return ranking(answer), marks

    hits = [*collection.items()][10:]
    with serve(collection) as address, ThreadPoolExecutor(8) as pool:
        for number, (ids, marks) in enumerate(pool.map(person, range(8))):
            concept = collection.refine(collection.learn(None, scenes.images[number]), marks)
            assert ids[:20] == [hit.id for hit in collection.search(concept, 20)]


def test_work_outlives_a_rating_and_needs_a_look_after_an_edit(connect, collection, scenes):
    def view(name):
        rows = client.get(f"{path}/hits?view={name}").json()["hits"]
        return {row["path"]: (row["mark"], row.get("boxes"), row["changed"]) for row in rows}

    def exported():
        archive = zipfile.ZipFile(io.BytesIO(client.get(f"{path}/export/voc").content))
        return {Path(name).stem for name in archive.namelist() if name.endswith(".xml")}

    client, box = connect(), [[5, 2, 30, 40]]
    path = begin(client, scenes.images[0])
    rated, edited, deleted = [*collection.items()][10:13]
    for hit in (rated, edited, deleted):
        client.put(f"{path}/boxes/{hit.key}", json={"boxes": box})
    add_comment(rated.path)
    Image.open(edited.path).rotate(5).save(edited.path)
    os.remove(deleted.path)
    brgpu.Index.build(Path(rated.path).parent, collection.path, prune=True)
    expected = {rated.path: ("right", box, False), edited.path: ("right", box, True)}
    assert view("marked") == view("boxed") == expected
    assert (list(view("found")), exported()) == ([edited.path], {Path(rated).stem})
    counts = client.get(path).json()
    assert [counts[name] for name in ("right", "drawn", "to_check", "changed")] == [2, 1, 1, 1]
    key = collection.edited(edited.key)[edited.key].key
    client.put(f"{path}/boxes/{key}", json=client.get(f"{path}/boxes/{key}").json())
    assert (view("found"), view("boxed")[edited.path]) == ({}, ("right", box, False))
    assert exported() == {Path(rated).stem, Path(edited.path).stem}
    client.put(f"{path}/boxes/{key}", json={"boxes": None})
    client.post(f"{path}/marks", json={key: None})
    assert list(view("marked")) == list(view("boxed")) == [rated.path]


def test_a_mark_covers_the_span_that_was_shown(connect, collection, tmp_path):
    def times(view):
        rows = client.get(f"{path}/hits?view={view}&media=video&folder=camera").json()["hits"]
        return {row["time"]: row for row in rows}

    (folder := tmp_path / "camera").mkdir()
    write_fixed_camera(folder / "camera.mp4", [(10, 16), (30, 38)], 44)
    collection.add(folder)
    client = connect()
    path = f"concepts/{client.post('concepts', json={}).json()['id']}"
    frame = next(hit for hit in collection.items() if "camera" in hit.path and hit.time > 12)
    client.post(f"{path}/examples", json={"key": frame.key})
    first, second = sorted(times("best").values(), key=lambda row: row["time"])
    client.post(f"{path}/marks", json={second["key"]: "wrong"})
    client = connect()  # a restart
    (tmp_path / "concept").write_bytes(client.get(f"{path}/export/concept").content)
    concept = brgpu.Concept.load(tmp_path / "concept")
    assert [place[2:] for place in concept.negative_places] == [(second["start"], second["end"])]
    assert collection.search(concept, within=[first["id"]])
    for view in ("best", "suggested"):
        assert not [time for time in times(view) if second["start"] <= time < second["end"]]


def test_previews_follow_files_that_swap_names(connect, collection, scenes, tmp_path):
    paths = [tmp_path / f"photos/{name}.bmp" for name in "ab"]
    for path, image in zip(paths, scenes.images, strict=False):
        Image.open(image).rotate(30).save(path)
        os.utime(path, (1e9, 1e9))
    collection.add(paths)
    client, keys = connect(), [hit.key for hit in collection.items()][-2:]
    before = [client.get(f"items/{key}/picture").content for key in keys]
    spare = paths[0].rename(tmp_path / "spare")
    paths[1].rename(paths[0])
    spare.rename(paths[1])
    collection.add(paths)
    assert [client.get(f"items/{key}/picture").content for key in keys] == before != before[::-1]


def test_only_pictures_that_are_finished_for_every_class_are_exported(connect, collection, scenes):
    def labels(**query):
        files = unzipped(client.get(f"{cup}/export/yolo", params=query).content)
        rows = {Path(n).stem: text.splitlines() for n, text in files.items() if "labels/" in n}
        return {stem: sorted(int(row[:1]) for row in lines) for stem, lines in rows.items()}

    client = connect()
    cup = begin(client, scenes.images[0], "cup")
    cat = begin(client, scenes.images[1], "cat", project=1)
    search = begin(client, scenes.images[2], "only a search", project=1)
    both, half, empty, unsure = [*collection.items()][:4]
    for path, hit in ((cup, both), (cat, both), (cup, half)):
        client.put(f"{path}/boxes/{hit.key}", json={"boxes": [[5, 2, 30, 40]]})
    client.post(f"{cup}/marks", json={empty.key: "wrong", unsure.key: "wrong"})
    client.post(f"{cat}/marks", json={empty.key: "wrong"})
    client.post(f"{search}/marks", json={both.key: "right"})
    finished = {Path(both).stem: [0, 1], Path(empty).stem: []}
    assert labels(checked=True) == finished
    assert labels() == finished | {Path(half).stem: [0]}
    assert [hit["key"] for hit in listed(client, "found")] == [half.key]


def test_classes_are_found_copied_removed_and_deleted(connect, collection, scenes):
    def search(text, **more):
        return ok(client.post("concepts", json={"text": text} | more))

    client, key = connect(), next(collection.items()).key
    cup = begin(client, scenes.images[0], "Café cup")
    client.put(f"{cup}/boxes/{key}", json={"boxes": [[5, 2, 30, 40]]})
    cat = search("cat")
    assert search("CAFE\u0301  cup", project=cat["project"])["id"] == 1
    copy = ok(client.post(f"{cup}/copy", json={"project": cat["project"]}))
    assert (copy["drawn"], len(copy["examples"]), copy["project"]) == (1, 1, cat["project"])
    assert search("café cup", project=cat["project"])["id"] == copy["id"]
    refusal = client.patch(f"concepts/{copy['id']}", json={"name": "CAT"})
    assert "already has a class" in refusal.json()["detail"]

    client.delete(f"concepts/{cat['id']}")
    assert search("cat", project=cat["project"])["id"] != cat["id"]
    project = ok(client.post(f"projects/{cat['project']}/undo"))["project"]
    assert [one["name"] for one in project["concepts"]] == ["cat", "Café cup", "cat 2"]

    ok(client.delete("projects/1"))
    assert client.get(cup).status_code == 404
    assert [path.name for path in collection.path.glob("page/files/[!.]*")] == ["3-2"]
    assert listed(client, "best", copy["id"])


def test_saying_that_a_thing_is_there_never_makes_an_empty_picture(connect, collection, scenes):
    client, key = connect(), next(collection.items()).key
    path = begin(client, scenes.images[0])
    outside = client.put(f"{path}/boxes/{key}", json={"boxes": [[900, 900, 950, 950]]})
    assert (outside.status_code, listed(client, "marked")) == (400, [])
    edit = {"concept": 1, "key": key, "after": {"present": True, "finished": True}}
    ok(client.post("projects/1/labels", json={"edits": [edit]}))
    (hit,) = listed(client, "marked")
    assert (hit["mark"], hit["state"]) == ("right", "proposed")


def test_a_no_to_a_finished_picture_is_saved_whole_or_refused(connect, collection, scenes):
    def refused(key, before, after):
        edit = {"concept": 1, "key": key, "before": before, "after": after}
        return ok(client.post("projects/1/labels", json={"edits": [edit]}))["refused"]

    client = connect()
    begin(client, scenes.images[0])
    first, second = (hit.key for hit in [*collection.items()][:2])
    box, other = [5, 2, 30, 40], [50, 50, 90, 90]
    seen = {"boxes": [box], "finished": True}
    no = {"rejected": [box], "finished": True}
    assert not refused(first, {}, seen | {"boxes": [box, other]})  # by another tab
    assert refused(first, seen, no)
    assert not refused(second, {}, seen | {"rejected": [other]})
    assert not refused(second, seen, no)
    marked = [(hit["mark"], hit["boxes"]) for hit in listed(client, "marked")]
    assert marked == [("wrong", []), ("right", [box, other])]
