"""The index that users hold."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from brgpu.detection.objects.regions import Detail
from brgpu.devices import Device, choose_device
from brgpu.distributed import WorkerGroup, worker_group
from brgpu.encoding.registry import EncoderLike, choose_for_index, is_fitted_on_photos, make_encoder
from brgpu.errors import BrgpuError
from brgpu.images.load import as_list, is_path
from brgpu.retrieval.api.mining import IndexMining
from brgpu.retrieval.arguments import Matrix, PathsLike, absolute_path
from brgpu.retrieval.encoded import check_detail, choose_detail
from brgpu.retrieval.ingest import building, upgrade
from brgpu.retrieval.ingest.files import Report
from brgpu.retrieval.learn.page_concepts import relearn_page
from brgpu.retrieval.matrices import as_matrix
from brgpu.retrieval.store import folder as store
from brgpu.storage.atomic import PathLike


class Index(IndexMining):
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
            copy = Index.open(staged, encoder=made, device=self.device)
            relearn_page(staged / upgrade.PAGE, partial(copy.relearn, old=self))
        index = Index.open(path, encoder=made, device=self.device)
        index.report = report
        return index

    def compress(self) -> None:
        """Train the cascade's codes now, even if the collection is too small to gain from them."""
        building.compress(self.path, self.device)
