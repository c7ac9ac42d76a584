"""Writing COCO annotations, laid out so that other tools import them."""

import json
from collections.abc import Iterator, Sequence
from itertools import count

from brgpu.datasets.coco import WHOLE, Record
from brgpu.datasets.entry import CategoryIds, Entry
from brgpu.datasets.writers import Exported, Texts, by_split, rounded


def write_coco(items: Sequence[Exported], ids: CategoryIds) -> Texts:
    """Give one file of everything, and one for each split where CVAT looks for it.

    A box that is to be ignored becomes a crowd. The images keep their ids if each has a unique one.
    """
    keeps_ids = len({item.entry.id for item in items} - {None}) == len(items)
    annotation_ids = count(1)
    images: dict[str, Record] = {}
    objects: dict[str, list[Record]] = {}
    for number, (entry, file, _) in enumerate(items, 1):
        image_id = entry.id if keeps_ids else number
        width, height = entry.size
        images[file] = {"id": image_id, "file_name": file, "width": width, "height": height}
        objects[file] = [
            {"id": next(annotation_ids), "image_id": image_id} | record
            for record in _box_records(entry, ids)
        ]
    categories = [{"id": key, "name": name} for name, key in ids.items()]

    def document(part: Sequence[Exported]) -> str:
        return json.dumps(
            {
                "info": {},
                "licenses": [],
                "images": [images[item.file] for item in part],
                "annotations": [record for item in part for record in objects[item.file]],
                "categories": categories,
            }
        )

    whole = document(items)
    splits = by_split(items)
    if splits["val"]:
        parts = {name: document(part) for name, part in splits.items()}
    else:
        parts = {WHOLE: whole}
    texts = {f"annotations/instances_{name}.json": text for name, text in parts.items()}
    return texts | {"annotations.json": whole}


def _box_records(entry: Entry, ids: CategoryIds) -> Iterator[Record]:
    for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
        record = {
            "category_id": ids[entry.names[i]],
            "bbox": [rounded(value) for value in (x0, y0, x1 - x0, y1 - y0)],
            "area": rounded((x1 - x0) * (y1 - y0)),
            "segmentation": [],
            "iscrowd": int(entry.ignore[i]),
        }
        if entry.scores:
            record["score"] = entry.scores[i]
        yield record
