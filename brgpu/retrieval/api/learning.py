"""Learning concepts on an index."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import ImagesLike, as_list, expand
from brgpu.retrieval.api.contents import IndexContents, retrying
from brgpu.retrieval.arguments import (
    ExamplesLike,
    Solver,
    Unwanted,
    check_share,
    check_text,
    is_like_a_path,
    is_weights,
)
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import Evidence
from brgpu.retrieval.learn.examples import Marks, gather_evidence
from brgpu.retrieval.learn.fitting import fit_pictures, fit_regions
from brgpu.retrieval.learn.objects import Bag, retract
from brgpu.retrieval.learn.relearn import find_sources
from brgpu.retrieval.store import folder as store
from brgpu.storage.atomic import PathLike

if TYPE_CHECKING:
    from brgpu.retrieval.learn.web.sources import WebSource

log = logging.getLogger("brgpu")


class IndexLearning(IndexContents):
    """The part of `Index` that makes concepts."""

    def learn(
        self,
        text: str | None = None,
        positives: ExamplesLike | None = None,
        negatives: ExamplesLike | None = None,
        *,
        without: Unwanted | None = None,
        example_weight: float | None = None,
        web: "bool | str | WebSource | None" = None,
        pool: IndexContents | PathLike | None = None,
        solver: Solver = "dual",
    ) -> Concept:
        """Learn a concept from any mix of words and examples.

        Args:
            text: Words that name it. They need an encoder that reads words, or `web`.
            positives, negatives: Examples of it, and of what it is not: paths, folders, images,
                `Crop`s, hits, item ids or (D,) vectors; one or many, and 20,000 at most. A crop, or
                a hit on an object, shows which box is meant.
            without: What is not wanted in the same picture, even beside the thing: words, concepts
                or pictures; one or many. A string is always words. All pictures show one thing.
            example_weight: The share of `positives` beside `text`, from 0 to 1. By default it grows
                with their number.
            web: Fetch examples of `text` from commons (True), openverse, searxng:ADDRESS or brave.
            pool: An index of things that are not wanted, to learn against. By default it is a
                random sample of this one, which is treated as unlabelled.
            solver: "dual", which is exact, or the paper's "sgd", which makes no use of words.
                It and `pool` apply to whole pictures, and not to regions.

        Returns:
            A concept to `search` for, `refine` or save.
        """
        check_text(text)
        if example_weight is not None:
            example_weight = check_share("example_weight", example_weight)
        right, wrong, bags = self._evidence(positives, negatives, None)
        prior = right.vectors[:0]
        if (text or web) and self.encoder is None:
            raise BrgpuError(
                "An index of bare vectors cannot read words; give item ids or vectors."
            )
        if text and self.encoder and (self.encoder.reads_text or not web):
            prior = self.encoder.text_vector(text)[None]
        if web and self.encoder:
            from brgpu.retrieval.learn.web.fetch import web_vectors
            from brgpu.retrieval.learn.web.sources import web_source

            if not text:
                raise BrgpuError("A web search needs words to search for.")
            right = right.join(Evidence.of(web_vectors(web_source(web), text, self.encoder)))
        blank = Concept.blank(self.encoder_identity, text, prior)
        if example_weight is not None and not (len(prior) and len(right.vectors)):
            raise BrgpuError("example_weight needs both words and examples, to weigh them.")
        blank = replace(blank, example_weight=example_weight, without=self._unwanted(without))
        return self._fit(blank.marked(right, wrong), pool, solver, bags)

    def _unwanted(self, without: Unwanted | None) -> tuple[Concept, ...]:
        """A concept for each text or concept, and one for all pictures."""
        if isinstance(without, Tensor | np.ndarray):
            return (self.learn(positives=without),)
        given = as_list(without)
        named = [one for one in given if isinstance(one, str | Concept)]
        if path := next((one for one in named if isinstance(one, str) and is_like_a_path(one)), ""):
            raise BrgpuError(f"'{path}' would be read as words; give a picture as a Path.")
        pictures = [one for one in given if not isinstance(one, str | Concept)]
        concepts = [self._concept(one) for one in named]
        return (*concepts, self.learn(positives=pictures)) if pictures else tuple(concepts)

    def refine(
        self,
        concept: Concept,
        right: ExamplesLike | None = None,
        wrong: ExamplesLike | None = None,
        *,
        pool: IndexContents | PathLike | None = None,
    ) -> Concept:
        """Relevance feedback: learn again, with these marks too.

        The last mark on a picture wins, and a mark on a video hit covers its whole span. A right
        picture holds the thing somewhere, and a wrong one nowhere. An object's mark is on its box.

        Args:
            concept: From any index with the same encoder. It is left as it is.
            right, wrong: Hits, item ids, or any other examples that `learn` takes.
            pool: As for `learn`; by default the concept's own. Give this index to do without.

        Returns:
            A new concept.
        """
        if not isinstance(concept, Concept):
            raise BrgpuError(f"Only a concept can be refined, not a {type(concept).__name__}.")
        self.require_encoder(concept.encoder, "The concept")
        marks = self._evidence(right, wrong, concept)
        concept = concept.marked(marks.right, marks.wrong, on_hits=True)
        return self._fit(concept, pool, bags=marks.bags)

    def relearn(
        self, concept: Concept, old: IndexContents, images: ImagesLike | None = None
    ) -> Concept:
        """Learn a concept of another encoder again, from its words and the same pictures.

        Args:
            concept: It is left as it is. A notice says how many of its pictures were not found.
            old: An index with the concept's encoder, such as the one that this was upgraded from.
            images: Examples that it was given, and that are not in this index.

        Returns:
            A concept for this index, learned against no outside pool.
        """
        old.require_encoder(concept.encoder, "The concept")
        images = [
            image.source for image in expand(images) if not isinstance(image.source, ImageError)
        ]
        sources = find_sources(
            concept.to(torch.device("cpu")),
            old.snapshot(),
            self.snapshot(),
            images,
            old.vectors(images),
        )
        if sources.lost:
            log.warning("%r has %d examples that are not in the index.", concept, sources.lost)
        text = concept.text if self.reads_text else None
        without = [self.relearn(other, old, images) for other in concept.without]
        if not (text or sources.examples):
            wrong = [*sources.negatives, *sources.wrong]
            return self.learn(None, sources.right, wrong, without=without)
        weight = concept.example_weight if text and sources.examples else None
        start = self.learn(
            text, sources.examples, sources.negatives, without=without, example_weight=weight
        )
        start = replace(start, guessed=concept.guessed)
        return self.refine(start, sources.right, sources.wrong)

    @retrying
    def _evidence(
        self, right: ExamplesLike | None, wrong: ExamplesLike | None, concept: Concept | None
    ) -> Marks:
        return gather_evidence(right, wrong, concept, self.snapshot(), self.encoder)

    def _open_pool(self, pool: IndexContents | PathLike | None, concept: Concept) -> IndexContents:
        if pool is None and concept.pool and not store.exists(Path(concept.pool)):
            raise BrgpuError(
                f"The concept was learned against the pool {concept.pool}, which is gone. Give "
                "its new place as the pool or, to do without one, this index."
            )
        if pool is None:
            pool = concept.pool or self
        if not (isinstance(pool, IndexContents) and pool.device == self.device):
            pool = IndexContents(
                pool.path if isinstance(pool, IndexContents) else pool, self.device
            )
        self.require_encoder(pool.encoder_identity, f"The pool {pool.path}")
        return pool

    @retrying
    def _fit(
        self,
        concept: Concept,
        pool: IndexContents | PathLike | None,
        solver: Solver = "dual",
        bags: Sequence[Bag] = (),
    ) -> Concept:
        """Give a concept the weights that its evidence calls for."""
        negatives = self._open_pool(pool, concept).snapshot()
        snapshot = self.snapshot()
        concept = retract(concept, bags, snapshot)
        concept = fit_pictures(concept, snapshot, negatives, self.encoder, solver)
        return fit_regions(concept, snapshot, self.encoder, bags)

    def _concept(self, query: Any) -> Concept:
        """A concept as it is, or one learned from words or from pictures."""
        if isinstance(query, Concept):
            self.require_encoder(query.encoder, "The concept")
            return query
        if query is None or is_weights(query):
            raise BrgpuError("A query here is a concept, words, or one or more pictures.")
        return self.learn(query) if isinstance(query, str) else self.learn(positives=query)
