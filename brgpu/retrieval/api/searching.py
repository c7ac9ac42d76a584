"""Ranking an index."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, Unpack

import torch

from brgpu.detection.objects.regions import TRAITS
from brgpu.errors import BrgpuError
from brgpu.images.load import as_list
from brgpu.retrieval.answers.count import Tally
from brgpu.retrieval.answers.query import CalibratedQuery
from brgpu.retrieval.api.contents import IndexContents, retrying
from brgpu.retrieval.api.learning import IndexLearning
from brgpu.retrieval.arguments import (
    Dates,
    ExamplesLike,
    FilterOptions,
    ItemsLike,
    Media,
    PathsLike,
    Query,
    SearchOptions,
    check_count,
    check_options,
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
from brgpu.retrieval.search.ranking import Ranking
from brgpu.retrieval.search.scorer import weights_scorer
from brgpu.retrieval.search.snapshot import Snapshot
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
        taken: Dates | None = None,
        within: ItemsLike | PathsLike | None = None,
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
            taken: Only what was taken in this period, such as "2019-06", or from the start of one
                to the end of another, such as ("2019", None).
            within: Only these paths, hits or ids. The hits may come from another index.
            fold: True leaves out the resized, recompressed or lightly edited copies of better
                hits. A number leaves out the hits whose vectors have that cosine to a better one's.
            after: The last hit of the page before.

        Returns:
            The hits, best first. Ties go to the lower id. With regions, each has a `box`, and
            unless the query was weights, a `probability`.
        """
        k = check_count("k", k)
        checked = query if is_weights(query) else self._concept(query)
        filters = SearchOptions(
            folder=folder, media=media, colour=colour, taken=taken, within=within
        )
        options = SearchOptions(objects=objects, exact=exact, fold=fold, after=after)
        return self._best(checked, k, filters | options)

    @retrying
    def _best(self, query: Query, k: int, options: SearchOptions) -> Hits:
        """Search for a concept or for weights."""
        if isinstance(query, Concept):
            return self._query(query).best(k, **options)
        snapshot = self.snapshot()
        return Ranking(snapshot, weights_scorer(query, snapshot), **options).best(k)

    def _with_region_weights(self, concept: Concept, snapshot: Snapshot) -> Concept:
        """Give them to a concept, or to one that it is without, that comes from a lower detail."""
        memo = snapshot.memo("with region weights", concept)
        if "concept" not in memo and snapshot.regions.count and snapshot.count:
            without = tuple(self._with_region_weights(other, snapshot) for other in concept.without)
            if not concept.region_weights:
                memo["concept"] = replace(
                    fit_regions(concept, snapshot, self.encoder), without=without
                )
            elif without != tuple(concept.without):
                memo["concept"] = replace(concept, without=without)
        return memo.get("concept", concept)

    def _query(
        self, concept: Concept, snapshot: Snapshot | None = None, *, unmarked_only: bool = False
    ) -> CalibratedQuery:
        snapshot = snapshot or self.snapshot()
        concept = self._with_region_weights(concept, snapshot)
        return CalibratedQuery(concept, snapshot, unmarked_only=unmarked_only)

    @retrying
    def suggest(
        self,
        concept: Query,
        k: int = 10,
        *,
        purpose: Literal["ranking", "count"] = "ranking",
        **filters: Unpack[SearchOptions],
    ) -> Hits:
        """Pick the unmarked items whose marks would teach a concept most.

        Args:
            concept: A concept, or words or pictures to learn one from.
            k: How many to give.
            purpose: "ranking" picks hits near the concept's boundary that are unlike each other.
                "count" picks the pictures whose marks would most narrow the interval of `count`.
            filters: Any options of `search` or, for a count, of `count`.

        Returns:
            The hits, the most useful first.
        """
        k = check_count("k", k)
        if purpose not in ("ranking", "count"):
            raise BrgpuError(f"Unknown purpose '{purpose}'; choose ranking or count.")
        check_options(filters, FilterOptions if purpose == "count" else SearchOptions)
        learned = self._concept(concept)
        query = self._query(learned, unmarked_only=True)
        if purpose == "count":
            return Tally(query, **filters).most_telling(k) if query.snapshot.count else Hits()
        hits = query.best(learning.CANDIDATES * k, **filters)
        scores = torch.tensor([hit.score for hit in hits], device=self.device)
        if filters.get("objects") and hits:
            vectors = region_vectors(hits, query.snapshot)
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
            concept = replace(concept, guessed=True)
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
