"""A label: all that a person has said of one class in one picture."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

#: x0, y0, x1, y1 in pixels of the upright original.
Box = tuple[float, float, float, float]
#: Where some seconds of a video start and end.
Span = tuple[float, float]
Mark = Literal["right", "wrong"]

#: The IoU from which a box is on the same thing as an accepted one. `labels.js` has both values.
SAME_THING = 0.5
#: The IoU from which a box is as bad as a rejected one.
SAME_BOX = 0.8


def iou(a: Box, b: Box) -> float:
    """Return the intersection over union of one pair, for which a tensor would be too slow."""
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (areas - width * height)


def as_boxes(rows: Iterable[Iterable[float]]) -> tuple[Box, ...]:
    """Return boxes as tuples, each once."""
    return tuple(dict.fromkeys((x0, y0, x1, y1) for x0, y0, x1, y1 in rows))


@dataclass(frozen=True)
class Label:
    """A person's word on one class in one picture. The default says nothing.

    Attributes:
        boxes: Those that the person drew or accepted.
        rejected: Boxes that are not the thing.
        present: Whether the person said that the thing is there, without saying where.
        finished: Whether `boxes` are all that there are. Without any, the thing is absent.
        edited: Whether the picture's pixels have changed since, so that the label needs a look.
        span: In a video, the seconds that the mark covers.
    """

    boxes: tuple[Box, ...] = ()
    rejected: tuple[Box, ...] = ()
    present: bool = False
    finished: bool = False
    edited: bool = False
    span: Span | None = None

    @property
    def mark(self) -> Mark | None:
        """Whether the picture shows the thing, if that is known."""
        if self.boxes:
            return "right"
        if self.finished:
            return "wrong"
        return "right" if self.present else None

    @property
    def is_settled(self) -> bool:
        """Whether it is finished for the picture as that is now."""
        return self.finished and not self.edited

    @property
    def is_only_present(self) -> bool:
        """Whether it says that the thing is there, and nothing of where."""
        return self.mark == "right" and not self.boxes

    def answers(self, box: Box) -> bool:
        """Whether there is no need to ask the person about a box."""
        return (
            self.is_settled
            or any(iou(box, accepted) >= SAME_THING for accepted in self.boxes)
            or any(iou(box, rejected) >= SAME_BOX for rejected in self.rejected)
        )

    def marked(self, mark: Mark | None, span: Span | None = None) -> "Label":
        """Return it with another mark. "wrong" rejects its boxes; the others leave them."""
        if mark == "wrong":
            return Label(rejected=as_boxes(self.rejected + self.boxes), finished=True, span=span)
        if self.boxes:
            return replace(self, present=mark == "right", span=span or self.span)
        return Label(rejected=self.rejected, present=mark == "right", span=span)

    def with_boxes(self, boxes: Iterable[Box] | None, span: Span | None = None) -> "Label":
        """Return it finished with these boxes or, for None, with its boxes taken back."""
        if boxes is None:
            return replace(self, boxes=(), finished=False) if self.boxes else self
        accepted = as_boxes(boxes)
        rejected = tuple(box for box in self.rejected if box not in accepted)
        return Label(accepted, rejected, present=bool(accepted), finished=True, span=span)

    def to_json(self) -> str:
        """Return it as the notes store it."""
        return json.dumps({name: value for name, value in vars(self).items() if value})

    @classmethod
    def from_json(cls, text: str) -> "Label":
        """The inverse of `to_json`."""
        fields = json.loads(text)
        for name in ("boxes", "rejected"):
            fields[name] = as_boxes(fields.get(name, ()))
        if "span" in fields:
            fields["span"] = tuple(fields["span"])
        return cls(**fields)


class Proposal(NamedTuple):
    """A detector's boxes of one class in one picture, the best first."""

    boxes: tuple[Box, ...] = ()
    scores: tuple[float, ...] = ()

    def unanswered(self, label: Label) -> "Proposal":
        """Return the part that a person has yet to accept or reject."""
        rows = [row for row, box in enumerate(self.boxes) if not label.answers(box)]
        return Proposal(tuple(self.boxes[i] for i in rows), tuple(self.scores[i] for i in rows))


class Edit(NamedTuple):
    """A change of one label: what the person saw, and what they made of it."""

    concept: int
    key: str
    before: Label
    after: Label


def _verdicts(label: Label) -> dict[Box, bool]:
    return dict.fromkeys(label.rejected, False) | dict.fromkeys(label.boxes, True)


def _flags(label: Label) -> tuple[bool, bool, bool]:
    return label.present, label.finished, label.edited


def merge(before: Label, after: Label, current: Label) -> Label | None:
    """Make the change from `before` to `after` in `current`, which another tab may have changed.

    Returns:
        The label with the work of both, or None if the change would overrule something that its
        maker has not seen. Making a change twice is the same as making it once.

    >>> mine, theirs = Label(boxes=((0, 0, 4, 4),)), Label(boxes=((5, 5, 9, 9),))
    >>> merge(Label(), mine, theirs).boxes
    ((5, 5, 9, 9), (0, 0, 4, 4))
    >>> merge(Label(), Label(finished=True), theirs) is None
    True
    """
    if current in (before, after):
        return after
    if current.mark == "wrong" != before.mark and after.mark == "right":
        return None
    judges_whole_picture = (
        after.finished != before.finished
        or after.edited != before.edited
        or after.mark == "wrong" != before.mark
    )
    has_news = _flags(current) != _flags(before) or set(current.boxes) != set(before.boxes)
    if judges_whole_picture and has_news:
        return None

    seen, wanted, verdicts = map(_verdicts, (before, after, current))
    for box in seen | wanted:
        if seen.get(box) == wanted.get(box):
            continue
        if box not in wanted and verdicts.get(box) == seen[box]:
            del verdicts[box]
        elif box in wanted and verdicts.get(box) in (None, seen.get(box), wanted[box]):
            verdicts[box] = wanted[box]
        else:
            return None
    whole = after if judges_whole_picture else current
    boxes = tuple(box for box, accepted in verdicts.items() if accepted)
    lost_its_boxes = bool(whole.boxes) and not boxes  # nobody has said that the thing is absent
    return replace(
        whole,
        boxes=boxes,
        rejected=tuple(box for box, accepted in verdicts.items() if not accepted),
        present=after.present if after.present != before.present else current.present,
        finished=whole.finished and not lost_its_boxes,
        span=after.span or current.span,
    )


def counted(number: int, thing: str) -> str:
    """Return "1 box" or "2 boxes"."""
    ending = "" if number == 1 else "es" if thing.endswith("x") else "s"
    return f"{number:,} {thing}{ending}"


def describe(edits: Iterable[Edit]) -> str:
    """Say in a few words what some edits did.

    >>> describe([Edit(1, "a", Label(), Label(boxes=((0, 0, 4, 4),), finished=True))])
    'accepted 1 box, finished 1 picture'
    """
    boxes: Counter[str] = Counter()
    pictures: dict[str, str] = {}
    for _, key, before, after in edits:
        added = len(set(after.boxes) - set(before.boxes))
        gone = len(set(before.boxes) - set(after.boxes))
        moved = min(added, gone)
        boxes["accepted"] += added - moved
        boxes["moved"] += moved
        boxes["removed"] += gone - moved
        boxes["rejected"] += len(set(after.rejected) - set(before.rejected) - set(before.boxes))
        if after.is_settled and not before.is_settled and after.boxes:
            pictures[key] = "finished"
        elif after.mark == "wrong" and (before.mark != "wrong" or before.edited):
            pictures.setdefault(key, "said no to")
        elif after.present and (before.edited or not before.present) and not (added or gone):
            pictures.setdefault(key, "said yes to")
    parts = [f"{verb} {counted(number, 'box')}" for verb, number in boxes.items() if number]
    by_verb = Counter(pictures.values())
    parts += [f"{verb} {counted(number, 'picture')}" for verb, number in by_verb.items()]
    return ", ".join(parts) or "took an answer back"
