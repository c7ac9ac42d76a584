"""How much of a picture has each of the eleven basic colours."""

from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from brgpu.errors import BrgpuError

COLOURS = (
    "red",
    "orange",
    "yellow",
    "green",
    "blue",
    "purple",
    "pink",
    "brown",
    "black",
    "grey",
    "white",
)

_HUE_ENDS = (14, 40, 68, 170, 255, 305, 343)  # degrees, for the first seven colours; then red again
_SIDE = 48


def colour_number(name: str) -> int:
    """A colour's place in `COLOURS`."""
    if (clean := name.strip().lower().replace("gray", "grey")) not in COLOURS:
        raise BrgpuError(f"Unknown colour '{name}'; choose from {', '.join(COLOURS)}.")
    return COLOURS.index(clean)


@cache
def _weights() -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    bell = np.exp(-0.5 * (np.linspace(-1, 1, _SIDE) / 0.55) ** 2)
    return (np.outer(bell, bell) / bell.sum() ** 2).ravel()


def colour_shares(image: Image.Image) -> Tensor:
    """(11,) uint8 shares out of 255. The middle, where the subject usually is, counts most."""
    small = image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST).convert("HSV")
    hue, saturation, value = np.asarray(small).reshape(-1, 3).T / 255
    named = np.searchsorted(_HUE_ENDS, hue * 360) % 7
    red, warm = named == 0, named <= 1
    rules = {  # the first that holds decides
        "black": value < 0.18,
        "white": (saturation < 0.15) & (value > 0.8),
        "grey": (saturation < 0.15) | (saturation * value < 0.09),
        "pink": red & (saturation < 0.45) & (value > 0.7),
        "brown": warm & np.where(red, saturation < 0.55, (value < 0.7) | (saturation < 0.55)),
    }
    named = np.select(list(rules.values()), [COLOURS.index(name) for name in rules], named)
    return torch.from_numpy(
        np.rint(255 * np.bincount(named, _weights(), len(COLOURS))).astype(np.uint8)
    )
