"""VLFeat through ctypes (Debian's libvlfeat-dev), as a peer and as the tests' oracle."""

import ctypes as c
from ctypes.util import find_library
from functools import cache

import numpy as np


class _Dsift(c.Structure):
    _fields_ = [
        *((name, c.c_int) for name in "width height step_x step_y x0 y0 x1 y1".split()),
        ("geometry", c.c_int * 5),
        ("flat", c.c_int),
        ("window", c.c_double),
        ("count", c.c_int),
        ("length", c.c_int),
        ("frames", c.POINTER(c.c_double)),
        ("descriptors", c.POINTER(c.c_float)),
    ]


def available():
    return find_library("vl") is not None


@cache
def _library():
    if not available():
        raise ImportError("VLFeat is not installed (libvlfeat-dev)")
    library = c.CDLL(find_library("vl"))
    library.vl_dsift_new_basic.restype = c.POINTER(_Dsift)
    return library


def _pointer(array):
    return array.ctypes.data_as(c.c_void_p)


def phow(grey, sizes=(4, 6, 8, 10), step=2):
    """What `vl_phow` does: (H, W) in [0, 1] -> (N, 128) descriptors and (N, 3) frames."""
    vl = _library()
    grey = np.ascontiguousarray(grey, np.float32)
    height, width = grey.shape
    descriptors = []
    frames = []
    for size in sizes:
        smooth = np.empty_like(grey)
        w, h = map(c.c_size_t, (width, height))
        sigma = c.c_double(size / 6)
        vl.vl_imsmooth_f(_pointer(smooth), w, _pointer(grey), w, h, w, sigma, sigma)
        handle = vl.vl_dsift_new_basic(width, height, step, size)
        dsift = handle.contents
        dsift.x0 = dsift.y0 = int(1.5 * (max(sizes) - size))
        dsift.flat = 1
        dsift.window = 1.5
        vl.vl_dsift_process(handle, _pointer(smooth))
        keypoints = np.ctypeslib.as_array(dsift.frames, (dsift.count, 4))
        values = np.ctypeslib.as_array(dsift.descriptors, (dsift.count, 128))
        descriptors.append(values * (keypoints[:, 3:] >= 0.005))
        frames.append(np.column_stack([keypoints[:, :2], np.full(dsift.count, size)]))
        vl.vl_dsift_delete(handle)
    return np.concatenate(descriptors), np.concatenate(frames)


def fisher(points, means, variances, priors, improved=False):
    """`vl_fisher_encode`: (K, 2, d), normalised if `improved`."""
    points, means, variances, priors = (
        np.ascontiguousarray(v, np.float32) for v in (points, means, variances, priors)
    )
    count, dim = means.shape
    out = np.empty((2, count, dim), np.float32)
    _library().vl_fisher_encode(
        _pointer(out),
        1,
        _pointer(means),
        c.c_size_t(dim),
        c.c_size_t(count),
        _pointer(variances),
        _pointer(priors),
        _pointer(points),
        c.c_size_t(len(points)),
        3 * improved,
    )
    return out.transpose(1, 0, 2)
