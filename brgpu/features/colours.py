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
    """Return a colour's place in `COLOURS`."""
    clean = name.strip().lower().replace("gray", "grey")
    if clean not in COLOURS:
        raise BrgpuError(f"Unknown colour '{name}'; choose from {', '.join(COLOURS)}.")
    return COLOURS.index(clean)


@cache
def _weights() -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    """Each pixel's weight, which is greatest in the middle, where the subject usually is."""
    bell = np.exp(-0.5 * (np.linspace(-1, 1, _SIDE) / 0.55) ** 2)
    return (np.outer(bell, bell) / bell.sum() ** 2).ravel()


def colour_shares(image: Image.Image) -> Tensor:
    """Return the shares of `COLOURS` as (11,) uint8 out of 255. The middle counts most."""
    small = image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST).convert("HSV")
    hue, saturation, value = np.asarray(small).reshape(-1, 3).T / 255
    named = np.searchsorted(_HUE_ENDS, hue * 360) % 7
    red = named == COLOURS.index("red")
    orange = named == COLOURS.index("orange")
    rules = {  # the first that holds decides
        "black": value < 0.18,
        "white": (saturation < 0.15) & (value > 0.8),
        "grey": (saturation < 0.15) | (saturation * value < 0.09),
        "pink": red & (saturation < 0.45) & (value > 0.7),
        "brown": ((red | orange) & (saturation < 0.55)) | (orange & (value < 0.7)),
    }
    named = np.select(list(rules.values()), [COLOURS.index(name) for name in rules], named)
    shares = np.bincount(named, _weights(), len(COLOURS))
    return torch.from_numpy(np.rint(255 * shares).astype(np.uint8))
