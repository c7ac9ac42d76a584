"""The index that users hold."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from numbers import Number, Real
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from brgpu.devices import Device, choose_device
from brgpu.distributed import WorkerGroup, worker_group
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.registry import load_encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import as_list, expand, is_path
from brgpu.retrieval.concept import Concept, Evidence
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.ingest import building
from brgpu.retrieval.ingest.files import Report
from brgpu.retrieval.learn import learning
from brgpu.retrieval.learn.examples import Examples, check_text, is_like_a_path
from brgpu.retrieval.learn.senses import Sense, find_senses
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.search.filters import as_id
from brgpu.retrieval.search.instance import ENOUGH_INLIERS, Verifier
from brgpu.retrieval.search.ranking import LeftOut, Scorer, rank
from brgpu.retrieval.search.runs import Runs
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store import folder as store
from brgpu.storage.atomic import PathLike

P = ParamSpec("P")
T = TypeVar("T")


def _check_count(name: str, value: object) -> int:
    if (count := as_id(value)) is None or count < 1:
        raise BrgpuError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return count


def _is_weights(query: object) -> bool:
    """Whether a query is given as numbers, and not as pictures."""
    if isinstance(query, Tensor | np.ndarray):
        return query.ndim < 3
    return isinstance(query, list | tuple) and all(isinstance(value, Number) for value in query)


def _as_keys(given: Iterable[str | Hit]) -> list[str]:
    keys = [key.key if isinstance(key, Hit) else key for key in as_list(given)]
    for key in keys:
        if not isinstance(key, str) or is_like_a_path(key):
            raise BrgpuError(
                f"{key!r} is no Hit.key. To get the items under a path, search with folder=."
            )
    return keys


def _retrying(method: Callable[Concatenate["Index", P], T]) -> Callable[Concatenate["Index", P], T]:
    """Begin again if the call fails because a prune or new codes took its files away meanwhile."""

    @wraps(method)
    def call(self: "Index", /, *args: P.args, **options: P.kwargs) -> T:
        while True:
            before = self._state
            try:
                return method(self, *args, **options)
            except (BrgpuError, FileNotFoundError):
                if (
                    before is None
                    or self.snapshot().store.columns.keys() == before.store.columns.keys()
                ):
                    raise

    return call


class Index:
    """A searchable collection in a folder. Each call sees the last commit, from any process."""

    def __init__(self, path: PathLike, device: Device | list[Device] = None) -> None:
        self._devices = [
            choose_device(d) for d in (device if isinstance(device, list) else [device])
        ]
        self.path, self.device = Path(os.path.abspath(path)), self._devices[0]
        #: What the last `build` or `add` of this object did.
        self.report = Report()
        store.require(self.path)
        self._lock = threading.Lock()
        self._state: Snapshot | None = None
        self._meta = self.snapshot().store.meta

    @classmethod
    def open(cls, path: PathLike, *, device: Device | list[Device] = None) -> "Index":
        """Open an index. Its vectors are mapped, not read. A list of cards shares the search."""
        return cls(path, device)

    @classmethod
    def build(
        cls,
        folders: PathLike | Sequence[PathLike],
        out: PathLike,
        *,
        encoder: Encoder | PathLike | None = None,
        prune: bool = False,
        distributed: bool = False,
        device: Device = None,
    ) -> "Index":
        """Index the photos and videos in `folders`. If `out` is an index, add what is new to it.

        `encoder` is siglip (the default), dinov2, bow, bow300, fisher, picodes, a model id or
        folder, another index's `encoder`, or a file that one was saved to.
        With `prune`, the items of files that are gone are deleted; a folder that has vanished
        can be named for that. No other item's id changes.
        With `distributed`, every process that `torchrun` started makes this call, and helps.
        """
        path = Path(os.path.abspath(out))
        with worker_group(distributed, device) as workers:
            if not workers.is_leader:
                building.help_leader(path, workers)
                return cls(path, workers.device)
            roots = building.find_roots(folders, path, prune=prune)
            if store.exists(path):
                index = cls(path, workers.device)
                building.check_same_encoder(index.encoder, encoder, index.encoder_identity)
            else:
                made = building.create_for_files(path, encoder, roots, workers.device)
                index = cls(path, workers.device)
                index.encoder = made
            index.report = building.add_files(path, index.encoder, roots, workers, prune)
        return index

    @classmethod
    def from_vectors(
        cls,
        vectors: Any,
        out: PathLike,
        *,
        names: Sequence[object] | None = None,
        device: Device = None,
    ) -> "Index":
        """A new index of (N, D) vectors, scored as they are. Row i has id i and path names[i]."""
        path, chosen = Path(os.path.abspath(out)), choose_device(device)
        report = building.create_from_vectors(path, as_matrix(vectors), names, chosen)
        index = cls(path, chosen)
        index.report = report
        return index

    def add(self, more: Any, *, names: Sequence[object] | None = None) -> Report:
        """Add folders or files or, to an index of vectors, an (n, D) batch."""
        more = more if isinstance(more, Tensor | np.ndarray) else as_list(more)
        if isinstance(more, list) and all(map(is_path, more)):
            roots, alone = building.find_roots(more, self.path), WorkerGroup(self.device)
            self.report = building.add_files(self.path, self.encoder, roots, alone, False)
        elif self.encoder:
            raise BrgpuError(
                f"This index holds {self.encoder_identity} vectors of files; give it folders or "
                "files."
            )
        else:
            self.report = building.add_matrix(self.path, as_matrix(more), names, self.device)
        return self.report

    def compress(self) -> None:
        """Train the cascade's codes now, even if the collection is too small to gain from them."""
        building.compress(self.path, self.device)

    def snapshot(self) -> Snapshot:
        """The last commit."""
        with self._lock, catalogue.transaction(self.path) as source:
            meta, known = source.meta(), self._state and self._state.store.meta
            if known and known["id"] != meta.get("id"):
                raise BrgpuError(f"The index {self.path} was replaced by another; open it again.")
            if self._state is None or known != meta:
                self._state = Snapshot(self.path, source, self._devices)
            return self._state

    @cached_property
    def encoder(self) -> Encoder | None:
        """What made its vectors; None for `from_vectors`."""
        if not self._meta["has_encoder"]:
            return None
        if not (path := self.path / store.ENCODER).exists():
            raise BrgpuError(f"The index {self.path} is damaged: {store.ENCODER} is missing.")
        encoder = load_encoder(path, self.device)
        self._check(encoder.identity, store.ENCODER)
        return encoder

    @property
    def encoder_identity(self) -> str:
        """The encoder's name and fingerprint, which concepts and pools must share."""
        return str(self._meta["encoder"])

    @property
    def reads_text(self) -> bool:
        """Whether it can be searched by words alone."""
        return bool(self.encoder and self.encoder.reads_text)

    def _check(self, identity: str, what: str) -> None:
        if identity != self.encoder_identity:
            raise BrgpuError(
                f"{what} is for {identity}, but the index {self.path} holds "
                f"{self.encoder_identity}."
            )

    def __len__(self) -> int:
        return self.snapshot().count

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, {len(self)} items, {self.encoder_identity})"

    @_retrying
    def info(self) -> dict[str, Any]:
        """What it holds. Every byte is read and checked for damage."""
        _ = self.encoder  # loading it checks it
        return self.snapshot().describe()

    def items(self) -> Iterator[Hit]:
        """Every item, by id, as hits with a score of 0."""
        snapshot = self.snapshot()
        for rows in snapshot.cascade.visible().split(1024):
            yield from snapshot.items.hits(rows)

    def sample(self, count: int) -> Hits:
        """About `count` items, drawn evenly: background for `Detector.train`, for one."""
        snapshot = self.snapshot()
        rows = snapshot.sample(_check_count("count", count) if count != 0 else 0)
        return Hits(snapshot.items.hits(rows))

    @_retrying
    def find(
        self, keys: Iterable[str | Hit], *, hidden: bool = False, copies: bool = False
    ) -> Hits:
        """The items that some keys name, in order. A key that names none is passed over.

        Args:
            keys: Values of `Hit.key`, from this or any earlier release; or hits.
            hidden: Also give items whose files are gone or have changed.
            copies: Give every file that shows a picture, and not only the first.
        """
        found = self.snapshot().items.find(_as_keys(keys), hidden=hidden, copies=copies)
        return Hits(hit for _, hit in found)

    @_retrying
    def edited(self, keys: Iterable[str | Hit]) -> dict[str, Hit]:
        """What became of pictures whose pixels were edited, and so have a new key and id.

        Args:
            keys: As for `find`.

        Returns:
            For each key that `find` passes over, the item that its file holds now, if any.
        """
        return self.snapshot().items.edited(_as_keys(keys))

    @_retrying
    def vectors(self, examples: Any) -> Tensor:
        """(n, D) float32 vectors of item ids, or of any other examples."""
        return Examples(examples, self.snapshot()).vectors(self.encoder)

    @_retrying
    def _fit(
        self, concept: Concept, pool: "Index | PathLike | None", solver: str = "dual"
    ) -> Concept:
        other = (
            self if pool is None else pool if isinstance(pool, Index) else Index(pool, self.device)
        )
        self._check(other.encoder_identity, f"The pool {other.path}")
        snapshot = (
            other if other.device == self.device else Index(other.path, self.device)
        ).snapshot()
        own = snapshot.store.meta["id"] == self._meta["id"]
        probe = snapshot.probe if own else None
        searched = None if own or not len(self) else self.snapshot().probe
        negatives = snapshot.pool(learning.pool_size(snapshot.store.vectors.dim, own))
        return learning.fit(concept, negatives, probe, solver, searched=searched)

    @_retrying
    def _evidence(self, right: Any, wrong: Any, concept: Concept | None) -> list[Evidence]:
        """Right and wrong examples, to start a concept with or to add to one."""
        snapshot = self.snapshot()
        examples = [Examples(given, snapshot) for given in (right, wrong)]
        held = len(concept.positives) + len(concept.negatives) if concept else 0
        learning.check_example_count(held + sum(map(len, examples)), snapshot.store.vectors.dim)
        runs = Runs(snapshot, concept.weights.to(self.device)) if concept else None
        return [own.evidence(self.encoder, runs) for own in examples]

    def learn(
        self,
        text: str | None = None,
        positives: Any = None,
        negatives: Any = None,
        *,
        web: Any = None,
        pool: "Index | PathLike | None" = None,
        solver: str = "dual",
    ) -> Concept:
        """Learn a concept from any mix of words and examples.

        Args:
            positives, negatives: Paths, folders, images, `Crop`s, hits, item ids or vectors.
            web: Fetch examples of `text` from commons (True), openverse, searxng:ADDRESS or brave.
            pool: An index of things that are not wanted. By default it is a random sample of
                this one, which is treated as unlabelled.
            solver: "dual", or the paper's "sgd".
        """
        check_text(text)
        right, wrong = self._evidence(positives, negatives, None)
        prior = right.vectors[:0]
        if (text or web) and self.encoder is None:
            raise BrgpuError(
                "An index of bare vectors cannot read words; give item ids or vectors."
            )
        if text and self.encoder and (self.encoder.reads_text or not web):
            prior = self.encoder.encode_text(text)[None]
        if web and self.encoder:
            from brgpu.retrieval.learn.web.fetch import web_vectors
            from brgpu.retrieval.learn.web.sources import web_source

            if not text:
                raise BrgpuError("A web search needs words to search for.")
            right = right.join(Evidence.of(web_vectors(web_source(web), text, self.encoder)))
        blank = Concept.blank(self.encoder_identity, text, prior)
        return self._fit(blank.marked(right, wrong), pool, solver)

    def refine(
        self,
        concept: Concept,
        right: Any = None,
        wrong: Any = None,
        *,
        pool: "Index | PathLike | None" = None,
    ) -> Concept:
        """Relevance feedback: learn again with these marks too.

        The last mark on a picture wins, and a mark on a video hit covers its whole span.

        Args:
            right, wrong: Hits, item ids, or any other examples that `learn` takes.
            pool: As for `learn`. A concept does not hold its pool, so give it again.
        """
        if not isinstance(concept, Concept):
            raise BrgpuError(f"Only a concept can be refined, not a {type(concept).__name__}.")
        self._check(concept.encoder, "The concept")
        return self._fit(concept.marked(*self._evidence(right, wrong, concept), on_hits=True), pool)

    def _concept(self, query: Any) -> Concept:
        """A concept as it is, or one learned from words or from pictures."""
        if isinstance(query, Concept):
            self._check(query.encoder, "The concept")
            return query
        if query is None or _is_weights(query):
            raise BrgpuError("A query here is a concept, words, or one or more pictures.")
        return self.learn(query) if isinstance(query, str) else self.learn(positives=query)

    def _scorer(self, query: Any) -> Scorer:
        if not _is_weights(query):
            concept = self._concept(query)
            wrong = LeftOut(concept.negatives, concept.negative_places)
            return Scorer(concept.weights.to(self.device), concept.bias, wrong)
        if tuple(np.shape(query)) != (self._meta["dim"],):
            raise BrgpuError(
                "A query is a concept, words, pictures, or a weight vector of shape "
                f"({self._meta['dim']},)."
            )
        matrix = as_matrix(query[None] if isinstance(query, Tensor) else [query])
        weights = next(float_blocks(matrix)).to(self.device)
        return Scorer(weights[0], 0.0, LeftOut(weights[:0]))

    @_retrying
    def search(
        self,
        query: Any,
        k: int = 50,
        *,
        exact: bool = False,
        folder: Any = None,
        media: str | None = None,
        colour: Any = None,
        within: Any = None,
        fold: bool | float = False,
        after: Hit | None = None,
    ) -> Hits:
        """The best k items, best first. Ties go to the lower id.

        A run of matching frames in a video is one hit. What a concept holds as wrong is left out.

        Args:
            query: A concept; words; images, `Crop`s, hits or `Path`s to search by; or (D,) weights.
            exact: Score every item, without the cascade.
            folder, media, colour, within: Only items in any of these folders; of this kind, photo
                or video; with all of these colours; among these hits or ids.
            fold: True leaves out the resized, recompressed or lightly edited copies of better
                hits. A number leaves out the hits whose vectors have that cosine to a better one's.
            after: The last hit of the page before.
        """
        k = _check_count("k", k)
        if not isinstance(after, Hit | None):
            raise BrgpuError(f"after= takes the last hit of the page before, not {after!r}.")
        if not isinstance(fold, Real):
            raise BrgpuError(f"fold= takes True, False or a cosine, not {fold!r}.")
        scorer = query if isinstance(query, Scorer) else self._scorer(query)
        snapshot = self.snapshot()
        among = snapshot.filters.rows(folder, media, colour, within)
        return rank(snapshot, scorer, k, among=among, exact=exact, fold=fold, after=after)

    def suggest(self, concept: Concept | str, k: int = 10, **filters: Any) -> Hits:
        """The k unmarked items whose marks would teach the concept most.

        Args:
            filters: Any options of `search`.
        """
        k = _check_count("k", k)
        concept = self._concept(concept)
        known = torch.cat([concept.positives, concept.negatives]).to(self.device)
        marked = LeftOut(known, [*concept.positive_places, *concept.negative_places])
        scorer = replace(self._scorer(concept), left_out=marked)
        hits = self.search(scorer, learning.CANDIDATES * k, **filters)
        scores = torch.tensor([hit.score for hit in hits], device=self.device)
        vectors = self.snapshot().vectors([hit.id for hit in hits])
        return Hits(hits[i] for i in learning.informative(vectors, scores, known, k).tolist())

    def senses(
        self,
        query: Concept | str,
        count: int | None = None,
        *,
        k: int = 10,
        pool: "Index | PathLike | None" = None,
        **filters: Any,
    ) -> list[Sense]:
        """A query's meanings, commonest first: clusters of its examples or its best hits."""
        concept = self._concept(query)
        if count is not None:
            _check_count("The number of senses", count)
        x = concept.positives.to(self.device)
        if len(x) < 20:
            x = self.vectors(self.search(concept, max(12, min(100, len(self) // 20)), **filters))
        if not len(x):
            return []
        groups, found = find_senses(x, count), []
        for rows in groups:
            # Only the cores are trusted: the edge of a cluster may belong to another.
            right, *wrong = (
                x[g[: (len(g) + 1) // 2]] for g in [rows, *(g for g in groups if g is not rows)]
            )
            marked = concept.without_positives().marked(right, torch.cat([x[:0], *wrong]))
            sense = self._fit(marked, pool)
            found.append(Sense(sense, self.search(sense, k, **filters)))
        return found

    def find_instance(
        self, examples: Any, k: int = 50, *, shortlist: int = 50, **filters: Any
    ) -> Hits:
        """This very building, logo or painting: the most similar items, re-ranked by geometry.

        Hits whose `inliers` reach 15 come first, by that number; the others keep their order.
        """
        examples = as_list(examples)
        depth = max(_check_count("k", k), _check_count("shortlist", shortlist))
        hits = self.search(self.learn(positives=examples), depth, **filters)
        items = self.snapshot().items
        images = [
            image.source
            if (item := as_id(image.source)) is None
            else items.hits(items.rows([item]), dead=True)[0]
            for image in expand(examples)
            if not isinstance(image.source, ImageError)
        ]
        counts = Verifier(images, self.device).count(hits[:shortlist])
        hits[:shortlist] = [replace(hit, inliers=n) for hit, n in zip(hits, counts, strict=False)]
        return Hits(
            sorted(
                hits, key=lambda h: -h.inliers if h.inliers and h.inliers >= ENOUGH_INLIERS else 0
            )[:k]
        )
