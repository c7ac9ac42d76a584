"""Deleting the items of files that are gone. The rest move to new shards, in one commit."""

from collections.abc import Collection

import torch

from brgpu.progress import progress
from brgpu.retrieval.ingest.scan import is_under
from brgpu.retrieval.store.folder import Store, Writer


def prune_hidden(writer: Writer, roots: Collection[str]) -> int:
    """Delete and count the hidden items under `roots`, except where those cannot be read."""
    source = writer.catalogue
    named = set(roots)
    unreadable = source.skipped()
    doomed = [
        record
        for record in source.hidden_records()
        if is_under(record.name, named) and not is_under(record.name, unreadable)
    ]
    if not doomed:
        return 0
    old = Store(writer.folder, source)
    deleted = old.rows([item for record in doomed for item in record.ids])
    kept = torch.ones(len(old), dtype=torch.bool).index_fill_(0, deleted, False)
    source.delete(doomed)
    writer.meta["generation"] = writer.generation + 1
    writer.meta["pruned"] = writer.meta.get("pruned", 0) + len(deleted)
    writer.open(source)
    step = max(1, 2**22 // old.vectors.dim)
    for rows in progress(kept.nonzero()[:, 0].split(step), "Pruning"):
        writer.vectors.append(old.vectors.read(rows))  # a row's checksum includes its number
        for new, column in zip(writer.plain_columns, old.plain_columns, strict=True):
            new.append(column.verified().read(rows[rows < len(column)]))
    writer.commit()
    writer.previews.clear()
    return len(deleted)
