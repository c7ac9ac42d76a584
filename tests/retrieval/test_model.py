"""Random changes to a collection, checked against a plain model of what each name means."""

import os
import random
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from brgpu.retrieval.ingest import update
from brgpu.retrieval.store import folder, shards
from tests.helpers import add_comment, write_video
from tests.page.helpers import client_for, listed, ok

STEPS = 60
NAMES = [f"{album}/{number}" for album in "ab" for number in range(5)]


class Killed(BaseException):
    """Ends a run with no chance to commit or clean up, at any of its writes."""


@dataclass
class File:
    picture: int
    id: int | None = None  # what the index must call it, where the model knows


class Collection:
    """The files, what a person has said about their pictures, and every name ever given out."""

    def __init__(self, root, encoder, seed, monkeypatch):
        self.root, self.encoder, self.monkeypatch = root, encoder, monkeypatch
        self.rng = random.Random(seed)
        self.files: dict[Path, File] = {}
        self.made = 0
        self.picture_of_id, self.key_of_picture, self.vectors, self.held = {}, {}, {}, []
        self.marks, self.boxes = {}, {}
        for _ in range(4):
            self.add()
        self.index = self.build()
        self.client = client_for(self.index, root / "notes")
        ok(self.client.post("concepts", json={}))
        self.check()

    def draw(self, path):
        """A new picture. BMP files all have one size, and every file has one time."""
        self.made += 1
        noise = np.random.default_rng(self.made).integers(0, 255, (6, 8, 3), np.uint8)
        image = Image.fromarray(noise).resize((64, 48), Image.Resampling.BICUBIC)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".mp4":
            write_video(path, [np.array(image)] * 3)
        else:
            image.save(path)
        os.utime(path, (1e9, 1e9))
        self.files[path] = File(self.made)

    def any_file(self, suffix=None):
        choices = [path for path in self.files if suffix in (None, path.suffix)]
        return self.rng.choice(choices) if choices else None

    def any_name(self, suffix):
        return self.root / "photos" / (self.rng.choice(NAMES) + suffix)

    def forget_ids_of_copies(self, picture):
        """Copies cannot be told apart, so after a change either may have either's id."""
        for file in self.files.values():
            if file.picture == picture:
                file.id = None

    def add(self):
        """Where the name is taken, this is an edit of the pixels."""
        self.draw(self.any_name(self.rng.choice([".jpg", ".jpg", ".bmp", ".bmp", ".mp4"])))

    def edit(self):
        self.draw(self.any_file())

    def tag(self):
        if path := self.any_file(".jpg"):
            add_comment(path, str(self.rng.random()))

    def rename(self):
        """Perhaps over another file."""
        old = self.any_file()
        (new := self.any_name(old.suffix)).parent.mkdir(exist_ok=True)
        self.files[old.replace(new)] = self.files.pop(old)

    def swap(self):
        a = self.any_file()
        if (b := self.any_file(a.suffix)) != a:
            a.rename(self.root / "spare")
            b.rename(a)
            (self.root / "spare").rename(b)
            self.files[a], self.files[b] = self.files[b], self.files[a]

    def copy(self):
        old = self.any_file()
        if (new := self.any_name(old.suffix)) != old:
            new.parent.mkdir(exist_ok=True)
            shutil.copy2(old, new)
            self.files[new] = File(self.files[old].picture)

    def delete(self):
        if len(self.files) > 2:
            (path := self.any_file()).unlink()
            del self.files[path]

    def build(self, prune=False):
        places = self.root / "photos", self.root / "index"
        return brgpu.Index.build(*places, encoder=self.encoder, prune=prune, device="cpu")

    def kill(self):
        left = self.rng.randrange(8)

        def fatal(method):
            def call(*args):
                nonlocal left
                if (left := left - 1) < 0:
                    raise Killed
                return method(*args)

            return call

        with self.monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(update, "COMMIT_EVERY", 0)
            patch.setattr(folder.Writer, "commit", fatal(folder.Writer.commit))
            patch.setattr(shards.Column, "flush", fatal(shards.Column.flush))
            self.build(prune=self.rng.random() < 0.5)
        self.check_old_names()

    def label(self):
        hit = self.rng.choice(list(self.index.items()))
        picture = self.picture_of_id[hit.id]
        if self.rng.random() < 0.5:
            self.boxes[picture] = [[1, 2, 10 + picture % 40, 30]]
            self.marks[picture] = "right"
            ok(self.client.put(f"concepts/1/boxes/{hit.key}", json={"boxes": self.boxes[picture]}))
        else:
            self.marks[picture] = self.rng.choice(["right", "wrong"])
            ok(
                self.client.post(
                    "concepts/1/marks?view=marked", json={hit.key: self.marks[picture]}
                )
            )
            if self.marks[picture] == "wrong":  # which rejects its boxes
                self.boxes.pop(picture, None)

    def step(self):
        changes = [self.add, self.edit, self.tag, self.rename, self.swap, self.copy, self.delete]
        had_copies = self.copied()
        for change in self.rng.choices(changes, k=self.rng.randint(1, 4)):
            change()
            had_copies |= self.copied()
            self.check_old_names()
            if self.rng.random() < 0.15:
                self.kill()
                for file in self.files.values():  # a prune may have seen a file's absence
                    file.id = file.id if self.exists(file.id) else None
        for picture in had_copies:
            self.forget_ids_of_copies(picture)
        self.build(prune=self.rng.random() < 0.3)
        self.check()
        self.label()

    def exists(self, item):
        with suppress(brgpu.BrgpuError):
            return item is not None and len(self.index.vectors(item)) == 1
        return False

    def copied(self):
        """The pictures for which the files, or the index, have had more than one place."""
        on_disk = [file.picture for file in self.files.values()]
        indexed = list(self.picture_of_id.values())
        return {p for p in on_disk if on_disk.count(p) > 1 or indexed.count(p) > 1}

    def vector(self, path):
        picture = self.files[path].picture
        if picture not in self.vectors:
            fresh = self.root / f"alone-{picture}"
            alone = brgpu.Index.build(path, fresh, encoder=self.encoder, device="cpu")
            self.vectors[picture] = alone.vectors(0)
        return self.vectors[picture]

    def check_old_names(self):
        """Whatever state the index is in, an old id or hit means its picture, or is refused."""
        for hit in self.rng.sample(self.held, min(6, len(self.held))):
            picture = self.picture_of_id[hit.id]
            for name in (hit, hit.id):
                with suppress(brgpu.BrgpuError):
                    assert torch.allclose(
                        self.index.vectors(name), self.vectors[picture], atol=1e-4
                    )
            with suppress(brgpu.BrgpuError):
                assert not (path := Path(hit)).exists() or self.files[path].picture == picture

    def check(self):
        hits = list(self.index.items())
        assert sorted(Path(hit.path) for hit in hits) == sorted(self.files)
        for hit in hits:
            file = self.files[Path(hit.path)]
            assert file.id in (None, hit.id)
            file.id = hit.id
            assert self.picture_of_id.setdefault(hit.id, file.picture) == file.picture
            assert self.key_of_picture.setdefault(file.picture, hit.key) == hit.key
            assert torch.allclose(self.index.vectors(hit.id), self.vector(Path(hit)), atol=1e-4)
        self.held += hits
        present = {file.picture for file in self.files.values()}
        for picture, key in self.key_of_picture.items():
            found = [self.picture_of_id[hit.id] for hit in self.index.find(key)]
            assert found == [picture] * (picture in present)
        self.check_old_names()
        self.check_notes(present)

    def check_notes(self, present):
        for view, field, said in (("marked", "mark", self.marks), ("boxed", "boxes", self.boxes)):
            rows = listed(self.client, view)
            shown = {self.picture_of_id[row["id"]]: row for row in rows}
            assert shown.keys() >= said.keys() & present
            for picture, row in shown.items():
                # Anything but a person's word on this very picture is flagged as needing a look.
                assert row[field] == said[picture] if picture in said else row["changed"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("BRGPU_TEST_SEEDS", "3"))))
def test_every_id_key_and_mark_keeps_its_meaning(seed, encoder, tmp_path, monkeypatch):
    collection = Collection(tmp_path, encoder, seed, monkeypatch)
    for _ in range(STEPS):
        collection.step()
    assert collection.index.info()["items"] == len(collection.files)
