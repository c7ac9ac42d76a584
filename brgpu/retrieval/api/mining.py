"""Whole answers: all matches, their number, every picture's classes, and the copies."""

from collections.abc import Iterable, Mapping
from typing import Unpack

from brgpu.errors import BrgpuError
from brgpu.images.load import as_list
from brgpu.retrieval.answers import tags
from brgpu.retrieval.answers.count import Count, Tally
from brgpu.retrieval.answers.tags import Tags
from brgpu.retrieval.api.contents import retrying
from brgpu.retrieval.api.searching import IndexSearching
from brgpu.retrieval.arguments import (
    FilterOptions,
    Query,
    SearchOptions,
    check_options,
    check_share,
)
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.hits import Hits
from brgpu.retrieval.search.duplicates import duplicate_groups

#: Words or concepts, one or many; or any queries by name.
Classes = str | Concept | Iterable[str | Concept] | Mapping[str, Query]


def _named(classes: Classes) -> dict[str, Query]:
    """Each class by the name of its column."""
    if isinstance(classes, Mapping):
        pairs = list(classes.items())
    else:
        listed = [classes] if isinstance(classes, str | Concept) else as_list(classes)
        pairs = [(one.text if isinstance(one, Concept) else one, one) for one in listed]
    if not pairs:
        raise BrgpuError("Give one or more classes.")
    names = [*tags.COLUMNS, *(name for name, _ in pairs)]
    for name, _ in pairs:
        if not isinstance(name, str):
            raise BrgpuError("A class without words needs a name: give {name: concept}.")
        if names.count(name) > 1:
            raise BrgpuError(
                f"Two columns would be named '{name}'; give the class other words or another name."
            )
    return dict(pairs)


class IndexMining(IndexSearching):
    """The part of `Index` that answers for the whole collection."""

    @retrying
    def matches(
        self, query: Query, min_probability: float = 0.5, **options: Unpack[SearchOptions]
    ) -> Hits:
        """Give every hit that is likely enough, however many there are. It scores every item.

        Args:
            query: A concept, or words or pictures to learn one from.
            min_probability: From 0 to 1. A lower one misses fewer, and lets more wrong ones in.
            options: Any of `search`.

        Returns:
            The hits, best first. Whatever was marked right is among them.
        """
        least = check_share("min_probability", min_probability)
        check_options(options, SearchOptions)
        return self._query(self._concept(query)).matches(least, **options)

    @retrying
    def count(self, query: Query, **filters: Unpack[FilterOptions]) -> Count:
        """Estimate how many pictures show a thing, the ones that `matches` misses included.

        A run of matching frames in a video counts once. Marks narrow the interval, and those on
        `suggest(concept, purpose="count")` narrow it most. Mark the right ones and the wrong.
        Labels that come from elsewhere are no fair sample of the hits: give those to `learn`.

        Args:
            query: A concept, or words or pictures to learn one from.
            filters: `folder`, `media`, `colour`, `taken` and `within`, as for `search`.

        Returns:
            The estimate, with an interval of 90%.
        """
        check_options(filters, FilterOptions)
        prepared = self._query(self._concept(query))
        return Tally(prepared, **filters).count() if prepared.snapshot.count else Count(0, 0, 0)

    @retrying
    def tag(self, classes: Classes, **filters: Unpack[FilterOptions]) -> Tags:
        """Give every picture its probability of each class, in one pass over the collection.

        Args:
            classes: Words or concepts; or, by the name of each one's column, any queries. Each is
                judged alone, so a picture can have several or none.
            filters: As for `count`.

        Returns:
            A table with a row for each photo and each indexed video frame, in the order of the ids.
        """
        check_options(filters, FilterOptions)
        concepts = {name: self._concept(query) for name, query in _named(classes).items()}
        snapshot = self.snapshot()
        rows = snapshot.passing(**filters)
        queries = {name: self._query(concept, snapshot) for name, concept in concepts.items()}
        return tags.tag(queries, snapshot, snapshot.cascade.visible() if rows is None else rows)

    @retrying
    def duplicates(self, **filters: Unpack[FilterOptions]) -> list[Hits]:
        """Group the pictures that are copies: the same, resized, recompressed or lightly edited.

        Args:
            filters: As for `count`.

        Returns:
            The groups of two or more, each with its likeliest original first. Nothing is deleted.
        """
        check_options(filters, FilterOptions)
        snapshot = self.snapshot()
        return duplicate_groups(snapshot, snapshot.passing(**filters))
