"""Ranking an index."""

from collections.abc import Iterable
from typing import Unpack

import torch

from brgpu.detection.objects.regions import TRAITS
from brgpu.images.load import as_list
from brgpu.retrieval.api.contents import IndexContents, retrying
from brgpu.retrieval.api.learning import IndexLearning
from brgpu.retrieval.arguments import (
    ExamplesLike,
    ItemsLike,
    Media,
    PathsLike,
    Query,
    SearchOptions,
    check_count,
    is_weights,
)
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.learn import learning
from brgpu.retrieval.learn.examples import Examples
from brgpu.retrieval.learn.fitting import fit_regions
from brgpu.retrieval.learn.senses import FEW_EXAMPLES, Sense, split_into_senses
from brgpu.retrieval.search.instance import rerank_by_geometry
from brgpu.retrieval.search.objects import region_vectors
from brgpu.retrieval.search.ranking import rank
from brgpu.retrieval.search.scorer import concept_scorer, weights_scorer
from brgpu.storage.atomic import PathLike


class IndexSearching(IndexLearning):
    """The part of `Index` that gives the best hits."""

    def search(
        self,
        query: Query,
        k: int = 50,
        *,
        objects: bool = False,
        exact: bool = False,
        folder: PathsLike | None = None,
        media: Media | None = None,
        colour: str | Iterable[str] | None = None,
        within: ItemsLike | None = None,
        fold: bool | float = False,
        after: Hit | None = None,
    ) -> Hits:
        """Rank the collection.

        A run of matching frames in a video is one hit. What a concept holds as wrong is left out.

        Args:
            query: A concept; a string of words; images, `Crop`s, hits or `Path`s to search by; or
                (D,) weights, whose inner product with each whole vector is its score.
            k: How many hits to give, if there are that many.
            objects: Give a hit for each object, and not for each picture. It needs regions.
            exact: Score every item, without the cascade.
            folder: Only items under any of these folders.
            media: Only photos, or only video frames.
            colour: Only pictures with all of these colours.
            within: Only these hits or ids. The hits may come from another index.
            fold: True leaves out the resized, recompressed or lightly edited copies of better
                hits. A number leaves out the hits whose vectors have that cosine to a better one's.
            after: The last hit of the page before.

        Returns:
            The hits, best first. Ties go to the lower id. With regions, each has a `box`.
        """
        k = check_count("k", k)
        checked = query if is_weights(query) else self._concept(query)
        filters = SearchOptions(folder=folder, media=media, colour=colour, within=within)
        options = SearchOptions(objects=objects, exact=exact, fold=fold, after=after)
        return self._rank(checked, k, filters | options)

    @retrying
    def _rank(
        self, query: Query, k: int, options: SearchOptions, *, unmarked_only: bool = False
    ) -> Hits:
        """Search for a concept or for weights."""
        snapshot = self.snapshot()
        if isinstance(query, Concept):
            if snapshot.regions.count and not query.region_weights:  # it comes from a lower detail
                query = fit_regions(query, snapshot, self.encoder)
            scorer = concept_scorer(query, snapshot, unmarked_only=unmarked_only)
        else:
            scorer = weights_scorer(query, snapshot)
        return rank(snapshot, scorer, k, **options)

    def suggest(self, concept: Query, k: int = 10, **filters: Unpack[SearchOptions]) -> Hits:
        """Pick the unmarked items whose marks would teach a concept most.

        Args:
            concept: A concept, or words or pictures to learn one from.
            k: How many to give.
            filters: Any options of `search`.

        Returns:
            Hits near the concept's boundary that are unlike each other, the most useful first.
        """
        k = check_count("k", k)
        learned = self._concept(concept)
        hits = self._rank(learned, learning.CANDIDATES * k, filters, unmarked_only=True)
        scores = torch.tensor([hit.score for hit in hits], device=self.device)
        if filters.get("objects") and hits:
            vectors = region_vectors(hits, self.snapshot())
            known = learned.regions.features[:, :-TRAITS] if learned.regions else vectors[:0]
        else:
            vectors = self.vectors([hit.id for hit in hits])
            known = torch.cat([learned.positives, learned.negatives])
        return hits[learning.informative(vectors, scores, known.to(self.device), k)]

    def senses(
        self,
        query: Query,
        count: int | None = None,
        *,
        k: int = 10,
        pool: IndexContents | PathLike | None = None,
        **filters: Unpack[SearchOptions],
    ) -> list[Sense]:
        """Split a query into its meanings, by clustering its examples or else its best hits.

        Args:
            query: A concept, or words or pictures to learn one from.
            count: How many meanings to make; by default as many as there seem to be, up to 5.
            k: How many hits to give with each.
            pool: As for `refine`.
            filters: Any options of `search`.

        Returns:
            The meanings, the commonest first.
        """
        concept = self._concept(query)
        if count is not None:
            check_count("The number of senses", count)
        vectors = concept.positives.to(self.device)
        if len(vectors) < FEW_EXAMPLES:
            depth = max(12, min(100, len(self) // 20))
            vectors = self.vectors(self.search(concept, depth, **filters))
        meanings = [self._fit(sense, pool) for sense in split_into_senses(concept, vectors, count)]
        return [Sense(meaning, self.search(meaning, k, **filters)) for meaning in meanings]

    def find_instance(
        self,
        examples: ExamplesLike,
        k: int = 50,
        *,
        shortlist: int = 50,
        **filters: Unpack[SearchOptions],
    ) -> Hits:
        """Find this very building, logo or painting, by matching keypoints in similar items.

        Args:
            examples: Images, `Crop`s, hits or item ids that show it, and little else.
            k: How many hits to give.
            shortlist: How many of the most similar items to check.
            filters: Any options of `search`.

        Returns:
            First the hits whose `inliers` reach 15, by that number; then the rest, by score.
        """
        depth = max(check_count("k", k), check_count("shortlist", shortlist))
        examples = as_list(examples)
        hits = self.search(self.learn(positives=examples), depth, **filters)
        images = Examples(examples, self.snapshot()).images()
        return rerank_by_geometry(hits, images, shortlist, self.device)[:k]
