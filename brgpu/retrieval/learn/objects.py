"""Learning a concept's weights for regions, with the SVM that `learning.py` uses for pictures.

A mark on an object names its region. A mark on a picture says only that some region of it is right,
or that none is, so its likeliest region stands for it, as in multiple-instance learning.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.detection.objects.regions import OBJECT_TRAITS, PICTURE_TRAITS, TRAITS
from brgpu.kernels.region_scan import region_scan, unpack_regions
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import Place, same_vectors
from brgpu.retrieval.learn import learning
from brgpu.retrieval.region_concept import RegionWeights, TaughtRegions
from brgpu.retrieval.search.cascade import LATE_OF_REGIONS, Criterion, top
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.regions import load_code

_PROBED = 50  # pictures
_WRONG_BOX = 0.15  # the trust in such a mark: most lie on the right thing, and only fit it badly
_HALF_TAUGHT = 5  # this many examples make a concept half one of words


class Bag(NamedTuple):
    """The regions of one new example or mark.

    Attributes:
        row: Its regions, packed as an index holds them. If `boxed`, they are all the same.
        picture: (D,) the vector by which the concept knows its picture.
        place: Where that is, if it is in a collection.
        right, boxed, by_mark: As in `TaughtRegions`.
    """

    row: Tensor
    picture: Tensor
    place: Place | None
    right: bool
    boxed: bool
    by_mark: bool


def _with_traits(vector: Tensor, traits: Sequence[float], taught_share: float) -> Tensor:
    """Add the traits' weights to a vector's, which owes this share to examples, and not to words.

    Hubness corrects only the scores of words. Examples set their like further apart than words do,
    so objectness must count for more to keep its say.
    """
    scale = learning.GAIN * vector.new_tensor([1 - taught_share, 1 + taught_share, 1])
    return torch.cat([vector, scale * vector.new_tensor(traits)])


def _probe(snapshot: Snapshot, taught_share: float, guess: Tensor) -> tuple[Tensor, int]:
    """The vectors of roughly the best regions, one from each picture, and the pictures' number."""
    code = load_code(snapshot.device)
    scaled = learning.GAIN * guess / snapshot.region_pool.scale
    tables = code.tables(_with_traits(scaled, PICTURE_TRAITS, taught_share))
    score = partial(snapshot.regions.best_scores, tables)
    criterion = Criterion(score, guess, late=LATE_OF_REGIONS)
    rows, _ = top(*snapshot.cascade.shortlist(criterion, _PROBED), _PROBED)
    best = snapshot.regions.scores(tables, rows).argmax(1)
    codes = snapshot.regions.codes(rows)[torch.arange(len(rows), device=rows.device), best]
    return code.decode(codes).vectors, snapshot.count


def _likeliest(bags: Sequence[Bag], weights: Tensor, count: int) -> TaughtRegions:
    """Each bag's best region under (D + 3,) weights."""
    device = weights.device
    code = load_code(device)
    packed = torch.stack([bag.row for bag in bags]).to(device)
    every = torch.arange(len(bags), device=device)
    best = region_scan(packed, code.tables(weights), every).argmax(1)
    codes, _ = unpack_regions(packed, count)
    features, boxes = code.decode(codes[every, best])
    flags = torch.tensor([(bag.right, bag.boxed, bag.by_mark) for bag in bags], device=device)
    right, boxed, by_mark = flags.T.contiguous()
    pictures = torch.stack([bag.picture for bag in bags])
    places = tuple(bag.place for bag in bags)
    return TaughtRegions(features, boxes, pictures, right, boxed, by_mark, ~boxed, places)


def _marked_again(old: TaughtRegions, new: TaughtRegions) -> Tensor:
    """(n,) flags: which of `old` are objects that `new` marks too.

    A wrong one stays if its double is marked wrong in another place, as in a video's repeated shot.
    """
    is_same = same_vectors(old.features, new.features[new.boxed])
    is_now_right = same_vectors(old.features, new.features[new.boxed & new.right])
    new_places = {None, *new.places}
    in_same_place = old.right.new_tensor([place in new_places for place in old.places])
    return old.boxed & is_same & (old.right | is_now_right | in_same_place)


def _superseded(old: TaughtRegions, new: TaughtRegions) -> Tensor:
    """(n,) flags: which of `old` are marked again, or stood for a picture that is."""
    same_picture = same_vectors(old.pictures, new.pictures[~new.boxed])
    return _marked_again(old, new) | (~old.boxed & same_picture)


def _in_force(taught: TaughtRegions, concept: Concept) -> TaughtRegions:
    """Leave out the regions whose pictures have since been marked the other way.

    No region stands for a right picture if it is marked wrong, or if a person has chosen one there.
    """
    is_positive = same_vectors(taught.pictures, concept.positives)
    is_negative = same_vectors(taught.pictures, concept.negatives)
    wrong_boxes = taught.features[taught.boxed & ~taught.right]
    is_refuted = same_vectors(taught.features, wrong_boxes)
    is_needless = same_vectors(taught.pictures, taught.pictures[taught.boxed & taught.right])
    stays_right = is_positive & (taught.boxed | ~(is_refuted | is_needless))
    marked_right = taught.pictures[taught.picture_too & taught.right]
    taught = replace(taught, picture_too=same_vectors(taught.pictures, marked_right))
    return taught.keep(torch.where(taught.right, stays_right, is_negative | taught.boxed))


def retract(concept: Concept, bags: Sequence[Bag], snapshot: Snapshot) -> Concept:
    """Unmark the pictures that were right only for an object that `bags` now mark as wrong."""
    if not any(bag.boxed and not bag.right for bag in bags):
        return concept
    concept = concept.to(snapshot.device)
    any_weights = concept.weights.new_zeros(len(concept.weights) + TRAITS)
    new = _likeliest(bags, any_weights, snapshot.regions.count)
    taught = concept.regions.join(new) if concept.regions else new
    taken_back = taught.right & _marked_again(taught, new.keep(~new.right))
    still_right = taught.pictures[taught.right & (taught.picture_too | ~taken_back)]
    in_doubt = same_vectors(concept.positives, taught.pictures[taken_back])
    return concept.with_positives(~in_doubt | same_vectors(concept.positives, still_right))


def _fit(concept: Concept, words: Tensor, snapshot: Snapshot) -> RegionWeights:
    """Learn from (0 or 1, D) `words`, and from the concept's taught regions."""
    taught = concept.regions
    marked = torch.cat([concept.positives, concept.negatives])
    weight = concept.example_weight
    lesson = replace(Concept.blank(concept.encoder, None, words), example_weight=weight)
    trust = None
    if taught:
        vectors = taught.features[:, :-TRAITS]
        right = taught.right
        lesson = replace(
            lesson,
            positives=vectors[right],
            negatives=vectors[~right],
            # Like a mark, a region that the words chose is no fair sample of the concept.
            by_mark=(taught.by_mark | (~taught.boxed & (weight is None)))[right],
        )
        of_wrong = torch.where(taught.boxed[~right], _WRONG_BOX, 1.0)
        trust = F.pad(of_wrong, (len(lesson.positives), 0), value=1.0)
        marked = marked[~same_vectors(marked, taught.pictures)]
    # Examples without regions, such as bare vectors, teach through the weights for pictures.
    if len(marked) or not (len(words) or len(lesson.positives)):
        lesson = replace(lesson, prior=concept.weights[None])
    examples = int((~lesson.by_mark).sum())
    share = examples / (examples + _HALF_TAUGHT) if len(words) else 1.0
    share = share if weight is None else weight
    pool = snapshot.region_pool
    probe = partial(_probe, snapshot, share)

    def learn(*, expand: bool) -> tuple[Tensor, float]:
        fitted = learning.fit(lesson, pool, probe, "dual", expand=expand, trust=trust)
        return learning.standardised(fitted.weights, pool)

    of_object, object_bias = learn(expand=False)
    # The regions that stand out help a few examples to find pictures, but not to choose boxes.
    of_picture, picture_bias = (of_object, object_bias) if len(words) else learn(expand=True)
    return RegionWeights(
        _with_traits(of_object, OBJECT_TRAITS, share),
        _with_traits(of_picture, PICTURE_TRAITS, share),
        object_bias,
        picture_bias,
    )


def fit(concept: Concept, words: Tensor, bags: Sequence[Bag], snapshot: Snapshot) -> Concept:
    """Give a concept its weights for regions, once it has those for pictures.

    Args:
        concept: With the vectors of all its examples and marks, on the snapshot's device.
        words: (0 or 1, D) the centred vector of its text.
        bags: The regions of those examples and marks that it has not been taught yet.
        snapshot: The collection, whose regions are the unlabelled pool.
    """
    taught = concept.regions
    if bags:
        start = concept.region_weights or _start(concept, words, snapshot)
        new = _likeliest(bags, start.of_picture.to(snapshot.device), snapshot.regions.count)
        new = new.keep(~(new.right & _superseded(new, new.keep(~new.right))))
        taught = taught.keep(~_superseded(taught, new)).join(new) if taught else new
    concept = replace(concept, regions=taught and _in_force(taught, concept))
    return replace(concept, region_weights=_fit(concept, words, snapshot))


def _start(concept: Concept, words: Tensor, snapshot: Snapshot) -> RegionWeights:
    """Weights from the words alone or, without any, from the weights for pictures."""
    blank = Concept.blank(concept.encoder, None, words)
    return _fit(replace(blank, weights=concept.weights), words, snapshot)
