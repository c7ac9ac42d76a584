"""From the cascade's rows to a page of hits: one a shot, near-duplicates folded on request."""

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.inner import inner
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.snapshot import Snapshot


def _one_a_shot(hits: list[Hit]) -> list[Hit]:
    best: dict[object, Hit] = {}
    for hit in hits:
        best.setdefault((hit.path, hit.span) if hit.span else hit.id, hit)
    return list(best.values())


def _distinct(hits: list[Hit], snapshot: Snapshot, cosine: float) -> list[Hit]:
    """The hits that are not like a better one that was kept."""
    kept: list[Hit] = []
    shown = torch.empty(0, snapshot.store.vectors.dim, device=snapshot.device)
    for first in range(0, len(hits), 256):
        part = hits[first : first + 256]
        x = F.normalize(
            snapshot.store.vectors.read(snapshot.checked(hit.id for hit in part)), dim=1
        )
        free, alike = (
            (inner(x, shown) < cosine).all(1).cpu().numpy(),
            (inner(x, x) >= cosine).cpu().numpy(),
        )
        for i, hit in enumerate(part):
            if free[i]:
                kept.append(hit)
                free[i + 1 :] &= ~alike[i, i + 1 :]
        shown = torch.cat([shown, x[torch.from_numpy(free).to(x.device)]])
    return kept


def rank(
    snapshot: Snapshot,
    weights: Tensor,
    bias: float,
    k: int,
    *,
    among: Tensor | None,
    exact: bool,
    fold: float | None,
    after: Hit | None,
) -> Hits:
    """The best k hits below `after`, searching deeper for as long as folding leaves too few."""
    depth = k
    while True:
        rows, scores = snapshot.cascade.search(weights, depth, among, exact)
        # In float64, adding the bias cannot tie scores that differed.
        hits = _one_a_shot(snapshot.hits(rows, scores.double() + bias))
        if fold is not None:
            hits = _distinct(hits, snapshot, fold)
        if after is not None:
            hits = [hit for hit in hits if (-hit.score, hit.id) > (-after.score, after.id)]
        if len(hits) >= k or len(rows) < depth:
            return Hits(hits[:k])
        depth *= 4
