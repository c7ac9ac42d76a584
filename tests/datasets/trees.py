"""Small datasets, written from a description of their files."""

import json
import zlib
from pathlib import Path

from PIL import Image

import brgpu
from tests.helpers import voc_xml

#: What every default annotation gives, on a picture of 100 x 80 pixels.
BOX = [10, 20, 50, 60]
XML = voc_xml([("cat", (11, 21, 50, 60))])
ROW = "0 0.3 0.5 0.4 0.5\n"


def coco(*names, bbox=(10, 20, 40, 40), size=(100, 80), info=None, **more):
    """Return the text of a COCO file with one box on each named image."""
    images = [
        {"id": i, "file_name": name, "width": size[0], "height": size[1]}
        for i, name in enumerate(names)
    ]
    boxes = [{"image_id": i, "category_id": 1, "bbox": bbox} | more for i in range(len(names))]
    categories = [{"id": 1, "name": "cat"}]
    return json.dumps(
        {"info": info, "images": images, "annotations": boxes, "categories": categories}
    )


def write(folder, names="", texts=None):
    """Write `texts`, and for each of the space-separated `names` a picture or an annotation."""
    defaults = {name: {".xml": XML, ".txt": ROW}.get(Path(name).suffix) for name in names.split()}
    for name, content in (defaults | (texts or {})).items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (100, 80), zlib.crc32(name.encode()) % 2**24).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def relative(images, folder):
    """Return the images' paths within `folder`, as `write` takes them."""
    return " ".join(Path(image).relative_to(folder).as_posix() for image in images)


def usual_splits(folder):
    """Return the images that are trained on and those that are evaluated on, by default."""
    parts = [brgpu.Dataset.resolve(folder, None, training=flag) for flag in (True, False)]
    for part in parts:
        assert [boxes.tolist() for boxes in part.boxes] == [[BOX]] * len(part)
        assert part.labels == [["cat"]] * len(part)
    return [relative(part.images, folder) for part in parts]
