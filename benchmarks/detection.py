"""The SIFT detector. `brgpu reproduce` compares it with a sliding window on VOC, with AP."""

import brgpu
from benchmarks.harness import Row
from brgpu.datasets.scenes import make_scenes
from brgpu.detection.search import slide


def detection(device, work):
    known = make_scenes(work / "known", 60)
    unseen = make_scenes(work / "unseen", 64, seed=1)
    for ranker in ("anchor", "chi2"):
        trained = []

        def train(ranker=ranker, trained=trained):
            trained[:] = [
                brgpu.Detector.train(known, classes=["cat"], ranker=ranker, device=device)
            ]

        yield Row(f"training, 60 scenes, one class, {ranker}", train)
        detector = trained[0]
        for count in (1, len(unseen)):
            paths = unseen.images[:count]
            yield Row(
                f"detection, {count} JPEGs, {ranker}",
                lambda d=detector, p=paths: d.detect(p),
                amount=(count, "images"),
            )
        part = unseen.subset(range(16))
        yield Row(
            f"search alone, 16 images, {ranker}",
            lambda d=detector, p=part: d.detect_dataset(p),
            "sliding window",
            lambda d=detector, p=part: d.detect_dataset(p, slide),
        )
