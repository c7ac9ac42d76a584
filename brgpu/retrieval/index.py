"""The index that users hold."""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, Unpack

import numpy as np
import torch
from torch import Tensor

from brgpu.detection.objects.regions import TRAITS, Detail
from brgpu.devices import Device, choose_device
from brgpu.distributed import WorkerGroup, worker_group
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.identity import same_encoder
from brgpu.encoding.registry import (
    EncoderLike,
    choose_for_index,
    is_fitted_on_photos,
    load_encoder,
    make_encoder,
)
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import ImagesLike, as_list, expand, is_path
from brgpu.retrieval.arguments import (
    ExamplesLike,
    ItemsLike,
    KeysLike,
    Matrix,
    Media,
    PathsLike,
    Query,
    SearchOptions,
    Solver,
    absolute_path,
    as_keys,
    check_count,
    check_text,
    is_weights,
)
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.encoded import check_detail, choose_detail
from brgpu.retrieval.evidence import Evidence
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.ingest import building, upgrade
from brgpu.retrieval.ingest.files import Report
from brgpu.retrieval.learn import learning
from brgpu.retrieval.learn.examples import Examples, Marks, gather_evidence
from brgpu.retrieval.learn.fitting import fit_pictures, fit_regions
from brgpu.retrieval.learn.objects import Bag, retract
from brgpu.retrieval.learn.relearn import find_sources
from brgpu.retrieval.learn.senses import FEW_EXAMPLES, Sense, split_into_senses
from brgpu.retrieval.matrices import as_matrix
from brgpu.retrieval.search.instance import rerank_by_geometry
from brgpu.retrieval.search.objects import all_objects, region_vectors
from brgpu.retrieval.search.ranking import rank
from brgpu.retrieval.search.scorer import concept_scorer, weights_scorer
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store import folder as store
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import kind_of

if TYPE_CHECKING:
    from brgpu.retrieval.learn.web.sources import WebSource

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("brgpu")


def _retrying(method: Callable[Concatenate["Index", P], T]) -> Callable[Concatenate["Index", P], T]:
    """Begin again if the call fails because a prune or new codes took its files away meanwhile."""

    @wraps(method)
    def call(self: "Index", /, *args: P.args, **options: P.kwargs) -> T:
        while True:
            columns = self._latest and self._latest.store.columns.keys()
            try:
                return method(self, *args, **options)
            except (BrgpuError, FileNotFoundError):
                if columns is None or self.snapshot().store.columns.keys() == columns:
                    raise

    return call


class Index:
    """A searchable collection, kept in a folder. Make one with `build`, `from_vectors` or `open`.

    An *item* is a photo, a sampled video frame or a bare vector. Each has an id and a vector of D
    numbers and, unless the `detail` is low, *regions*: boxes round likely objects, each with a
    vector too. Every call sees the last commit, from whichever process made it.

    Attributes:
        path: Its folder, as an absolute path.
        device: Where it searches and learns.
        report: What the last `build` or `add` on this object did.

    >>> import torch
    >>> index = Index.from_vectors(torch.eye(3), "axes.brgpu", names=["x", "y", "z"])
    >>> [hit.path for hit in index.search([0.0, 2.0, 1.0], k=2)]
    ['y', 'z']
    >>> concept = index.refine(index.learn(positives=0), wrong=2)
    >>> [hit.path for hit in index.search(concept)]
    ['x', 'y']
    """

    def __init__(self, path: PathLike, device: Device | list[Device] = None) -> None:
        devices = device if isinstance(device, list) else [device]
        self._devices = [choose_device(name) for name in devices]
        self.device = self._devices[0]
        self.path = absolute_path("An index", path)
        self.report = Report()
        store.require(self.path)
        self._lock = threading.Lock()
        self._latest: Snapshot | None = None
        self._meta: dict[str, Any] = {}
        self._meta = self.snapshot().store.meta

    # Making and changing an index

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        encoder: EncoderLike | None = None,
        device: Device | list[Device] = None,
    ) -> "Index":
        """Open an index. Its vectors are mapped into memory, and not read.

        Args:
            path: Its folder.
            encoder: Your own `Encoder` that it was built with, which is needed only to encode new
                images or words; or the new place of its model folder. Any other is refused.
            device: By default CUDA if it works. Several cards share each search among them.

        Returns:
            The index, which follows any later commits.
        """
        index = cls(path, device)
        if encoder is not None:
            index.encoder = choose_for_index(index.encoder, index.encoder_identity, encoder)
        return index

    @classmethod
    def build(
        cls,
        folders: PathsLike,
        out: PathLike,
        *,
        encoder: EncoderLike | None = None,
        detail: Detail | None = None,
        prune: bool = False,
        distributed: bool = False,
        device: Device = None,
    ) -> "Index":
        """Index photos and videos, or bring an index of them up to date.

        Args:
            folders: One or more folders or files.
            out: The index's folder. If it exists, only pixels that it has not seen are encoded.
            encoder: siglip2 (the default), siglip, dinov2, bow, bow300, fisher or picodes; a
                model's id or folder; an `Encoder`, such as a `TorchEncoder` or another index's; or
                a file that one of brgpu's was saved to. An existing index keeps its own.
            detail: "low" keeps one vector of a picture. "normal", the default with siglip2, adds
                32 regions. "high" finds 64 in tiles, and takes seven times as long. An existing
                index keeps its own.
            prune: Delete the items of the files that are gone from `folders`, which may name one
                that has vanished. No other item's id changes.
            distributed: Every process that `torchrun` started makes this call, and helps.
            device: By default CUDA if it works.

        Returns:
            The index, whose `report` says what was added, hidden and skipped.
        """
        path = absolute_path("out", out)
        check_detail(detail)
        with worker_group(distributed, device) as workers:
            if not workers.is_leader:
                used = building.help_leader(path, workers, encoder)
                return cls.open(path, encoder=used, device=workers.device)
            roots = building.find_roots(folders, path, prune=prune)
            if store.exists(path):
                index = cls.open(path, encoder=encoder, device=workers.device)
                building.require_detail(path, index.detail, detail)
                building.remember_model_folder(path, index.encoder)
            else:
                made = building.create_for_files(path, encoder, detail, roots, workers.device)
                index = cls(path, workers.device)
                index.encoder = made
            index.report = building.add_files(path, index.encoder, roots, workers, prune=prune)
        return index

    @classmethod
    def from_vectors(
        cls,
        vectors: Matrix,
        out: PathLike,
        *,
        names: Sequence[object] | None = None,
        device: Device = None,
    ) -> "Index":
        """Make a new index of your own vectors, which are scored as they are, without normalising.

        Args:
            vectors: (N, D) finite numbers. Row i gets the id i.
            out: A folder that does not exist, or is empty.
            names: N names, which hits give as their `path`.
            device: By default CUDA if it works.

        Returns:
            The index, to which `add` can append further vectors.
        """
        path = absolute_path("out", out)
        device = choose_device(device)
        report = building.create_from_vectors(path, as_matrix(vectors), names, device)
        index = cls(path, device)
        index.report = report
        return index

    def add(self, more: PathsLike | Matrix, *, names: Sequence[object] | None = None) -> Report:
        """Add to the index.

        Args:
            more: Folders or files or, for an index of vectors, (n, D) more of them.
            names: For vectors, n names.

        Returns:
            What was done, which is also kept as `report`.
        """
        given = more if isinstance(more, Tensor | np.ndarray) else as_list(more)
        if isinstance(given, list) and all(map(is_path, given)):
            roots = building.find_roots(given, self.path)
            self.report = building.add_files(
                self.path, self.encoder, roots, WorkerGroup(self.device)
            )
        elif self._meta["has_encoder"]:
            raise BrgpuError(
                f"This index holds {self.encoder_identity} vectors of files; give it folders or "
                "files."
            )
        else:
            self.report = building.add_matrix(self.path, as_matrix(given), names, self.device)
        return self.report

    def upgrade(
        self, out: PathLike, *, encoder: EncoderLike | None = None, detail: Detail | None = None
    ) -> "Index":
        """Make a copy with another encoder or detail, and leave this index as it is.

        Every picture keeps its id and key, and the page its marks and boxes. Hidden items are left
        out, as by a prune. A run that is stopped goes on when it is started again.

        Args:
            out: A folder that does not exist, or is empty.
            encoder, detail: As for `build`, and with its defaults.

        Returns:
            The copy. Its `relearn` takes saved concepts over.
        """
        path = absolute_path("out", out)
        check_detail(detail)
        upgrade.check_upgrade(self.path, path)
        stills = self.sample(2000) if is_fitted_on_photos(encoder) else []
        made = make_encoder(encoder or building.DEFAULT_ENCODER, stills, self.device)
        with upgrade.upgrading(self.path, path, made, choose_detail(made, detail)) as (
            staged,
            report,
        ):
            Index.open(staged, encoder=made, device=self.device)._relearn_page(self)
        index = Index.open(path, encoder=made, device=self.device)
        index.report = report
        return index

    def _relearn_page(self, old: "Index") -> None:
        """Replace the concepts among the page's files. Their examples are beside them."""
        files = sorted((self.path / upgrade.PAGE).glob("*/*-*"))
        for path in (path for path in files if kind_of(path) == "concept"):
            project, _, _ = path.name.partition("-")
            examples = [file for file in files if re.fullmatch(rf"{project}-\d+", file.name)]
            try:
                self.relearn(Concept.load(path), old, examples).save(path)
            except BrgpuError as error:
                log.warning("A meaning that was chosen on the page is dropped. %s", error)
                path.unlink()

    def compress(self) -> None:
        """Train the cascade's codes now, even if the collection is too small to gain from them."""
        building.compress(self.path, self.device)

    # What it holds

    def snapshot(self) -> Snapshot:
        """Return the last commit, as brgpu's own modules use it."""
        with self._lock, catalogue.transaction(self.path) as source:
            meta = source.meta()
            if self._meta and self._meta["id"] != meta.get("id"):
                raise BrgpuError(f"The index {self.path} was replaced by another; open it again.")
            if self._latest is None or self._latest.store.meta != meta:
                self._latest = Snapshot(self.path, source, self._devices)
            return self._latest

    @cached_property
    def encoder(self) -> Encoder | None:
        """What made its vectors, or None if they were given to `from_vectors`."""
        if not self._meta["has_encoder"]:
            return None
        if not (path := self.path / store.ENCODER).exists():
            raise BrgpuError(f"The index {self.path} is damaged: {store.ENCODER} is missing.")
        encoder = load_encoder(path, self.device)
        self.require_encoder(encoder.identity, store.ENCODER)
        return encoder

    @property
    def encoder_identity(self) -> str:
        """The encoder's name and fingerprint, which concepts and pools must share."""
        return str(self._meta["encoder"])

    @property
    def detail(self) -> str:
        """How much it keeps of a picture: "low", "normal" or "high", as for `build`."""
        return str(self._meta.get("detail", "low"))

    @property
    def reads_text(self) -> bool:
        """Whether it can be searched by words alone."""
        return bool(self.encoder and self.encoder.reads_text)

    def require_encoder(self, identity: str, what: str) -> None:
        """Refuse something that was made with another encoder than this index's.

        Args:
            identity: That of its encoder, such as a concept's `encoder`.
            what: How the error names it.
        """
        if not same_encoder(identity, self.encoder_identity):
            raise BrgpuError(
                f"{what} is for {identity}, but the index {self.path} holds "
                f"{self.encoder_identity}, of another model. `brgpu upgrade` converts indexes "
                "and their concepts."
            )

    def __getstate__(self) -> dict[str, object]:
        """An index is pickled by its path, so that another process can search it too."""
        return vars(self) | {"_lock": None, "_latest": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """The number of items, less the hidden ones, whose files are gone or have changed."""
        return self.snapshot().count

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, {len(self)} items, {self.encoder_identity})"

    @_retrying
    def info(self) -> dict[str, Any]:
        """Read every byte, raise if any is damaged, and say what the index holds.

        Returns:
            The numbers of `items` and `hidden` items, the `encoder`, its `model` and
            `dimensions`, the `detail`, whether the `cascade` is in use, the size in `bytes`, and
            each `skipped` file's path and reason.
        """
        encoder = self.encoder  # loading it checks it
        return ({"model": encoder.name} if encoder else {}) | self.snapshot().describe()

    def items(self) -> Iterator[Hit]:
        """Yield every item in the order of the ids, as a hit with a score of 0."""
        snapshot = self.snapshot()
        for rows in snapshot.cascade.visible().split(1024):
            yield from snapshot.items.hits(rows)

    @_retrying
    def sample(self, count: int) -> Hits:
        """Draw some items evenly, and the same ones each time: background for training, for one.

        Args:
            count: About how many.

        Returns:
            Hits with a score of 0, in the order of the ids.
        """
        snapshot = self.snapshot()
        return Hits(snapshot.items.hits(snapshot.sample(check_count("count", count, least=0))))

    @_retrying
    def find(self, keys: KeysLike, *, hidden: bool = False, copies: bool = False) -> Hits:
        """Look items up by their keys.

        Args:
            keys: Values of `Hit.key`, from this or any earlier release; or hits.
            hidden: Also give items whose files are gone or have changed.
            copies: Give every file that shows a picture, and not only the first.

        Returns:
            Hits with a score of 0, in the order of `keys`. A key that names no item gives none.
        """
        found = self.snapshot().items.find(as_keys(keys), hidden=hidden, copies=copies)
        return Hits(hit for _, hit in found)

    @_retrying
    def edited(self, keys: KeysLike) -> dict[str, Hit]:
        """Say what became of pictures whose pixels were edited, and so have a new key and id.

        Args:
            keys: As for `find`.

        Returns:
            For each key that `find` gives nothing for, the item that its file holds now, if any.
        """
        return self.snapshot().items.edited(as_keys(keys))

    @_retrying
    def objects(self, items: ItemsLike) -> Hits:
        """List the regions of pictures, whatever they show.

        Args:
            items: One or many hits or item ids.

        Returns:
            An object for each region, by picture and then by `region`, which puts the likeliest
            first. Its score is the chance, from 0 to 1, that its box fits an object.
        """
        snapshot = self.snapshot()
        snapshot.require_regions()
        rows = snapshot.filters.rows(None, None, None, as_list(items))
        assert rows is not None
        return Hits(all_objects(snapshot.items.hits(rows, dead=True), snapshot))

    @_retrying
    def vectors(self, examples: ExamplesLike) -> Tensor:
        """Look up or encode vectors.

        Args:
            examples: Hits, item ids, or any other examples that `learn` takes.

        Returns:
            (n, D) float32 on `device`, in the order given. A folder stands for its images.
        """
        return Examples(examples, self.snapshot()).vectors(self.encoder)

    # Learning

    def learn(
        self,
        text: str | None = None,
        positives: ExamplesLike | None = None,
        negatives: ExamplesLike | None = None,
        *,
        web: "bool | str | WebSource | None" = None,
        pool: "Index | PathLike | None" = None,
        solver: Solver = "dual",
    ) -> Concept:
        """Learn a concept from any mix of words and examples.

        Args:
            text: Words that name it. They need an encoder that reads words, or `web`.
            positives, negatives: Examples of it, and of what it is not: paths, folders, images,
                `Crop`s, hits, item ids or (D,) vectors; one or many, and 20,000 at most. A crop, or
                a hit on an object, shows which box is meant.
            web: Fetch examples of `text` from commons (True), openverse, searxng:ADDRESS or brave.
            pool: An index of things that are not wanted, to learn against. By default it is a
                random sample of this one, which is treated as unlabelled.
            solver: "dual", which is exact, or the paper's "sgd", which makes no use of words.
                It and `pool` apply to whole pictures, and not to regions.

        Returns:
            A concept to `search` for, `refine` or save.
        """
        check_text(text)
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
        return self._fit(blank.marked(right, wrong), pool, solver, bags)

    def refine(
        self,
        concept: Concept,
        right: ExamplesLike | None = None,
        wrong: ExamplesLike | None = None,
        *,
        pool: "Index | PathLike | None" = None,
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

    def relearn(self, concept: Concept, old: "Index", images: ImagesLike | None = None) -> Concept:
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
        if not (text or sources.examples):
            return self.learn(None, sources.right, sources.wrong)
        start = self.learn(text, sources.examples)
        return self.refine(start, sources.right, sources.wrong)

    @_retrying
    def _evidence(
        self, right: ExamplesLike | None, wrong: ExamplesLike | None, concept: Concept | None
    ) -> Marks:
        return gather_evidence(right, wrong, concept, self.snapshot(), self.encoder)

    def _open_pool(self, pool: "Index | PathLike | None", concept: Concept) -> "Index":
        if pool is None and concept.pool and not store.exists(Path(concept.pool)):
            raise BrgpuError(
                f"The concept was learned against the pool {concept.pool}, which is gone. Give "
                "its new place as the pool or, to do without one, this index."
            )
        if pool is None:
            pool = concept.pool or self
        if not (isinstance(pool, Index) and pool.device == self.device):
            pool = Index(pool.path if isinstance(pool, Index) else pool, self.device)
        self.require_encoder(pool.encoder_identity, f"The pool {pool.path}")
        return pool

    @_retrying
    def _fit(
        self,
        concept: Concept,
        pool: "Index | PathLike | None",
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

    # Searching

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

    @_retrying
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
        pool: "Index | PathLike | None" = None,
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
