"""Writing COCO annotations, laid out so that other tools import them."""

import json
from collections.abc import Sequence

from brgpu.datasets.coco import WHOLE
from brgpu.datasets.entry import CategoryIds
from brgpu.datasets.writers import Exported, Texts, by_split, rounded


def write_coco(items: Sequence[Exported], ids: CategoryIds) -> Texts:
    """Give one file of everything, and one for each split where CVAT looks for it.

    A box that is to be ignored becomes a crowd.
    """
    kept = [item.entry.id for item in items]
    usable = None not in kept and len(set(kept)) == len(kept)
    images: dict[str, dict[str, object]] = {}
    objects: dict[str, list[dict[str, object]]] = {}
    count = 0
    for number, (entry, file, _) in enumerate(items, 1):
        image_id = entry.id if usable else number
        width, height = entry.size
        images[file] = {"id": image_id, "file_name": file, "width": width, "height": height}
        objects[file] = []
        for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
            count += 1
            record = {
                "id": count,
                "image_id": image_id,
                "category_id": ids[entry.names[i]],
                "bbox": [rounded(value) for value in (x0, y0, x1 - x0, y1 - y0)],
                "area": rounded((x1 - x0) * (y1 - y0)),
                "segmentation": [],
                "iscrowd": int(entry.ignore[i]),
            }
            objects[file].append(record | ({"score": entry.scores[i]} if entry.scores else {}))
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
    parts = (
        {name: document(own) for name, own in splits.items()} if splits["val"] else {WHOLE: whole}
    )
    texts = {f"annotations/instances_{name}.json": text for name, text in parts.items()}
    return texts | {"annotations.json": whole}
