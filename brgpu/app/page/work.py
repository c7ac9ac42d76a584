"""A project's labels and proposals, laid on the pictures that the index holds today."""

import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Literal

import brgpu
from brgpu.app.page.labels import SAME_THING, Box, Label, Proposal, iou
from brgpu.app.page.notes import Class, Project, read_labels, read_project, read_proposals

#: How far a picture is for a class. "proposed" is anything between the other two.
State = Literal["unseen", "proposed", "finished"]

_NO_LABEL = Label()
_NO_PROPOSAL = Proposal()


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
        if missing := [key for key in new if key not in current]:
            self._edited |= {key: hit.key for key, hit in self._index.edited(missing).items()}
        self._current |= {key: current.get(key) for key in new}

    def current(self, key: str) -> str | None:
        """The key that the index has for the same picture, if its file is there."""
        return self._current[key]

    def edited(self, key: str) -> str | None:
        """The key of the picture that an edit made of this one, if there was an edit."""
        return self._edited.get(key)


class ClassWork:
    """One class's labels and proposals. Those of missing files are neither shown nor counted.

    An edited picture inherits the label of its earlier self, flagged as `edited`. Where one picture
    has labels under several keys, the latest holds, but a bare "it is there" never hides boxes.

    Attributes:
        labels, proposals: By today's keys. The latest label is last.
        boxed_as: For each of `labels`, the keys that the picture's boxes have been saved under.
        taught: The labels to learn a ranking from, by the keys of the pictures that were seen.
            A missing file still teaches.
    """

    def __init__(self, saved: dict[str, Label], proposals: dict[str, Proposal], keys: Keys) -> None:
        keys.look_up(saved)
        self.proposals = proposals
        self.boxed_as: defaultdict[str, list[str]] = defaultdict(list)
        self.taught: dict[str, Label] = {}
        inherited = [key for key in saved if keys.edited(key)]
        holds: dict[str, str] = {}  # from today's key to the saved one
        for key in [*inherited, *(key for key in saved if not keys.edited(key))]:
            if not (today := keys.current(key) or keys.edited(key)):
                self.taught[key] = saved[key]
                continue
            if saved[key].boxes:
                self.boxed_as[today].append(key)
            if not (today in holds and saved[holds[today]].boxes and saved[key].is_only_present):
                holds.pop(today, None)
                holds[today] = key
        self.taught |= {key: saved[key] for key in holds.values()}
        self.labels = {
            today: _inherited(saved[key]) if keys.edited(key) else saved[key]
            for today, key in holds.items()
        }

    def label(self, key: str) -> Label:
        """Return a picture's label, which may say nothing."""
        return self.labels.get(key) or self.taught.get(key, _NO_LABEL)

    def covers(self, key: str, box: Box) -> bool:
        """Whether a person has answered a box, or the detector proposes one on the same thing."""
        is_proposed = any(iou(box, other) >= SAME_THING for other in self.proposal(key).boxes)
        return is_proposed or self.label(key).answers(box)

    def proposal(self, key: str) -> Proposal:
        """Return the detector's boxes in a picture that still await an answer."""
        proposal = self.proposals.get(key, _NO_PROPOSAL)
        return proposal.unanswered(self.labels[key]) if key in self.labels else proposal

    def state(self, key: str) -> State:
        """Return how far a picture is."""
        label = self.label(key)
        if label.is_settled:
            return "finished"
        return "proposed" if label.mark or self.proposal(key).boxes else "unseen"

    @cached_property
    def marked(self) -> list[str]:
        """The keys with a mark, the latest first."""
        return [key for key, label in reversed(self.labels.items()) if label.mark]

    @cached_property
    def boxed(self) -> list[str]:
        """The keys with a person's boxes, the latest first."""
        return [key for key in self.marked if self.labels[key].boxes]

    @cached_property
    def edited(self) -> set[str]:
        """The keys whose labels need a look."""
        return {key for key, label in self.labels.items() if label.edited}

    @cached_property
    def proposed(self) -> set[str]:
        """The keys with a detector's boxes that await an answer."""
        answered = (k for k in self.labels if k in self.proposals and not self.proposal(k).boxes)
        return self.proposals.keys() - answered


def _inherited(label: Label) -> Label:
    """A label, as it stands for a picture whose pixels have changed. Rejected boxes say nothing."""
    return replace(label, rejected=(), edited=label.mark is not None)


class Work:
    """A project as of one revision of the notes and one commit of the index.

    Attributes:
        of: Each class's work, by its id.
    """

    def __init__(self, project: Project, of: dict[int, ClassWork], commit: int) -> None:
        self.project = project
        self.of = of
        self.commit = commit

    @cached_property
    def dataset_classes(self) -> list[Class]:
        """The classes that have a box. The others are only searches."""
        classes = self.project.classes.values()
        return [one for one in classes if self.of[one.id].boxed or self.of[one.id].proposed]

    @cached_property
    def finished(self) -> set[str]:
        """The keys that are finished for all of `dataset_classes`."""
        settled = [
            {key for key, label in self.of[one.id].labels.items() if label.is_settled}
            for one in self.dataset_classes
        ]
        return set.intersection(*settled) if settled else set()

    @cached_property
    def unfinished(self) -> set[str]:
        """The keys that have a box of any kind, and are not `finished`."""
        keys: set[str] = set()
        for work in self.of.values():
            keys.update(work.boxed, work.proposed)
        return keys - self.finished

    def count_to_check(self, concept: int) -> int:
        """Return the length of `to_check`, without sorting it."""
        return len(self.unfinished) + len(self.of[concept].edited - self.unfinished)

    def to_check(self, concept: int) -> list[str]:
        """Return the keys that need a look, then those a person began, then the detector's best."""

        def order(key: str) -> tuple[bool, bool, float, str]:
            works = self.of.values()
            is_edited = any(key in work.edited for work in works)
            is_begun = any(work.label(key).boxes for work in works)
            scores = (work.proposals[key].scores[0] for work in works if key in work.proposed)
            return not is_edited, not is_begun, -max(scores, default=0), key

        return sorted(self.unfinished | self.of[concept].edited, key=order)


class WorkReader:
    """Reads projects' work for one commit of the index, and again only what has changed."""

    def __init__(self, index: brgpu.Index, commit: int) -> None:
        self._commit = commit
        self._keys = Keys(index)
        self._lock = threading.Lock()
        self._latest: dict[int, Work] = {}
        self._proposals: dict[int, tuple[dict[str, Proposal], int]] = {}

    def read(self, db: sqlite3.Connection, number: int) -> Work:
        """Return a project's work, as the transaction sees it before any change of its own."""
        project = read_project(db, number)
        with self._lock:
            latest = self._latest.get(number)
            if latest is None or latest.project != project:
                of = {
                    concept: ClassWork(
                        read_labels(db, concept), self._read(db, concept), self._keys
                    )
                    for concept in project.classes
                }
                latest = self._latest[number] = Work(project, of, self._commit)
            return latest

    def _read(self, db: sqlite3.Connection, concept: int) -> dict[str, Proposal]:
        """Return a class's proposals by today's keys. There may be one for every picture."""
        proposals, newest = self._proposals.get(concept, ({}, 0))
        news, newest = read_proposals(db, concept, newest)
        if news:
            self._keys.look_up(news)
            proposals = dict(proposals)  # an earlier `Work` may still be in use
            for key, proposal in news.items():
                if (today := self._keys.current(key)) and proposal.boxes:
                    proposals[today] = proposal
                elif today:
                    proposals.pop(today, None)
        self._proposals[concept] = proposals, newest
        return proposals
