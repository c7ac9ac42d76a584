"""Two clients do random things to one project, and the page must always agree with a plain model.

Each client edits the labels that it last saw, which the other may have changed since. The model
shares no code with the page. Its history is a list of copies, and no two of its boxes overlap.
"""

import csv
import io
import json
import os
import random
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import brgpu
from brgpu.app.page import tasks
from brgpu.app.page.jobs import Order
from brgpu.app.page.session import Session
from tests.page.helpers import begin, client_for, listed, ok, unzipped

STEPS = 70
CLASSES = (1, 2)
BOXES = [(x, y, x + 50, y + 50) for x in (10, 100) for y in (10, 100)]


@dataclass
class Said:
    """What a person has said of one class in one picture."""

    yes: set = field(default_factory=set)
    no: set = field(default_factory=set)
    present: bool = False
    finished: bool = False

    @property
    def mark(self):
        if self.finished and not self.yes:
            return "wrong"
        return "right" if self.yes or self.present else None

    def as_json(self):
        flags = {"present": self.present, "finished": self.finished}
        return {"boxes": sorted(self.yes), "rejected": sorted(self.no)} | flags

    def judged(self, box, is_right):
        """A first or a last box says nothing of whether there are more."""
        yes = self.yes | {box} if is_right else self.yes - {box}
        no = self.no - {box} if is_right else self.no | {box}
        return Said(yes, no, self.present, self.finished and bool(yes) == bool(self.yes))

    def marked(self, mark):
        if mark == "wrong":
            return Said(set(), self.no | self.yes, False, True)
        return Said(self.yes, self.no, mark == "right", self.finished and bool(self.yes))

    def looks_like(self, other):
        """But for rejected boxes, which do not show."""
        return (self.yes, self.present, self.finished) == (other.yes, other.present, other.finished)


class World:
    def __init__(self, index, scenes, seed, monkeypatch):
        self.index = index
        self.rng = random.Random(seed)
        self.monkeypatch = monkeypatch
        self.files = {hit.key: Path(hit).name for hit in index.items()}
        self.restart()
        begin(self.clients[0], scenes.images[0], "cup")
        begin(self.clients[0], scenes.images[1], "cat", project=1)
        said = {(concept, key): Said() for concept in CLASSES for key in self.files}
        self.history = [{"said": said, "names": {1: "cup", 2: "cat"}}]
        self.place = 0
        self.proposed = {pair: set() for pair in said}
        self.seen = [deepcopy(said), deepcopy(said)]

    @property
    def said(self):
        return self.history[self.place]["said"]

    @property
    def names(self):
        return self.history[self.place]["names"]

    def record(self, said=None, names=None):
        state = {"said": self.said | (said or {}), "names": self.names | (names or {})}
        if state != self.history[self.place]:
            self.history[self.place + 1 :] = [state]
            self.place += 1

    def waiting(self, pair, said=None):
        said = (said or self.said)[pair]
        return set() if said.finished else self.proposed[pair] - said.yes - said.no

    def pair(self):
        return self.rng.choice(CLASSES), self.rng.choice([*self.files])

    # What a client does

    def send(self, who, wishes, outcomes):
        """Send edits of one picture. `outcomes` is what they should make, or None if refused."""
        edits = [
            {"concept": c, "key": key, "before": self.seen[who][c, key].as_json()}
            | {"after": after.as_json()}
            for (c, key), after in wishes.items()
        ]
        news = ok(self.clients[who].post("projects/1/labels", json={"edits": edits}))
        assert bool(news["refused"]) == (outcomes is None)
        self.record(outcomes)
        self.seen[who] |= {(c, edits[0]["key"]): self.said[c, edits[0]["key"]] for c in CLASSES}

    def judge_box(self, who):
        pair = self.pair()
        box = self.rng.choice(BOXES)
        is_right = self.rng.random() < 0.7
        seen, now = self.seen[who][pair], self.said[pair]
        wish = seen.judged(box, is_right)
        if wish == seen:
            return
        overrules_box = box in (now.no - seen.no if is_right else now.yes - seen.yes)
        overrules_none = now.mark == "wrong" != seen.mark and wish.mark == "right"
        reopens_blindly = wish.finished != seen.finished and not now.looks_like(seen)
        is_refused = now != wish and (overrules_box or overrules_none or reopens_blindly)
        outcome = wish if now == wish else now.judged(box, is_right)
        self.send(who, {pair: wish}, None if is_refused else {pair: outcome})

    def finish(self, who):
        """Say that the boxes shown are all there are, of both classes."""
        _, key = self.pair()
        wishes = {}
        outcomes = {}
        for pair in ((concept, key) for concept in CLASSES):
            seen, now = self.seen[who][pair], self.said[pair]
            boxes = seen.yes | self.waiting(pair, self.seen[who])
            if not seen.finished and (boxes or not seen.present):
                wishes[pair] = wish = Said(boxes, seen.no, seen.present, True)
                is_blind = not now.looks_like(seen) or bool(boxes & now.no)
                outcome = Said(boxes, now.no, now.present, True)
                outcomes[pair] = wish if now == wish else None if is_blind else outcome
        if wishes:
            self.send(who, wishes, None if None in outcomes.values() else outcomes)

    def mark(self, who):
        concept, key = pair = self.pair()
        mark = self.rng.choice(["right", "wrong", None])
        ok(self.clients[who].post(f"concepts/{concept}/marks?view=marked", json={key: mark}))
        self.record({pair: self.said[pair].marked(mark)})

    def rename(self, who):
        concept = self.rng.choice(CLASSES)
        name = f"thing {self.rng.random()}"
        ok(self.clients[who].patch(f"concepts/{concept}", json={"name": name}))
        self.record(names={concept: name})

    def travel(self, who):
        direction = self.rng.choice(["undo", "undo", "redo"])
        way = -1 if direction == "undo" else 1
        for _ in range(self.rng.randint(1, 3)):
            if not 0 <= self.place + way < len(self.history):
                break
            step = ok(self.clients[who].get("projects/1"))[direction]["id"]
            ok(self.clients[who].post(f"projects/1/{direction}", json={"step": step}))
            self.place += way
            late = self.clients[1 - who].post(f"projects/1/{direction}", json={"step": step})
            assert late.status_code == 409
        if self.place == len(self.history) - 1:
            assert ok(self.clients[who].get("projects/1"))["redo"] is None

    def reload(self, who):
        self.seen[who] = dict(self.said)

    def restart(self, who=None):
        """Each client has a server of its own, so they share only the notes."""
        self.clients = [client_for(self.index) for _ in range(2)]

    def job(self, who):
        """Run the worker's task with a detector that guesses, while people work on."""
        names = [*self.names.values()]

        def stream(hits, skip):
            for hit in hits:
                self.rng.choice([self.judge_box, self.finish, self.mark])(self.rng.randrange(2))
                found = self.rng.sample([(c, box) for c in CLASSES for box in BOXES], 2)
                boxes = torch.tensor([box for _, box in found]).float()
                labels = [names[concept - 1] for concept, _ in found]
                yield brgpu.Detections(boxes, torch.tensor([0.9, 0.8]), labels, 0, boxes[:, 0], hit)
                for concept in CLASSES:
                    self.proposed[concept, hit.key] = {box for c, box in found if c == concept}

        detector = type("Guesser", (), {"classes": names, "stream": staticmethod(stream)})
        self.monkeypatch.setattr(tasks, "load_detector", lambda *_: (detector, CLASSES))
        order = Order(kind="detect", project=1, concept=1, index="", notes="", device="cpu")
        tasks.detect(Session(self.index, self.index.path / "page"), order)

    # What must hold

    def boxes(self, pair):
        return self.said[pair].yes | self.waiting(pair)

    def dataset(self):
        """Its classes, its finished pictures, and its other pictures with boxes."""
        classes = [c for c in CLASSES if any(self.boxes((c, key)) for key in self.files)]
        finished = {k for k in self.files if all(self.said[c, k].finished for c in classes)}
        boxed = {key for key in self.files if any(self.boxes((c, key)) for c in classes)}
        return classes, finished if classes else set(), boxed - finished

    def check_counts(self, client):
        classes, finished, unfinished = self.dataset()
        project = ok(client.get("projects/1"))
        assert (project["finished"], project["unfinished"]) == (len(finished), len(unfinished))
        assert project["boxes"] == sum(len(self.said[c, k].yes) for c in classes for k in finished)
        for one in project["concepts"]:
            said = [self.said[one["id"], key] for key in self.files]
            marks = [label.mark for label in said]
            assert (one["right"], one["wrong"]) == (marks.count("right"), marks.count("wrong"))
            assert one["drawn"] == sum(len(label.yes) for label in said)
            assert (one["name"], one["to_check"]) == (self.names[one["id"]], len(unfinished))

    def check_views(self, client, concept):
        said = {key: self.said[concept, key] for key in self.files}
        expected = {
            "marked": {key for key in said if said[key].mark},
            "boxed": {key for key in said if said[key].yes},
            "found": self.dataset()[2],
            "best": {key for key in said if said[key].mark != "wrong"},
        }
        for view, keys in expected.items():
            hits = listed(client, view, concept)
            assert sorted(hit["key"] for hit in hits) == sorted(keys)
            for hit in hits:
                own = said[hit["key"]]
                waiting = self.waiting((concept, hit["key"]))
                state = "proposed" if own.mark or waiting else "unseen"
                assert hit["state"] == ("finished" if own.finished else state)
                assert hit["mark"] == own.mark
                assert set(map(tuple, hit["boxes"] or ())) == (own.yes or waiting)
        table = client.get(f"concepts/{concept}/export/csv?view=marked").text
        marks = {Path(r["path"]).name: r["mark"] for r in csv.DictReader(io.StringIO(table))}
        assert marks == {self.files[key]: said[key].mark for key in expected["marked"]}

    def check_export(self, client, checked):
        classes, finished, unfinished = self.dataset()
        keys = finished if checked else finished | unfinished
        expected = {
            self.files[key]: {(self.names[c], box) for c in classes for box in self.boxes((c, key))}
            for key in keys
        }
        response = client.get("concepts/1/export/coco", params={"checked": checked, "val": 0})
        if not any(expected.values()):
            assert response.status_code == 400
            return
        coco = json.loads(unzipped(response.content)["annotations.json"])
        names = {one["id"]: one["name"] for one in coco["categories"]}
        files = {one["id"]: one["file_name"] for one in coco["images"]}
        exported = {file: set() for file in files.values()}
        for one in coco["annotations"]:
            x, y, width, height = one["bbox"]
            box = (x, y, x + width, y + height)
            exported[files[one["image_id"]]].add((names[one["category_id"]], box))
        assert exported == expected

    def step(self):
        weights = {self.judge_box: 12, self.finish: 4, self.mark: 4, self.travel: 4}
        weights |= {self.reload: 2, self.rename: 1, self.restart: 1, self.job: 1}
        (action,) = self.rng.choices([*weights], weights.values())
        action(self.rng.randrange(2))
        client = self.rng.choice(self.clients)
        self.check_counts(client)
        self.check_views(client, self.rng.choice(CLASSES))
        self.check_export(client, self.rng.random() < 0.5)


@pytest.mark.parametrize("seed", range(int(os.environ.get("BRGPU_TEST_SEEDS", "1"))))
def test_counts_views_and_exports_agree_with_a_model(seed, scenes, encoder, tmp_path, monkeypatch):
    index = brgpu.Index.build(scenes.images[2:6], tmp_path / "index", encoder=encoder)
    world = World(index, scenes, seed, monkeypatch)
    for _ in range(STEPS):
        world.step()
