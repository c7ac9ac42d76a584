"""An open index, and what it holds."""

import threading
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from brgpu.devices import Device, choose_device
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.identity import same_encoder
from brgpu.encoding.registry import load_encoder
from brgpu.errors import BrgpuError
from brgpu.images.load import as_list
from brgpu.retrieval.arguments import (
    ExamplesLike,
    ItemsLike,
    KeysLike,
    absolute_path,
    as_keys,
    check_count,
)
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.ingest.files import Report
from brgpu.retrieval.learn.examples import Examples
from brgpu.retrieval.search.objects import all_objects
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store import folder as store
from brgpu.storage.atomic import PathLike

P = ParamSpec("P")
T = TypeVar("T")
Opened = TypeVar("Opened", bound="IndexContents")


def retrying(method: Callable[Concatenate[Opened, P], T]) -> Callable[Concatenate[Opened, P], T]:
    """Begin again if the call fails because a prune or new codes took its files away meanwhile."""

    @wraps(method)
    def call(self: Opened, /, *args: P.args, **options: P.kwargs) -> T:
        while True:
            columns = self._latest and self._latest.store.columns.keys()
            try:
                return method(self, *args, **options)
            except (BrgpuError, FileNotFoundError):
                if columns is None or self.snapshot().store.columns.keys() == columns:
                    raise

    return call


class IndexContents:
    """The part of `Index` that opens a folder and looks items up."""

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
        return store.detail_of(self._meta)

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

    @retrying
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

    @retrying
    def sample(self, count: int) -> Hits:
        """Draw some items evenly, and the same ones each time: background for training, for one.

        Args:
            count: About how many.

        Returns:
            Hits with a score of 0, in the order of the ids.
        """
        snapshot = self.snapshot()
        return Hits(snapshot.items.hits(snapshot.sample(check_count("count", count, least=0))))

    @retrying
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

    @retrying
    def edited(self, keys: KeysLike) -> dict[str, Hit]:
        """Say what became of pictures whose pixels were edited, and so have a new key and id.

        Args:
            keys: As for `find`.

        Returns:
            For each key that `find` gives nothing for, the item that its file holds now, if any.
        """
        return self.snapshot().items.edited(as_keys(keys))

    @retrying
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
        rows = snapshot.filters.rows(within=as_list(items))
        assert rows is not None
        return Hits(all_objects(snapshot.items.hits(rows, dead=True), snapshot))

    @retrying
    def vectors(self, examples: ExamplesLike) -> Tensor:
        """Look up or encode vectors.

        Args:
            examples: Hits, item ids, or any other examples that `learn` takes.

        Returns:
            (n, D) float32 on `device`, in the order given. A folder stands for its images.
        """
        return Examples(examples, self.snapshot()).vectors(self.encoder)
