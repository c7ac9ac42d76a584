"""A project's dataset and its detector."""

import os

import torch

import brgpu
from brgpu.app.page.classes import free_name
from brgpu.app.page.labels import Box
from brgpu.app.page.notes import Project
from brgpu.app.page.session import Session
from brgpu.app.page.work import Work
from brgpu.datasets.entry import Entry
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import image_size

#: The entry of a detector's `origin` that gives the id of each of its classes in the notes.
CLASS_IDS = "page_classes"


def dataset(
    index: brgpu.Index, work: Work, *, unfinished_too: bool = False, copies: bool = False
) -> brgpu.Dataset:
    """Return the pictures that are finished for every class, the empty ones included.

    Args:
        unfinished_too: Add the others that have a box, with the detector's boxes and their scores.
            A picture that needs a look after an edit is still left out.
        copies: Give every file that shows a picture.
    """
    keys = set(work.finished)
    if unfinished_too:
        edited = (work.of[one.id].edited for one in work.dataset_classes)
        keys |= work.unfinished.difference(*edited)
    hits = sorted(index.find(keys, copies=copies), key=lambda hit: hit.id)
    entries = [entry for hit in hits if (entry := _entry(hit, work))]
    names = [one.name for one in work.dataset_classes]
    ids: dict[str, int | str] = {name: number for number, name in enumerate(names, 1)}
    data = brgpu.Dataset.from_entries(entries, names, ids)
    if not any(data.counts().values()):
        raise BrgpuError(
            "No picture with a box is finished for every class yet; finish some under To check."
            if work.unfinished
            else "There are no boxes yet."
        )
    return data


def _entry(hit: brgpu.Hit, work: Work) -> Entry | None:
    """Return a picture with its boxes, or None if it cannot be read and no person has boxed it."""
    boxes: list[Box] = []
    names: list[str] = []
    scores: list[float] = []
    drawn = 0
    for one in work.dataset_classes:
        accepted = work.of[one.id].label(hit.key).boxes
        proposal = work.of[one.id].proposal(hit.key)
        boxes += [*accepted, *proposal.boxes]
        names += [one.name] * (len(accepted) + len(proposal.boxes))
        scores += [*[1.0] * len(accepted), *proposal.scores]
        drawn += len(accepted)
    try:
        image = hit if hit.time is not None else os.fspath(hit)
        size = image_size(image)
    except ImageError as error:
        if drawn:
            raise BrgpuError(
                f"You drew boxes on {error}. Put the file back, or run brgpu index again."
            ) from error
        return None
    corners = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    ignore = [False] * len(boxes)
    return Entry(image, size, corners, names, ignore, scores=scores if drawn < len(boxes) else [])


def load_detector(session: Session, project: Project) -> tuple[brgpu.Detector, list[int]]:
    """Return a project's detector, with today's names for its classes, and those classes' ids."""
    if not (path := session.notes.detector_file(project.id)).exists():
        raise BrgpuError("There is no detector yet; finish some pictures, and train one.")
    detector = brgpu.Detector.load(path, device=session.index.device)
    # In format versions 1 and 2 a detector had one class, whose id its project now has.
    ids: list[int] = detector.origin.get(CLASS_IDS, [project.id])
    taken = [one.name for one in project.classes.values()]
    names = {}
    for concept, old_name in zip(ids, detector.classes, strict=True):
        one = project.classes.get(concept)
        names[old_name] = one.name if one else free_name(old_name, taken)
        taken.append(names[old_name])
    numbers = detector.origin.get("category_ids", {})
    renumbered = {new: numbers[old] for old, new in names.items() if old in numbers}
    origin = detector.origin | {"category_ids": renumbered}
    renamed = brgpu.Detector(
        [*names.values()], detector.features, detector.ranking, origin, detector.seen
    )
    return renamed, ids
