"""An index's folder (docs/formats.md): a committed state to read, and the one writer."""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from brgpu.detection.objects.regions import REGION_COUNTS
from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, MissingError
from brgpu.features.colours import COLOURS
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.ids import Ids
from brgpu.retrieval.store.records import Picture
from brgpu.retrieval.store.regions import StoredRegions
from brgpu.retrieval.store.shards import Column
from brgpu.retrieval.store.vectors import ROUNDING, Bits, Vectors
from brgpu.storage.atomic import replacing
from brgpu.storage.cache import Cache

ENCODER = "encoder.safetensors"

_LOCK = "writer.lock"
_SETTINGS = {
    "id": str,
    "dim": int,
    "binary": bool,
    "encoder": str,
    "has_encoder": bool,
    "commit": int,
    "codes": dict,
}
_DISPOSABLE = re.compile(
    r"\.[0-9a-f]{16}\.part|quantisers-\d+\.safetensors"
    r"|(vectors|colours|regions|coarse-\d+|fine-\d+)(\.\d+)?-\d+\.bin"
)


def detail_of(meta: dict[str, Any]) -> str:
    """An index's detail. Format versions 1 and 2 knew only the low one."""
    return str(meta.get("detail", "low"))


class Store:
    """One state of an index. Its columns have a row for each item, in the order of the ids.

    `meta["codes"]` holds the number of items ever added when the quantisers were `trained_on`
    them, which also names their files; the widths of the `coarse` and `fine` codes; and the
    `error_limit` above which an item is a misfit.
    """

    def __init__(self, folder: Path, source: Catalogue) -> None:
        self.folder = folder
        self.meta = source.meta()
        if not all(isinstance(self.meta.get(key), kind) for key, kind in _SETTINGS.items()):
            raise BrgpuError(f"The index {folder} is damaged: {catalogue.NAME} lacks its settings.")
        self.open(source)

    def open(self, source: Catalogue) -> None:
        """Take the columns that `meta` names."""
        self.generation = int(self.meta.get("generation", 0))
        self.ids = Ids(source.pruned())
        self.columns: dict[str, Column] = {}
        kind = Bits if self.meta["binary"] else Vectors
        dim = self.meta["dim"]
        self.vectors = kind(self._column("vectors", kind.width(dim), source), dim)
        self.colours = self._column("colours", len(COLOURS), source)
        self.detail = detail_of(self.meta)
        if self.detail not in REGION_COUNTS:
            raise BrgpuError(f"The index {self.folder} is damaged: its detail is unknown.")
        count = REGION_COUNTS[self.detail]
        regions = self._column("regions", StoredRegions.width(count), source)
        self.regions = StoredRegions(regions, count)
        self.open_codes(source)

    @property
    def _suffix(self) -> str:
        return f".{self.generation}" if self.generation else ""

    @property
    def plain_columns(self) -> list[Column]:
        """All but the vectors."""
        return [self.colours, self.regions.column, self.coarse, self.fine]

    def _column(self, name: str, width: int, source: Catalogue) -> Column:
        name += self._suffix
        self.columns[name] = column = Column(self.folder, name, width, source.extents(name))
        column.map()
        return column

    def open_codes(self, source: Catalogue) -> None:
        """Take the columns of codes that `meta` names, in place of any others."""
        uncoded = (self.vectors.column, self.colours, self.regions.column)
        self.columns = {column.name: column for column in uncoded}
        self.trained_on = int(self.meta["codes"].get("trained_on", 0))
        self.quantisers = self.folder / f"quantisers-{self.trained_on}.safetensors"
        self.coarse, self.fine = (
            self._column(
                f"{stage}-{self.trained_on}", int(self.meta["codes"].get(stage, 1)), source
            )
            for stage in ("coarse", "fine")
        )

    @property
    def previews(self) -> Cache:
        """Small pictures of its items. Pruning clears them."""
        return Cache("previews", self.meta["id"])

    def __len__(self) -> int:
        return len(self.vectors.column)

    @property
    def added_since_training(self) -> int:
        """How many of the last rows the quantisers have not been trained on, at most."""
        ever_added = len(self) + int(self.meta.get("pruned", 0))
        return min(len(self), ever_added - self.trained_on)

    @property
    def checked_codes(self) -> int:
        """How many rows, from the first, have a code that fits or are listed as misfits."""
        if "error_limit" in self.meta["codes"]:
            return len(self.coarse)
        # Format versions 1 and 2 listed none, so only the rows of their training can be trusted.
        return min(len(self.coarse), len(self) - self.added_since_training)

    @property
    def next_id(self) -> int:
        """The id that the next item will get."""
        return len(self) + self.ids.deleted

    def rows(self, ids: Tensor | Sequence[int]) -> Tensor:
        """The (n,) rows, on the CPU, of those of these items that this state holds."""
        rows = self.ids.rows(torch.as_tensor(ids, dtype=torch.long))
        return rows[(rows >= 0) & (rows < len(self))]


class Writer(Store):
    """The state that the next commit will make visible. Until then, readers see nothing of it."""

    def __init__(self, folder: Path, source: Catalogue) -> None:
        super().__init__(folder, source)
        self.catalogue = source
        if source.upgraded:
            self._link_replaced_records()

    def _link_replaced_records(self) -> None:
        """Format versions 1 and 2 took a file for a new one whenever any of its bytes changed."""
        for old, new in self.catalogue.replaced_records():
            if not (old.key and new.key):
                continue
            if self.encode_alike(
                self.catalogue.pictures(old.ids), self.catalogue.pictures(new.ids)
            ):
                self.catalogue.put_digest(old.key, new.key)
            else:
                self.catalogue.set_successor(old.key, new.key)

    def encode_alike(
        self, old: Sequence[Picture], new: Sequence[Picture], tolerance: float | None = None
    ) -> bool:
        """Whether two files' pictures agree in all that is stored of them, up to rounding.

        Then one was saved from the other without loss, or only its metadata was edited. With a
        `tolerance`, vectors may differ by that share of their length, and colours are not compared.
        """
        # The earlier formats recorded only the times.
        compared = slice(1, None) if old[0].hash else slice(1, 2)
        if [picture[compared] for picture in old] != [picture[compared] for picture in new]:
            return False
        pairs = self.rows([picture.id for picture in (*old, *new)]).view(2, -1)
        for old_rows, new_rows in pairs.split(256, dim=1):
            before, after = self.vectors.read(old_rows), self.vectors.read(new_rows)
            if ((after - before).norm(dim=1) > (tolerance or ROUNDING) * before.norm(dim=1)).any():
                return False
            if not (tolerance or self.colours.read(old_rows).equal(self.colours.read(new_rows))):
                return False
        return True

    def append(self, vectors: Tensor, colours: Tensor, regions: Tensor | None) -> None:
        """Add n pictures' (n, D) vectors, (n, 11) colours and, if it keeps any, packed regions."""
        self.vectors.append(vectors)
        self.colours.append(colours)
        if regions is not None:
            self.regions.column.append(regions)

    def savepoint(self) -> Callable[[], None]:
        """A function that takes back the rows appended from now on, until the next commit."""
        saved = [(column, deepcopy(column.extents)) for column in self.columns.values()]

        def roll_back() -> None:
            for column, extents in saved:
                column.restore(extents)

        return roll_back

    def commit(self) -> None:
        """Sync the shards, commit the catalogue, then delete the files that it no longer names."""
        for column in self.columns.values():
            column.flush()
        self.meta["commit"] += 1
        self.catalogue.set_state(self.meta, {name: c.extents for name, c in self.columns.items()})
        self.catalogue.commit()
        used = {c.path(i) for c in self.columns.values() for i in range(len(c.extents))} | {
            self.quantisers
        }
        for path in self.folder.iterdir():
            if _DISPOSABLE.fullmatch(path.name) and path not in used:
                with suppress(OSError):  # on Windows, a reader may still have it mapped
                    path.unlink()


def exists(folder: Path) -> bool:
    """Whether there is an index here."""
    return (folder / catalogue.NAME).exists()


def require(folder: Path) -> None:
    """Say why `folder` is no index, if it is none."""
    if not folder.exists():
        raise MissingError(f"There is no index at {folder}.")
    if not exists(folder):
        raise BrgpuError(f"{folder} is no brgpu index, or is damaged: it has no {catalogue.NAME}.")


def require_free(folder: Path) -> None:
    """Refuse a place that holds anything but what a killed `create` left."""
    ours = folder.is_dir() and all(
        p.name == _LOCK
        or p.name.startswith(".")
        or (p.name == ENCODER and (folder / _LOCK).exists())
        for p in folder.iterdir()
    )
    if folder.exists() and not ours:
        what = (
            "is an index already"
            if exists(folder)
            else f"exists, and is no index or has lost its {catalogue.NAME}"
        )
        raise BrgpuError(f"{folder} {what}; choose another name.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise BrgpuError(
            f"Another process is writing to the index {folder}; try again when it is done."
        ) from None
    with lock:
        yield


def new_settings(dim: int, encoder: Encoder | None, detail: str = "low") -> dict[str, Any]:
    """The `meta` of an index that has no rows yet."""
    return {
        "id": secrets.token_hex(8),
        "dim": dim,
        "binary": bool(encoder and encoder.binary),
        "encoder": encoder.identity if encoder else f"{dim}-D vectors",
        "has_encoder": encoder is not None,
        "detail": detail,
        "commit": 0,
        "codes": {},
    }


def create(
    folder: Path,
    dim: int,
    encoder: Encoder | None,
    fitted_on: int | None = None,
    detail: str = "low",
) -> None:
    """Make an empty index. It exists from the moment that its catalogue does."""
    require_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    meta = new_settings(dim, encoder, detail) | {"fitted_on": fitted_on}
    with _locked(folder):
        require_free(folder)
        if encoder:
            encoder.save(folder / ENCODER)
        with replacing(folder / catalogue.NAME) as temporary:
            catalogue.create(temporary, meta)


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """The one writer. What it has not committed when the block ends is discarded."""
    with _locked(folder), catalogue.transaction(folder, write=True) as source:
        yield Writer(folder, source)


def discard_if_empty(folder: Path) -> None:
    """Undo `create`, if no item has been committed since."""
    with writing(folder) as writer:
        if len(writer):
            return
        for path in (folder / catalogue.NAME, folder / ENCODER, *folder.glob("vectors-*.bin")):
            path.unlink(missing_ok=True)
    with suppress(OSError):
        (folder / _LOCK).unlink(missing_ok=True)
        folder.rmdir()
