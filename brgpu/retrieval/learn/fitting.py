"""Giving a concept its weights on an index: those for whole pictures, then those for regions."""

from collections.abc import Sequence
from dataclasses import replace

from brgpu.encoding.encoder import Encoder
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.encoded import centred_words
from brgpu.retrieval.learn import learning, objects
from brgpu.retrieval.search.snapshot import Snapshot


def fit_pictures(
    concept: Concept, searched: Snapshot, pool: Snapshot, encoder: Encoder | None, solver: str
) -> Concept:
    """Learn against true negatives or, if `pool` is the searched index, against a sample of it."""
    is_unlabelled = pool.store.meta["id"] == searched.store.meta["id"]
    sample = pool.pool(learning.pool_size(pool.store.vectors.dim, is_unlabelled))
    concept = concept.to(searched.device)
    lesson = replace(concept, prior=centred_words(concept.prior, encoder))
    if is_unlabelled:
        fitted = learning.fit(replace(lesson, pool=None), sample, pool.probe, solver)
    else:
        lesson = replace(lesson, pool=str(pool.store.folder))
        probe = searched.probe if searched.count else None
        fitted = learning.fit(lesson, sample, None, solver, searched=probe)
    return replace(fitted, prior=concept.prior)


def fit_regions(
    concept: Concept, searched: Snapshot, encoder: Encoder | None, bags: Sequence[objects.Bag] = ()
) -> Concept:
    """Learn the weights for regions or, if the index has none, drop any that would be stale."""
    if not (searched.regions.count and searched.count):
        return replace(concept, region_weights=None)
    concept = concept.to(searched.device)
    return objects.fit(concept, centred_words(concept.prior, encoder), bags, searched)
