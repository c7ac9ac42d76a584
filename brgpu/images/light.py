"""From the signal of a still or a video frame to linear light, in high dynamic range too."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The codes of the two transfer functions for high dynamic range (ITU-T H.273).
PQ = 16
HLG = 18
_WHITE = 203.0  # cd/m² of white paper in high dynamic range (BT.2408)
_KNEE = 0.7  # the share of white above which highlights are compressed


def to_light(signal: Floats, hdr: int = 0) -> Floats:
    """The light for signals in [0, 1], where white is 1: by BT.2100, or else as in sRGB."""
    if hdr == PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        return 10_000 / _WHITE * ratio ** (1 / 0.1593017578125)
    if hdr == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        # The gamma of a 1,000 cd/m² screen. We apply it to each channel and not to luminance, as
        # FFmpeg's zscale does, which keeps colours as saturated as in standard video.
        return 1000 / _WHITE * scene**1.2
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def compress_highlights(light: Floats) -> Floats:
    """Bring light below 1 by a smooth curve, leaving what is under the knee alone."""
    excess = np.maximum(light - _KNEE, 0) / (1 - _KNEE)
    return np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (1 + excess)
