"""The rows that the filters of a search leave."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.features.colours import colour_number
from brgpu.images.load import as_list, is_path
from brgpu.retrieval.arguments import as_id
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.items import Items
from brgpu.retrieval.store.catalogue import Catalogue

# The share of a picture, out of 255, from which it has a colour. Neutral colours are everywhere.
_VIVID = 26
_NEUTRAL = 77
_FIRST_NEUTRAL = colour_number("brown")


class Filters:
    """The filters of `Index.search` on one commit. Each mask is (rows,) bool, on the CPU."""

    def __init__(self, items: Items) -> None:
        self._items = items
        self._store = items.store
        self._last_folders: dict[tuple[str, ...], Tensor] = {}  # the last filter, and its mask

    def rows(self, folder: object, media: object, colour: object, within: object) -> Tensor | None:
        """The rows that pass every filter, hidden ones included, or None if there is no filter."""
        masks = [self._colour(name) for name in as_list(colour)]
        if folders := as_list(folder):
            masks.append(self._folders(folders))
        if media is not None:
            masks.append(self._media(media))
        if within is not None:
            masks.append(self._within(as_list(within)))
        return torch.stack(masks).all(0).nonzero()[:, 0] if masks else None

    def _mask(self, rows: Tensor) -> Tensor:
        return torch.zeros(len(self._store), dtype=torch.bool).index_fill_(0, rows, True)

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

    def _within(self, items: Sequence[object]) -> Tensor:
        hits = [item for item in items if isinstance(item, Hit)]
        ids = [number for item in items if (number := as_id(item)) is not None]
        if len(hits) + len(ids) < len(items):
            raise BrgpuError("within= takes hits or ids.")
        found = self._items.ids_of(hits)
        ids += [number for number in found if number is not None]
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
