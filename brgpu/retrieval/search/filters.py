"""The rows that the filters of a search leave."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.features.colours import colour_number
from brgpu.images.load import as_list, is_path
from brgpu.retrieval.arguments import as_id
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.items import Items
from brgpu.retrieval.search.paths import find_paths
from brgpu.retrieval.search.periods import parse_period
from brgpu.retrieval.store.catalogue import Catalogue, Table, spread_ranges

# The share of a picture, out of 255, from which it has a colour. Neutral colours are everywhere.
_VIVID = 26
_NEUTRAL = 77
_FIRST_NEUTRAL = colour_number("brown")

log = logging.getLogger("brgpu")


class Filters:
    """The filters of `Index.search` on one commit. Each mask is (rows,) bool, on the CPU."""

    def __init__(self, items: Items) -> None:
        self._items = items
        self._store = items.store
        self._last_folders: dict[tuple[str, ...], Tensor] = {}  # the last filter, and its mask
        self._last_paths: dict[tuple[bytes, ...], Tensor] = {}

    def rows(
        self,
        folder: object = None,
        media: object = None,
        colour: object = None,
        within: object = None,
        taken: object = None,
    ) -> Tensor | None:
        """Apply the filters.

        Args:
            folder, media, colour, within, taken: As for `Index.search`.

        Returns:
            The rows that pass them all, in order, or None if there is no filter. Hidden rows may
            be among them.
        """
        masks = [self._colour(name) for name in as_list(colour)]
        if folders := as_list(folder):
            masks.append(self._folders(folders))
        if media is not None:
            masks.append(self._media(media))
        if within is not None:
            masks.append(self._within(_as_items(within)))
        if taken is not None:
            masks.append(self._taken(taken))
        return torch.stack(masks).all(0).nonzero()[:, 0] if masks else None

    def _mask(self, rows: Tensor) -> Tensor:
        return torch.zeros(len(self._store), dtype=torch.bool).index_fill_(0, rows, True)

    def _mask_of_files(self, files: Table) -> Tensor:
        ids = spread_ranges(files["first"], files["count"])
        return self._mask(self._store.rows(torch.from_numpy(ids)))

    def _folders(self, folders: Sequence[object]) -> Tensor:
        names = [os.fspath(folder) for folder in folders if is_path(folder)]
        if len(names) < len(folders):
            raise BrgpuError("folder= takes a path, or several.")
        key = (os.getcwd(), *names)
        if (mask := self._last_folders.get(key)) is None:
            with self._items.catalogue() as source:
                ids = torch.cat([_in_folder(source, name) for name in names])
            mask = self._mask(self._store.rows(ids))
            self._last_folders = {key: mask}
        return mask

    def _media(self, media: object) -> Tensor:
        if media not in ("photo", "image", "video"):
            raise BrgpuError(f"Unknown media '{media}'; choose photo or video.")
        with self._items.catalogue() as source:
            frames = self._mask(self._store.rows(source.frames()))
        return frames if media == "video" else ~frames

    def _colour(self, name: object) -> Tensor:
        number = colour_number(str(name))
        if len(self._store.colours) != len(self._store):
            raise BrgpuError("An index of bare vectors has no colours to filter by.")
        shares = [shard[:, number] for shard in self._store.colours.verified().map()]
        least = _VIVID if number < _FIRST_NEUTRAL else _NEUTRAL
        return torch.cat([torch.empty(0, dtype=torch.uint8), *shares]) >= least

    def _taken(self, taken: object) -> Tensor:
        period = parse_period(taken)
        dates = self._dates["taken"]
        return self._mask_of_files(self._dates[(dates >= period.start) & (dates < period.stop)])

    @cached_property
    def _dates(self) -> Table:
        """The files' dates. Where they are missing for a reason that can be mended, it says so."""
        if not self._store.meta["has_encoder"]:
            raise BrgpuError("An index of bare vectors has no dates to filter by.")
        with self._items.catalogue() as source:
            files = source.dates()
            unread = source.count_unread()
        if unread:
            problem = (
                f"{unread} of the {len(files)} files in {self._store.folder} were indexed by an "
                "earlier release, which stored no dates. Run `brgpu index` on their folders again "
                "to read them."
            )
            if unread == len(files):
                raise BrgpuError(problem)
            log.warning("%s", problem)
        elif len(files) and np.isnat(files["taken"]).all():
            log.warning("No file in %s says when it was taken.", self._store.folder)
        return files

    def _within(self, items: Sequence[object]) -> Tensor:
        hits = []
        paths = []
        ids = []
        for item in items:
            if isinstance(item, Hit):
                hits.append(item)
            elif isinstance(item, str | bytes | os.PathLike):
                paths.append(os.fsencode(item))
            elif (number := as_id(item)) is not None:
                ids.append(number)
            else:
                raise BrgpuError(f"within= takes paths, hits or ids, not {item!r:.80}.")
        mask = self._hits_and_ids(hits, ids)
        return mask | self._paths(paths) if paths else mask

    def _paths(self, paths: Sequence[bytes]) -> Tensor:
        key = (os.getcwdb(), *paths)
        if (mask := self._last_paths.get(key)) is None:
            with self._items.catalogue() as source:
                files = source.paths()
            mask = self._mask_of_files(files[find_paths(paths, files["path"].tolist())])
            self._last_paths = {key: mask}
        return mask

    def _hits_and_ids(self, hits: Sequence[Hit], ids: list[int]) -> Tensor:
        found = self._items.ids_of(hits)
        ids = ids + [number for number in found if number is not None]
        # A picture that this index lacks matches nothing, but a bare vector can only go by name.
        bare = [hit for hit, n in zip(hits, found, strict=True) if n is None and not hit.origin]
        if unnamed := [hit for hit in bare if hit.path is None]:
            raise BrgpuError(
                f"Item {unnamed[0].id} is a vector of another index, with no name to match it by. "
                "If both number their items alike, give its id."
            )
        rows = self._items.rows(ids)
        if bare:
            rows = torch.cat([rows, self._store.rows(self._items.named(bare))])
        return self._mask(rows)


def _as_items(within: object) -> list[object]:
    """One item, or any list, array or column of them, as a list."""
    if len(shape := getattr(within, "shape", ())) > 1:
        raise BrgpuError(
            f"within= takes one column of paths, hits or ids, not a table of shape {tuple(shape)}."
        )
    return as_list(within.tolist() if isinstance(within, Tensor | np.ndarray) else within)


def _in_folder(source: Catalogue, folder: str) -> Tensor:
    """A folder is a path from here or, if that holds no item, part of any indexed path."""
    if "\0" in folder:
        raise BrgpuError("A folder's name cannot hold a NUL.")
    names = {os.path.abspath(folder), os.path.realpath(folder)}
    ids = torch.cat([source.under(name) for name in names])
    if not len(ids) and not os.path.isabs(folder):
        ids = source.containing(os.path.normpath(folder))
    if not len(ids):
        raise BrgpuError(f"The index holds nothing from the folder {folder}.")
    return ids
