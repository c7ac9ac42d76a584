"""A concept's marks and boxes, laid on the pictures that the index holds today."""

from collections import defaultdict
from collections.abc import Iterable

import brgpu
from brgpu.app.page.notes import BoxSummary, Project


class Keys:
    """What became of the keys in the notes, as of one commit of the index."""

    def __init__(self, index: brgpu.Index) -> None:
        self._index = index
        self._current: dict[str, str | None] = {}
        self._edited: dict[str, str] = {}

    def look_up(self, keys: Iterable[str]) -> None:
        """Ask the index about the keys that are new here."""
        if not (new := [key for key in keys if key not in self._current]):
            return
        found = self._index.snapshot().items.find(new, hidden=False, copies=False)
        current = {key: hit.key for key, hit in found}
        edited = self._index.edited(key for key in new if key not in current)
        self._edited |= {key: hit.key for key, hit in edited.items()}
        self._current |= {key: current.get(key) for key in new}

    def current(self, key: str) -> str | None:
        """The key that the index has for the same picture, if its file is there."""
        return self._current[key]

    def edited(self, key: str) -> str | None:
        """The key of the picture that an edit made of this one, if there was an edit."""
        return self._edited.get(key)


class Work:
    """The marks and boxes of the pictures that are there. Those of missing files are left out.

    An edited picture inherits the work on its earlier self. That work needs a look: until a person
    has marked or boxed the picture again, no detector learns from it and no export holds it.

    Attributes:
        marks: From keys to "right" or "wrong", the latest last.
        boxes: From keys to what is drawn there: the likeliest proposals first.
        earlier: From the key of each edited picture to the noted keys that it had before.
        changed: The keys whose inherited work needs a look.
    """

    def __init__(self, project: Project, boxes: list[BoxSummary], keys: Keys) -> None:
        self.earlier: defaultdict[str, set[str]] = defaultdict(set)
        for key in (*project.marks, *(summary.key for summary in boxes)):
            if edited := keys.edited(key):
                self.earlier[edited].add(key)
        self.changed: set[str] = set()
        self.marks: dict[str, str] = {}
        for key, relevance in project.marks.items():
            if keys.current(key) == key:
                self.marks[key] = relevance
            elif (edited := keys.edited(key)) and edited not in project.marks:
                self.marks[edited] = relevance
                self.changed.add(edited)
        self.boxes = {
            summary.key: summary for summary in boxes if keys.current(summary.key) == summary.key
        }
        checked = {key for key, summary in self.boxes.items() if summary.checked}
        settled = checked | set(project.marked("wrong"))
        for summary in boxes:
            if summary.checked and (edited := keys.edited(summary.key)) and edited not in settled:
                self.boxes[edited] = summary
                self.changed.add(edited)

    def marked(self, relevance: str) -> list[str]:
        """The keys that are marked "right", or those marked "wrong"."""
        return [key for key, mark in self.marks.items() if mark == relevance]

    def boxed(self) -> list[str]:
        """The keys with a person's boxes."""
        return [key for key, summary in self.boxes.items() if summary.checked]

    def to_check(self) -> list[str]:
        """The keys that need a look, and then those with a detector's boxes."""
        proposed = [key for key, summary in self.boxes.items() if not summary.checked]
        return list(dict.fromkeys([*sorted(self.changed), *proposed]))

    def counts(self) -> dict[str, int]:
        """The numbers that the page shows. `drawn` counts the boxes that training would use."""
        usable = [key for key in self.boxed() if key not in self.changed]
        return {
            "right": len(self.marked("right")),
            "wrong": len(self.marked("wrong")),
            "drawn": sum(self.boxes[key].boxes for key in usable),
            "to_check": len(self.to_check()),
            "changed": len(self.changed),
        }
