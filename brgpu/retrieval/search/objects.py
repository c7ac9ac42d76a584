"""From the pictures that a search found to the boxes in them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from brgpu.boxes import box_iou, nms_mask
from brgpu.detection.objects.regions import SAME_OBJECT
from brgpu.features.batches import chunks
from brgpu.indexing import take
from brgpu.kernels.region_scan import pack_regions
from brgpu.retrieval.evidence import Place
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.region_concept import TaughtRegions
from brgpu.retrieval.search.cascade import Score
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.regions import boxes_of, load_code

_SAME_BOX = 0.8  # the IoU from which a mark on one box holds for another
_BLOCK = 1024  # pictures


class MarkedBoxes:
    """The boxes that a person has judged to be `wrong`, or `right`, or either."""

    def __init__(self, taught: TaughtRegions | None, *, wrong: bool, right: bool) -> None:
        self._by_content: defaultdict[str, list[tuple[Place, Tensor]]] = defaultdict(list)
        if taught:
            marked = taught.keep(taught.boxed & torch.where(taught.right, right, wrong))
            for place, box in zip(marked.places, marked.boxes.cpu(), strict=True):
                if place:
                    self._by_content[place.content].append((place, box))

    def among(self, hits: Sequence[Hit], boxes: Tensor) -> Tensor:
        """Return (n, K) flags: which of the hits' (n, K, 4) boxes are marked."""
        flags = torch.zeros(boxes.shape[:2], dtype=torch.bool)
        for i, hit in enumerate(hits):
            known = self._by_content.get(hit.content, ())
            if marked := [box for place, box in known if place.covers(hit.time)]:
                flags[i] = box_iou(boxes[i], torch.stack(marked)).amax(1) >= _SAME_BOX
        return flags

    def flags(self, objects: Sequence[Hit], snapshot: Snapshot) -> list[bool]:
        """Whether each of some objects is marked."""
        if not self._by_content:
            return [False] * len(objects)
        boxes = torch.tensor([hit.box for hit in objects]) / sizes_of(objects, snapshot)
        return self.among(objects, boxes[:, None])[:, 0].tolist()


def sizes_of(hits: Sequence[Hit], snapshot: Snapshot) -> Tensor:
    """Return the (n, 4) width, height, width and height of pictures, which scale their boxes."""
    with snapshot.items.catalogue() as source:
        pictures = [source.picture(hit.id) for hit in hits]
    return torch.tensor([(one.width, one.height) * 2 for one in pictures]).view(-1, 4)


def _rows(hits: Sequence[Hit], snapshot: Snapshot) -> Tensor:
    return snapshot.items.rows([hit.id for hit in hits]).to(snapshot.device)


def _in_pixels(boxes: Tensor, sizes: Tensor) -> list[tuple[float, float, float, float]]:
    """(n, 4) shares of these (n, 4) sizes -> n boxes, to a tenth of a pixel."""
    return list(map(tuple, (boxes.double() * sizes).round(decimals=1).tolist()))


def all_objects(hits: Sequence[Hit], snapshot: Snapshot) -> list[Hit]:
    """Return a hit for each region of these pictures, with its objectness as its score."""
    objects = []
    for hit, size in zip(hits, sizes_of(hits, snapshot), strict=True):
        codes = snapshot.regions.codes(_rows([hit], snapshot))[0]
        count = 1 + int((codes[1:] != codes[0]).any(1).sum())  # the rest repeat the first
        regions = load_code(snapshot.device).decode(codes[:count])
        _, log_objectness, _ = regions.traits.unbind(1)
        found = zip(
            log_objectness.exp().tolist(), _in_pixels(regions.boxes.cpu(), size), strict=True
        )
        objects += [replace(hit, score=s, box=box, region=i) for i, (s, box) in enumerate(found)]
    return objects


def same_region(hit: Hit, item: int, snapshot: Snapshot) -> Tensor | None:
    """Return packed regions that are all an object hit's, if this item has one with its box."""
    here = replace(hit, id=item)
    codes = snapshot.regions.codes(_rows([here], snapshot)).cpu()
    boxes = boxes_of(codes[0]) * sizes_of([here], snapshot)
    overlap, region = box_iou(boxes, torch.tensor([hit.box]))[:, 0].max(0)
    if overlap < _SAME_BOX:
        return None
    return pack_regions(codes[:, region, None].expand_as(codes))[0]


def region_vectors(objects: Sequence[Hit], snapshot: Snapshot) -> Tensor:
    """Return the (n, D) vectors of objects that a search of this snapshot gave."""
    places = torch.tensor([hit.region for hit in objects], dtype=torch.long, device=snapshot.device)
    codes = take(snapshot.regions.codes(_rows(objects, snapshot)), places[:, None])[:, 0]
    return load_code(snapshot.device).decode(codes).vectors


class Locator:
    """Finds a query's objects in given pictures.

    Args:
        snapshot: What is searched.
        tables, bias: The query's score of a box.
        loss: What all boxes of a picture lose.
        marked: The boxes to pass over.
    """

    def __init__(
        self, snapshot: Snapshot, tables: Tensor, bias: float, loss: Score, marked: MarkedBoxes
    ) -> None:
        self._snapshot = snapshot
        self._tables = tables
        self._bias = bias
        self._loss = loss
        self._marked = marked

    def _scored(self, hits: Sequence[Hit]) -> tuple[Tensor, Tensor]:
        """The (n, K) float64 scores and (n, K, 4) boxes of the pictures' regions, on the CPU."""
        rows = _rows(hits, self._snapshot)
        scores = self._snapshot.regions.scores(self._tables, rows) - self._loss(rows)[:, None]
        scores = scores.cpu().double() + self._bias
        boxes = self._snapshot.regions.boxes(rows).cpu()  # the scan has checked their rows
        return scores.masked_fill(self._marked.among(hits, boxes), -torch.inf), boxes

    def log_objectness(self, rows: Tensor) -> Tensor:
        """Return the (n,) logarithm of the objectness of each row's best object."""
        _, log_objectness, _ = self._snapshot.regions.best_traits(self._tables, rows).unbind(1)
        return log_objectness

    def with_boxes(self, hits: Sequence[Hit]) -> list[Hit]:
        """Give each picture the box of its best object."""
        boxed = []
        for block in chunks(hits, _BLOCK):
            scores, boxes = self._scored(block)
            best = take(boxes, scores.argmax(1, keepdim=True))[:, 0]
            pixels = _in_pixels(best, sizes_of(block, self._snapshot))
            boxed += [replace(hit, box=box) for hit, box in zip(block, pixels, strict=True)]
        return boxed

    def objects(self, hits: Sequence[Hit], least: float) -> list[Hit]:
        """Return the distinct objects in these pictures that score at least `least`, best first."""
        objects = []
        for block in chunks(hits, _BLOCK):
            scores, boxes = self._scored(block)
            scores, regions = scores.sort(dim=1, descending=True, stable=True)
            boxes = take(boxes, regions)
            candidates = scores.isfinite() & (scores >= least)
            kept = nms_mask(box_iou(boxes, boxes) > SAME_OBJECT, candidates)
            pictures = kept.nonzero()[:, 0]
            pixels = _in_pixels(boxes[kept], sizes_of(block, self._snapshot)[pictures])
            found = zip(
                pictures.tolist(),
                scores[kept].tolist(),
                pixels,
                regions[kept].tolist(),
                strict=True,
            )
            objects += [
                replace(block[picture], score=score, box=box, region=region)
                for picture, score, box, region in found
            ]
        return sorted(objects, key=lambda hit: hit.order)
