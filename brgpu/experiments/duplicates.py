"""How many edited copies `Index.duplicates` finds, and what it groups among unedited photos.

Copies are made of 1,000 photos of VOC test. They are sought among all of VOC, one edit at a time.
The comparison's constants were chosen on trainval.
"""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from torch import nn

from brgpu.datasets.dataset import Dataset
from brgpu.encoding.custom import TorchEncoder
from brgpu.experiments.edits import EDITS
from brgpu.experiments.study import Study, percent
from brgpu.progress import progress
from brgpu.retrieval.hits import Hits
from brgpu.retrieval.index import Index

_EDITED = 1000  # photos
_QUALITY = 90  # of the JPEG that each copy is saved as, after its edit


def _write_copies(originals: Sequence[str], folder: Path) -> dict[str, list[str]]:
    """For each edit, the paths of the originals' copies, in their order."""
    copies: dict[str, list[str]] = {name: [] for name in EDITS}
    for number, path in enumerate(progress(originals, "Editing")):
        with Image.open(path) as file:
            image = file.convert("RGB")
        for name, edit in EDITS.items():
            copies[name].append(str(folder / f"{number} {name}.jpg"))
            edit(image).save(copies[name][-1], quality=_QUALITY)
    return copies


def _group_numbers(groups: Sequence[Hits]) -> dict[str | None, int]:
    return {hit.path: number for number, group in enumerate(groups) for hit in group}


def _found(groups: Sequence[Hits], originals: Sequence[str], copies: Sequence[str]) -> list[bool]:
    """Whether each copy is in its original's group."""
    numbers = _group_numbers(groups)
    pairs = zip(originals, copies, strict=True)
    return [copy in numbers and numbers[copy] == numbers.get(original) for original, copy in pairs]


def _count_mixed(groups: Sequence[Hits], sources: dict[str | None, object]) -> int:
    """How many groups hold pictures that come from different photos."""
    return sum(len({sources[hit.path] for hit in group}) > 1 for group in groups)


def _report_unedited(study: Study, groups: Sequence[Hits], count: int) -> None:
    rows = [
        (
            ", ".join(Path(hit).name for hit in group),
            "yes" if len({hit.key for hit in group}) == 1 else "no",
        )
        for group in groups
    ]
    note = f"Among {count:,} photos. unedited.png shows them, group after group."
    study.table("unedited", "Groups of unedited photos", ["files", "the same pixels"], rows, note)
    if groups:
        study.figure("unedited", Hits(hit for group in groups for hit in group).sheet())


def run(study: Study) -> None:
    """Write a table of the copies that are found, and one of the groups that were there before."""
    datasets = [study.split("test"), study.split("trainval"), *map(Dataset.open, study.others)]
    photos = [os.path.abspath(str(image)) for data in datasets for image in data.images]
    tested = photos[: len(datasets[0])]
    originals = tested[:: max(1, len(tested) // _EDITED)][: 4 if study.quick else _EDITED]
    # Vectors play no part, so any encoder does. This one loads photos at the default one's size.
    encoder = TorchEncoder(nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten()), size=224)
    with tempfile.TemporaryDirectory() as work:
        (folder := Path(work, "copies")).mkdir()
        copies = _write_copies(originals, folder)
        index = Index.build(
            [*photos, folder], Path(work, "index"), encoder=encoder, device=study.device
        )
        unedited = index.duplicates(within=photos)
        _report_unedited(study, unedited, len(photos))
        sources: dict[str | None, object] = {photo: photo for photo in photos}
        sources |= _group_numbers(unedited)
        for paths in copies.values():
            sources |= zip(paths, [sources[photo] for photo in originals], strict=True)
        together = index.duplicates()
        rows = []
        for name, paths in copies.items():
            groups = index.duplicates(within=photos + paths)
            alone = percent(_found(groups, originals, paths))
            among_others = percent(_found(together, originals, paths))
            rows.append((name, alone, among_others, _count_mixed(groups, sources)))
    study.table(
        "copies",
        "Copies that are grouped with their original, in per cent",
        ["edit", "as its only copy", "beside all the other edits", "groups of different photos"],
        rows,
        f"Copies of {len(originals):,} test photos, among {len(photos):,} photos. With all edits "
        f"at once, {_count_mixed(together, sources)} groups hold different photos. Those that "
        "unedited.md lists together count as one.",
    )
