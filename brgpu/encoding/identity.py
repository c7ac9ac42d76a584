"""Telling encoders apart, by the identities that indexes and concepts store.

The identity of one of brgpu's encoders is `name [digest]`, and the digest covers all its state.
A user's encoder is also code, which no file holds. Its identity is `name [digest-sketch]`: the
digest covers its weights, and the *sketch* its behaviour. The sketch is a few random projections
of its vectors for some fixed test images. Each device rounds differently, so sketches are compared
by their distance, which estimates the angle between the two encoders' vectors.
"""

import re

import numpy as np
import torch
from torch import Tensor

from brgpu.images.decode import Size

_BLOCKS = (2, 5, 16, 64)  # for each test image, how many blocks of colour it has across
_PROJECTIONS = 8
_STEPS = 512  # to a standard deviation; three hex digits then span four on either side of 0
_MAX_ANGLE = 0.02  # radians, a cosine of 0.9998; a GPU's TF32 arithmetic rounds to 0.0005

_SKETCHED = re.compile(rf".*\[([0-9a-f]+)-([0-9a-f]{{{3 * _PROJECTIONS}}})\]")


def probe_images(size: Size) -> Tensor:
    """Return the (4, 3, H, W) uint8 test images. Stored identities depend on every pixel."""
    width, height = size
    random = np.random.RandomState(0)  # its stream is the same in every version of NumPy
    images = []
    for blocks in _BLOCKS:
        colours = random.randint(256, size=(3, blocks, blocks), dtype=np.uint8)
        rows = np.arange(height) * blocks // height
        columns = np.arange(width) * blocks // width
        images.append(colours[:, rows[:, None], columns])
    return torch.from_numpy(np.stack(images)).contiguous()


def sketch(vectors: Tensor, *, coarse: bool = False) -> str:
    """Summarise an encoder's (4, D) unit vectors of the test images, in hex digits.

    A `coarse` sketch allows four times the usual angle, for an encoder that computes in 16 bits.
    """
    joined = vectors.flatten().double().numpy(force=True) / len(vectors) ** 0.5
    directions = np.random.RandomState(1).standard_normal((_PROJECTIONS, len(joined)))
    steps = _STEPS / 4 if coarse else _STEPS
    levels = np.rint(directions @ joined * steps + 0x800).clip(0, 0xFFF)
    return "".join(f"{int(level):03x}" for level in levels)


def _projections(digits: str) -> Tensor:
    return torch.tensor([int(level, 16) for level in re.findall("...", digits)]) / _STEPS


def same_encoder(first: str, second: str) -> bool:
    """Whether the vectors of the encoders with these identities can be compared."""
    a = _SKETCHED.fullmatch(first)
    b = _SKETCHED.fullmatch(second)
    if not (a and b):
        return first == second
    angle = (_projections(a[2]) - _projections(b[2])).square().mean().sqrt()
    return a[1] == b[1] and float(angle) <= _MAX_ANGLE
