"""The index that users hold."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from brgpu.devices import Device, choose_device
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.registry import load_encoder
from brgpu.errors import BrgpuError
from brgpu.features.team import Team, gathered
from brgpu.images.load import as_list, expand, is_path
from brgpu.retrieval import building, catalogue, learning, store
from brgpu.retrieval.concept import Concept, same_vectors
from brgpu.retrieval.examples import check_text, example_vectors, item_id
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.ingest import Report
from brgpu.retrieval.instance import ENOUGH_INLIERS, Verifier
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.ranking import rank
from brgpu.retrieval.senses import Sense, find_senses
from brgpu.retrieval.snapshot import Snapshot
from brgpu.storage.atomic import PathLike

P = ParamSpec("P")
T = TypeVar("T")

_BARE_DUPLICATES = 0.98  # the cosine at which an index of bare vectors folds


def _unhurried(
    method: Callable[Concatenate["Index", P], T],
) -> Callable[Concatenate["Index", P], T]:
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
        With `prune`, the items of files that are gone are deleted, and the others get new ids.
        With `distributed`, every process that `torchrun` started makes this call, and helps.
        """
        path = Path(os.path.abspath(out))
        with gathered(distributed, device) as team:
            if not team.leads:
                building.help_leader(team)
                return cls(path, team.device)
            roots = building.find_roots(folders)
            if store.exists(path):
                index = cls(path, team.device)
                building.check_same_encoder(index.encoder, encoder, index.encoder_identity)
            else:
                made = building.create_for_files(path, encoder, roots, team.device)
                index = cls(path, team.device)
                index.encoder = made
            index.report = building.add_files(path, index.encoder, roots, team, prune)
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
            roots, alone = building.find_roots(more), Team(self.device)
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

    @_unhurried
    def info(self) -> dict[str, Any]:
        """What it holds. Every byte is read and checked for damage."""
        _ = self.encoder  # loading it checks it
        return self.snapshot().describe()

    def items(self) -> Iterator[Hit]:
        """Every item, by id, as hits with a score of 0."""
        snapshot = self.snapshot()
        for rows in snapshot.cascade.visible().split(1024):
            yield from snapshot.hits(rows, torch.zeros(len(rows)))

    def sample(self, count: int) -> Hits:
        """About `count` items, drawn evenly: background for `Detector.train`, for one."""
        rows = (snapshot := self.snapshot()).sample(count)
        return Hits(snapshot.hits(rows, torch.zeros(len(rows))))

    def find(self, keys: Iterable[str], *, hidden: bool = False, copies: bool = False) -> Hits:
        """An item for each `Hit.key` that has one; if asked, a `hidden` one, or all `copies`."""
        return Hits(self.snapshot().find(keys, hidden, copies))

    @_unhurried
    def vectors(self, examples: Any) -> Tensor:
        """(n, D) float32 vectors of item ids, or of any other examples."""
        return example_vectors(examples, self.snapshot(), self.encoder)

    @_unhurried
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
        return learning.fit(
            concept, snapshot.pool(own=own), snapshot.probe if own else None, solver
        )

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
        right, wrong = self.vectors(positives), self.vectors(negatives)
        prior = right[:0]
        if (text or web) and self.encoder is None:
            raise BrgpuError(
                "An index of bare vectors cannot read words; give item ids or vectors."
            )
        if text and self.encoder and (self.encoder.reads_text or not web):
            prior = self.encoder.encode_text(text)[None]
        if web and self.encoder:
            from brgpu.retrieval.web.fetch import web_vectors
            from brgpu.retrieval.web.sources import web_source

            if not text:
                raise BrgpuError("A web search needs words to search for.")
            right = torch.cat([right, web_vectors(web_source(web), text, self.encoder)])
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
        """Relevance feedback: learn again with these marks too. The last mark on a picture wins."""
        self._check(concept.encoder, "The concept")
        return self._fit(
            concept.marked(self.vectors(right), self.vectors(wrong), on_hits=True), pool
        )

    def _weights(self, query: Any) -> tuple[Tensor, float]:
        if isinstance(query, str):
            query = self.learn(query)
        if isinstance(query, Concept):
            self._check(query.encoder, "The concept")
            return query.weights.to(self.device), query.bias
        if not isinstance(query, Tensor | np.ndarray | list) or np.shape(query) != (
            self._meta["dim"],
        ):
            raise BrgpuError(
                f"A query is a concept, a text or a weight vector of shape ({self._meta['dim']},)."
            )
        return next(float_blocks(as_matrix([query] if isinstance(query, list) else query[None])))[
            0
        ].to(self.device), 0.0

    @_unhurried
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
        """The best k items for a concept, a text or a (D,) weight vector. Ties go to the lower id.

        Args:
            exact: Score every item, without the cascade.
            folder, media, colour, within: Only items in any of these folders; of this kind, photo
                or video; with all of these colours; among these hits or ids.
            fold: Leave out near-duplicates of better hits; a number is the cosine that counts.
            after: The last hit of the page before.
        """
        if k < 1:
            raise BrgpuError(f"k must be at least 1, not {k}.")
        weights, bias = self._weights(query)
        snapshot, rows = self.snapshot(), None
        if within is not None:
            ids = [i if isinstance(i, Hit) else item_id(i, snapshot) for i in as_list(within)]
            rows = snapshot.rows_of(ids)
        usual = self.encoder.duplicate_cosine if fold is True and self.encoder else _BARE_DUPLICATES
        cosine = usual if fold is True else float(fold) or None
        among = snapshot.filtered(folder, media, colour, rows)
        return rank(snapshot, weights, bias, k, among=among, exact=exact, fold=cosine, after=after)

    def suggest(self, concept: Concept | str, k: int = 10, **filters: Any) -> Hits:
        """The unmarked items whose marks would teach the concept most."""
        concept = self.learn(concept) if isinstance(concept, str) else concept
        known = torch.cat([concept.positives, concept.negatives]).to(self.device)
        hits = self.search(concept, len(known) + learning.CANDIDATES * k, **filters)
        x = self.vectors(hits)
        fresh = (~same_vectors(x, known)).nonzero()[:, 0]
        scores = torch.tensor([hit.score for hit in hits], device=self.device)
        return Hits(
            hits[i] for i in fresh[learning.informative(x[fresh], scores[fresh], known, k)].tolist()
        )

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
        concept = self.learn(query) if isinstance(query, str) else query
        if count is not None and count < 1:
            raise BrgpuError(f"The number of senses must be at least 1, not {count}.")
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
            sense = self._fit(
                replace(concept, positives=x[:0], by_mark=concept.by_mark[:0]).marked(
                    right, torch.cat([x[:0], *wrong])
                ),
                pool,
            )
            found.append(Sense(sense, self.search(sense, k, **filters)))
        return found

    def find_instance(
        self, examples: Any, k: int = 50, *, shortlist: int = 50, **filters: Any
    ) -> Hits:
        """This very building, logo or painting: the most similar items, re-ranked by geometry.

        Hits whose `inliers` reach 15 come first, by that number; the others keep their order.
        """
        examples = as_list(examples)
        hits = self.search(self.learn(positives=examples), max(k, shortlist), **filters)
        images = [self.snapshot().image_of(source) for source, _ in expand(examples)]
        counts = Verifier(images, self.device).count(hits[:shortlist])
        hits[:shortlist] = [replace(hit, inliers=n) for hit, n in zip(hits, counts, strict=False)]
        return Hits(
            sorted(
                hits, key=lambda h: -h.inliers if h.inliers and h.inliers >= ENOUGH_INLIERS else 0
            )[:k]
        )
