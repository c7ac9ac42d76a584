"""From images to vectors."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

import brgpu
from benchmarks import vlfeat
from benchmarks.harness import Row
from benchmarks.inputs import photos, pretrained
from brgpu.encoding.mixture import Mixture
from brgpu.encoding.pyramid import balance
from brgpu.encoding.registry import make_encoder
from brgpu.features.sift import to_grey
from brgpu.images.load import load_image
from brgpu.kernels.linear import fastest_dtype


def _batch(device, work):
    """Return some photos' paths, their pixels and, for the CPU's peers, their grey levels."""
    paths = photos(work, 64 if device.type == "cuda" else 4)
    images = torch.stack([load_image(path).pixels for path in paths]).to(device)
    greys = to_grey(images / 255)[:, 0].numpy() if device.type == "cpu" else None
    return paths, images, greys


def _threaded(function, items):
    """A single-threaded peer, given as many threads as we have."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, items))


def _cosine(ours, theirs):
    theirs = torch.tensor(np.stack(theirs)).float()
    return f"cosine {torch.cosine_similarity(ours.cpu(), theirs).mean():.4f}"


def phow(device, work):
    _, images, greys = _batch(device, work)
    sift = brgpu.DenseSIFT()
    amount = len(images), "images"
    name = f"PHOW, {len(images)} x 500 x 375, float32"
    if greys is not None:
        yield Row(
            name,
            lambda: sift(images)[0],
            "VLFeat",
            lambda: _threaded(vlfeat.phow, greys),
            amount=amount,
        )
        return
    from kornia.feature import DenseSIFTDescriptor

    stock = [DenseSIFTDescriptor(spatial_bin_size=s, stride=2).to(device) for s in sift.sizes]
    yield Row(
        name,
        lambda: sift(images)[0],
        "stock kornia",
        torch.no_grad()(lambda: [d(to_grey(images / 255)) for d in stock]),
        amount=amount,
    )


def _root_sift(grey):
    """VLFeat's descriptors as RootSIFT on our scale, and the eight regions' masks."""
    descriptors, frames = vlfeat.phow(grey)
    descriptors = 254 * np.sqrt(descriptors / np.maximum(descriptors.sum(1, keepdims=True), 1e-9))
    x, y = ((frames[:, :2] + 0.5) / grey.shape[::-1]).T
    stripes = np.digitize(y, [1 / 3, 2 / 3])
    quadrants = 2 * (y >= 0.5) + (x >= 0.5)
    regions = [y >= 0, *(stripes == i for i in range(3)), *(quadrants == i for i in range(4))]
    return descriptors.astype(np.float32), regions


def bow(device, work):
    paths, images, greys = _batch(device, work)
    encoder = make_encoder("bow", photos(work, 24) + paths, device)
    words = encoder.bundle.tensors["words"].float().cpu().numpy()

    def peer():
        import faiss

        codes = []
        for descriptors, regions in _threaded(_root_sift, greys):
            nearest = faiss.knn(descriptors, words, 1)[1][:, 0]
            codes.append(
                np.concatenate(
                    [np.sqrt(np.bincount(nearest[r], minlength=4000) / r.sum()) for r in regions]
                )
            )
        return codes

    yield Row(
        f"image to BoW-4000, {len(images)} x 500 x 375",
        lambda: encoder.encode(images),
        "VLFeat + faiss",
        None if greys is None else peer,
        _cosine,
        (len(images), "images"),
    )


def fisher(device, work):
    paths, images, greys = _batch(device, work)
    encoder = make_encoder("fisher", paths[:8], device)
    model = Mixture(**{name: value.cpu().numpy() for name, value in encoder.bundle.tensors.items()})

    def peer():
        codes = []
        # VLFeat's Fisher encoder has threads of its own.
        for descriptors, regions in _threaded(_root_sift, greys):
            points = descriptors @ (model.basis.T * model.scale) + model.shift
            codes.append(
                np.ravel(
                    [
                        vlfeat.fisher(points[r], model.means, model.variances, model.priors, True)
                        for r in regions
                    ]
                )
            )
        return balance(torch.tensor(np.array(codes)), 256)

    yield Row(
        f"image to Fisher-256, {len(images)} x 500 x 375",
        lambda: encoder.encode(images),
        "VLFeat",
        None if greys is None else peer,
        _cosine,
        (len(images), "images"),
    )


def siglip(device, work):
    from transformers import SiglipImageProcessor, SiglipVisionModel

    folder = pretrained("siglip", work)
    encoder = make_encoder(folder, [], device)
    processor = SiglipImageProcessor.from_pretrained(folder)
    model = SiglipVisionModel.from_pretrained(folder, dtype=fastest_dtype(device)).to(device)
    for size, count in (((4000, 3000), 16), ((500, 375), 2048 if device.type == "cuda" else 48)):
        paths = photos(work, count, size)

        def ours(paths=paths):
            shutil.rmtree(work / "siglip", ignore_errors=True)
            return brgpu.Index.build(
                paths, work / "siglip", encoder=encoder, device=device
            ).vectors(range(len(paths)))

        @torch.no_grad()
        def peer(paths=paths):
            vectors = []
            for first in range(0, len(paths), 16):
                pixels = processor(
                    [Image.open(p).convert("RGB") for p in paths[first : first + 16]],
                    return_tensors="pt",
                )
                vectors += (
                    model(pixels.pixel_values.to(device, model.dtype)).pooler_output.float().cpu()
                )
            return vectors

        yield Row(
            f"indexing {count} JPEGs of {size[0]} x {size[1]}, SigLIP",
            ours,
            "transformers script",
            peer,
            _cosine,
            (count, "images"),
            (count * 35.0, "int8" if device.type == "cpu" else "bfloat16"),
        )
