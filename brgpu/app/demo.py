"""`brgpu demo`: both jobs, end to end, with no download."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

import brgpu
from brgpu.app.common import DeviceName, print_row


def demo(
    out: Annotated[Path, Option(help="Where to put the pictures.")] = Path("brgpu-demo"),
    device: DeviceName = None,
) -> None:
    """Index, search, train and detect on scenes made from bundled photos."""
    from brgpu.datasets.scenes import make_scenes
    from brgpu.devices import choose_device
    from brgpu.pictures.save import save_drawing
    from brgpu.pictures.sheet import contact_sheet

    with tempfile.TemporaryDirectory() as work:
        known = make_scenes(Path(work, "known"), 80)
        unseen = make_scenes(Path(work, "unseen"), 50, seed=1)
        print_row(
            f"Indexing 50 scenes on {choose_device(device)}. The first run compiles the kernels."
        )
        index = brgpu.Index.build(
            Path(work, "unseen"), Path(work, "index"), encoder="bow", device=device
        )
        cats = [
            image
            for image, names in zip(known.images, known.labels, strict=True)
            if names == ["cat"]
        ]
        catless = [
            image
            for image, names in zip(known.images, known.labels, strict=True)
            if "cat" not in names
        ]
        hits = index.search(index.learn(positives=cats, negatives=catless), k=10)
        save_drawing(hits.sheet(), out / "search.jpg")
        right = sum("cat" in Path(hit).name for hit in hits)
        print_row(f"Searched for cats: {right} of the top 10 hold one. See {out / 'search.jpg'}")

        print_row("Training a detector on 80 other scenes.")
        detector = brgpu.Detector.train(known, device=device, words=100, rounds=3, max_calls=112)
        pictures = [found.draw() for found in detector.detect(unseen.images[:8])]
        save_drawing(contact_sheet(pictures, [""] * 8, side=300, columns=4), out / "detect.jpg")
        print_row(
            f"mAP on the 50 scenes: {detector.evaluate(unseen).map:.2f}. See {out / 'detect.jpg'}"
        )
