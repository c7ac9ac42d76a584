"""Which hits each tab of the page lists."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import PurePath
from typing import Literal, NamedTuple

import brgpu
from brgpu.app.page.learner import Query
from brgpu.app.page.session import Session
from brgpu.app.page.work import ClassWork, Work
from brgpu.features.batches import chunks
from brgpu.retrieval import arguments
from brgpu.retrieval.arguments import Media
from brgpu.retrieval.learn.senses import Sense

Tab = Literal["best", "objects", "suggested", "narrow", "marked", "boxed", "found", "duplicates"]

_MOST_SUGGESTED = 60
_FEW = 1000  # hits, which a search gives sooner than `matches` gives all
_MOST_FOLDERS = 5000
_SAMPLES = 4  # hits that show a meaning


@dataclass(frozen=True)
class Filters:
    """What a picture must be to be listed. `since` and `until` bound the date it was taken."""

    folder: str | None = None
    media: Media | None = None
    colour: str | None = None
    since: str | None = None
    until: str | None = None

    def options(self) -> arguments.FilterOptions:
        """Return them as `Index.search` takes them."""
        taken = (self.since, self.until) if self.since or self.until else None
        return {"folder": self.folder, "media": self.media, "colour": self.colour, "taken": taken}


@dataclass(frozen=True)
class View:
    """One list of hits for a class.

    Attributes:
        meaning: The name of a saved meaning; "" for all meanings; None for the one last chosen.
        min_probability, fold: Where a ranking ends, and whether it leaves out copies.
    """

    tab: Tab = "best"
    filters: Filters = field(default_factory=Filters)
    meaning: str | None = None
    min_probability: float = 0.0
    fold: bool = False


class Listing(NamedTuple):
    """Some hits of a view.

    Attributes:
        milliseconds: What each stage took.
        groups: Among duplicates, the number of each hit's group.
    """

    hits: list[brgpu.Hit]
    milliseconds: dict[str, float]
    groups: Sequence[int] = ()


class Views:
    """The lists that a session can show. Those that no mark changes are remembered."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._index = session.index
        # Each thread that calls torch gets OpenMP threads of its own. Once those outnumber the
        # cores, they all sleep between steps, and a round of feedback takes a fifth longer.
        self._thread = ThreadPoolExecutor(1, "ranking")
        self._duplicates = lru_cache(2)(self._find_duplicates)
        self._senses = lru_cache(8)(self._find_senses)
        self._folders = lru_cache(1)(self._find_folders)

    def concept(self, work: Work, concept: int, view: View) -> brgpu.Concept:
        """Return what a class has learned, under a view's meaning."""
        saved = work.project.class_(concept).meaning
        meaning = saved if view.meaning is None else view.meaning or None
        return self._session.learner.concept(work, concept, meaning)

    def listing(self, work: Work, concept: int, view: View, start: int, stop: int) -> Listing:
        """Return the hits of a view from the place `start` up to `stop`."""
        if view.tab == "duplicates":
            groups = enumerate(self._duplicates(view.filters, work.commit), 1)
            pairs = [*islice(((n, hit) for n, group in groups for hit in group), start, stop)]
            return Listing([hit for _, hit in pairs], {}, [number for number, _ in pairs])
        if view.tab in ("marked", "boxed", "found"):
            hits = self._passing(_keys(work, concept, view.tab), view.filters)
            return Listing([*islice(hits, start, stop)], {})
        ranking = self._thread.submit(self._rank, work, concept, view, stop).result()
        return Listing(ranking.hits[start:stop], ranking.milliseconds)

    def learn_soon(self, concept: int) -> None:
        """Begin to learn from a class's latest labels, whose ranking is about to be asked for.

        Any error comes again with that request.
        """
        self._thread.submit(lambda: self.concept(self._session.work_of(concept), concept, View()))

    def count(self, work: Work, concept: int, view: View) -> brgpu.Count:
        """Estimate how many of the pictures that pass a view's filters show a class."""

        def estimate() -> brgpu.Count:
            return self._index.count(self.concept(work, concept, view), **view.filters.options())

        return self._thread.submit(estimate).result()

    def objects_in(self, hit: brgpu.Hit, work: Work, concept: int, view: View) -> list[brgpu.Hit]:
        """Return a picture's regions. The class's best in each place has a `probability`."""

        def find() -> list[brgpu.Hit]:
            regions = self._index.objects(hit)
            learned = self.concept(work, concept, view)
            best = self._index.search(learned, len(regions), objects=True, within=hit)
            chances = {found.region: found.probability for found in best}
            return [replace(one, probability=chances.get(one.region)) for one in regions]

        return self._thread.submit(find).result()

    def count_accepted(self, work: ClassWork, filters: Filters) -> int:
        """Return how many of the pictures that pass the filters are marked right."""
        keys = [key for key in work.marked if work.labels[key].mark == "right"]
        return len(keys if filters == Filters() else [*self._passing(keys, filters)])

    def everything(self, filters: Filters) -> Iterator[brgpu.Hit]:
        """Yield every item that passes the filters."""
        ids = self._ids(filters)
        return (hit for hit in self._index.items() if ids is None or hit.id in ids)

    def senses(self, work: Work, concept: int, filters: Filters) -> list[Sense]:
        """Return the meanings of a class's words and examples, each with a few hits."""
        return self._senses(Query.of(work.project.class_(concept), None, work.commit), filters)

    def samples(self, meaning: brgpu.Concept) -> brgpu.Hits:
        """Return a few hits to tell a meaning by."""
        return self._index.search(meaning, _SAMPLES)

    def folders(self) -> dict[str, int]:
        """Return the folders that tell files apart, in order, each with its number of files."""
        return self._folders(self._session.commit)

    def _rank(self, work: Work, concept: int, view: View, count: int) -> Listing:
        began = time.perf_counter()
        learned = self.concept(work, concept, view)
        learned_at = time.perf_counter()
        hits = self._ranking(learned, work.of[concept], view, count)
        seconds = {"learn": learned_at - began, "search": time.perf_counter() - learned_at}
        return Listing(hits, {name: 1000 * value for name, value in seconds.items()})

    def _ranking(
        self, learned: brgpu.Concept, work: ClassWork, view: View, count: int
    ) -> list[brgpu.Hit]:
        if view.tab == "best":
            return self._best(learned, view, count)
        if view.tab == "objects":
            proposed = self._proposed(work, view, count)
            return proposed + self._objects(learned, work, view, count - len(proposed))
        purpose: Literal["ranking", "count"] = "count" if view.tab == "narrow" else "ranking"
        count = min(count, _MOST_SUGGESTED)
        return self._index.suggest(learned, count, purpose=purpose, **view.filters.options())

    def _best(self, learned: brgpu.Concept, view: View, count: int) -> list[brgpu.Hit]:
        """Return `count` or more of the best pictures or objects, or all down to the cut-off."""
        objects = view.tab == "objects"
        filters = view.filters.options()
        search = partial(self._index.search, learned, fold=view.fold, objects=objects, **filters)
        if not view.min_probability:
            return search(count)
        if count <= _FEW:
            hits = search(count)
            if (hits.probabilities >= view.min_probability).all():
                return hits
        return self._index.matches(
            learned, view.min_probability, fold=view.fold, objects=objects, **filters
        )

    def _objects(
        self, learned: brgpu.Concept, work: ClassWork, view: View, count: int
    ) -> list[brgpu.Hit]:
        """Return the index's best objects that neither a person nor the detector has dealt with."""
        if count <= 0:
            return []
        # The accepted objects are mostly among the best, and each may hide a neighbour too.
        depth = count + 2 * sum(len(label.boxes) for label in work.labels.values())
        while True:
            objects = self._best(learned, view, depth)
            open_ones = [hit for hit in objects if hit.box and not work.covers(hit.key, hit.box)]
            if len(open_ones) >= count or len(objects) < depth:
                return open_ones
            depth *= 2

    def _proposed(self, work: ClassWork, view: View, count: int) -> list[brgpu.Hit]:
        """Return a hit for each of the detector's best unanswered boxes, without a `region`."""
        if not work.proposed:
            return []
        keys = sorted(work.proposed, key=lambda key: (-work.proposal(key).scores[0], key))
        objects = [
            replace(hit, box=box, score=score, span=None)
            for hit in islice(self._passing(keys, view.filters), count)
            for box, score in zip(*work.proposal(hit.key), strict=True)
            if not view.min_probability or score >= view.min_probability
        ]
        return sorted(objects, key=lambda hit: -hit.score)[:count]

    def _ids(self, filters: Filters) -> set[int] | None:
        """Return the ids that pass the filters, or None if there is no filter."""
        snapshot = self._index.snapshot()
        rows = snapshot.passing(**filters.options())
        return None if rows is None else set(snapshot.store.ids.of(rows.cpu()).tolist())

    def _passing(self, keys: Iterable[str], filters: Filters) -> Iterator[brgpu.Hit]:
        """Yield a hit for each key, if a copy of its picture passes the filters."""
        ids = self._ids(filters)
        for some in chunks(keys, 64):
            first: dict[str, brgpu.Hit] = {}
            for hit in self._index.find(some, copies=ids is not None):
                if ids is None or hit.id in ids:
                    first.setdefault(hit.key, hit)
            yield from first.values()

    def _find_duplicates(self, filters: Filters, commit: int) -> list[brgpu.Hits]:
        return self._index.duplicates(**filters.options())

    def _find_senses(self, query: Query, filters: Filters) -> list[Sense]:
        start = self._session.learner.start(query)
        return self._index.senses(start, k=_SAMPLES, **filters.options())

    def _find_folders(self, commit: int) -> dict[str, int]:
        if not self._index.snapshot().store.meta["has_encoder"]:
            return {}
        with self._index.snapshot().items.catalogue() as source:
            direct = Counter(os.path.dirname(path) for path, *_ in source.stamps())
        files: Counter[PurePath] = Counter()
        for name, number in direct.items():
            folder = PurePath(os.fsdecode(name))
            files.update(dict.fromkeys([folder, *folder.parents], number))
        total = direct.total()
        # A name that is not UTF-8 cannot be put in an address.
        useful = [f for f in files if files[f] < total and _is_unicode(str(f))]
        shallowest = sorted(useful, key=lambda folder: len(folder.parts))[:_MOST_FOLDERS]
        return {str(folder): files[folder] for folder in sorted(shallowest)}


def _keys(work: Work, concept: int, tab: Tab) -> list[str]:
    if tab == "found":
        return work.to_check(concept)
    return work.of[concept].marked if tab == "marked" else work.of[concept].boxed


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
