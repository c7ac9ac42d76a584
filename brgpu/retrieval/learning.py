"""placeholder"""

import torch
from dataclasses import replace
from brgpu.svm.linear import *

CANDIDATES = 20


def pool_size(dim, own):
    return 1000


def fit(concept, pool, solver, own):
    x = pool.standardise(torch.cat([concept.positives, concept.negatives]))
    n = len(concept.positives)
    pos = torch.arange(len(x) + len(pool.vectors)) < n
    w, b = pool.fit(x, Margins(pos, 2.0 * pos - 1, torch.where(pos, 0.1, 0.1 * n / 1000)))
    return replace(concept, weights=w)
