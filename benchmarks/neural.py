"""The default detector, and what one step of its search asks of a GPU."""

import os
from collections import Counter

import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import brgpu
from benchmarks.harness import Row
from benchmarks.inputs import photos, pretrained
from brgpu.datasets.scenes import make_scenes
from brgpu.detection.search import search

_SYNCS = ("nonzero", "_local_scalar_dense", "unique_consecutive", "repeat_interleave", "equal")


class _OpCounter(TorchDispatchMode):
    """Counts the ops that a GPU would launch, and those for which the host would wait."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        masked = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(i is not None and i.dtype == torch.bool for i in args[1])
        )
        self.counts.update(launches=int(not op.is_view), syncs=int(name in _SYNCS or masked))
        return op(*args, **(kwargs or {}))


def _count_ops(detector, paths):
    maps = [views[0] for views in detector.features.cached(paths)]
    counter = _OpCounter()
    steps = 0

    def counted(partition, spaces, score, limits):
        def step(*args):
            nonlocal steps
            steps += 1
            return score(*args)

        with counter:
            return search(partition, spaces, step, limits)

    detector.find(maps, [(500, 375)] * len(maps), counted)
    each = " and ".join(f"{total / steps:.0f} {kind}" for kind, total in counter.counts.items())
    return f"{steps} steps, each of {each}"


def neural(device, work):
    """`$BRGPU_BENCH_DETECTOR` names a detector to time, such as `brgpu reproduce neural`'s."""

    from torchvision.models.detection import fasterrcnn_resnet50_fpn
    from torchvision.transforms.functional import to_tensor

    known = make_scenes(work / "known", 10)
    trained = []
    options = {"model": pretrained("dinov2", work), "device": device}
    yield Row(
        "training, 10 scenes, features cached",
        lambda: trained.append(brgpu.Detector.train(known, **options)),
    )
    named = os.environ.get("BRGPU_BENCH_DETECTOR")
    detector = brgpu.Detector.load(named, device=device) if named else trained[0]
    # Random weights: the same 1,000 proposals go through its second stage.
    peer = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=21).to(device).eval()

    @torch.no_grad()
    def script(paths):
        return [peer([to_tensor(Image.open(path).convert("RGB")).to(device)]) for path in paths]

    many = 256 if device.type == "cuda" else 8
    for size, count in (((500, 375), 1), ((500, 375), many), ((4000, 3000), 4), ((333, 901), 4)):
        paths = photos(work / "photos", count, size)
        yield Row(
            f"detection, {count} JPEGs of {size[0]} x {size[1]}, {len(detector.classes)} classes",
            lambda p=paths: detector.detect(p),
            "Faster R-CNN R50-FPN",
            lambda p=paths: script(p),
            (lambda *_, p=paths: _count_ops(detector, p)) if count == many else None,
            (count, "images"),
        )
