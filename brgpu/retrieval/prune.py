"""Deleting the items of files that are gone. The rest move to new shards, in one commit."""

from collections.abc import Collection

import torch

from brgpu.progress import progress
from brgpu.retrieval.scan import is_under
from brgpu.retrieval.store import Store, Writer


def prune_hidden(writer: Writer, roots: Collection[str]) -> int:
    """Delete and count the hidden items under `roots`, except where those cannot be read."""
    source, kept = writer.catalogue, torch.ones(len(writer), dtype=torch.bool)
    own, spared = set(roots), source.skipped()
    doomed = [
        r for r in source.hidden_records() if is_under(r.name, own) and not is_under(r.name, spared)
    ]
    if not doomed:
        return 0
    for record in doomed:
        kept[record.first : record.first + record.count] = False
    count = int((~kept).sum())
    old = Store(writer.folder, source)
    writer.meta["generation"] = writer.generation + 1
    writer.meta["pruned"] = writer.meta.get("pruned", 0) + count
    writer.open(source)
    step = max(1, 2**22 // old.vectors.dim)
    for rows in progress(kept.nonzero()[:, 0].split(step), "Pruning"):
        writer.vectors.append(old.vectors.read(rows))  # a row's checksum includes its number
        for new, column in zip(writer.plain_columns, old.plain_columns, strict=True):
            new.append(column.verified().read(rows[rows < len(column)]))
    source.renumber(doomed, kept.cumsum(0).sub(1).numpy())
    writer.commit()
    writer.previews.clear()
    return count
