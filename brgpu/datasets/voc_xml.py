"""One PASCAL VOC annotation file, whose corners are 1-based and inclusive."""

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, SubElement, indent, iterparse, tostring

from brgpu.datasets.boxes import Frame, Header, around_centre, enclose_rotated
from brgpu.datasets.classes import class_name, tidy
from brgpu.datasets.entry import Entry
from brgpu.datasets.files import MAX_DEPTH
from brgpu.datasets.writers import rounded
from brgpu.errors import BrgpuError

_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)")
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ufffe\uffff]")
_FLAG_WORDS = {"": 0, "false": 0, "no": 0, "unspecified": 0, "true": 1, "yes": 1}


def parse_xml(path: Path) -> Element:
    """Return a file's root element, with all tags in lower case and without their namespaces."""
    from defusedxml import DefusedXmlException, ElementTree

    content = path.read_bytes().lstrip()
    declared = _DECLARED_ENCODING.match(content)
    depth = 0
    try:
        # The parser itself refuses multi-byte encodings such as GB2312 and Shift JIS.
        text = content.decode(declared[1].decode()) if declared else content
        file = io.StringIO(text) if isinstance(text, str) else io.BytesIO(text)
        # An entity is declared with "<!". Where there is none, Python's faster parser is safe.
        may_have_entities = "!" in text if isinstance(text, str) else b"!" in text
        parse = ElementTree.iterparse if may_have_entities else iterparse
        for event, element in parse(file, ("start", "end")):
            if event == "end":
                depth -= 1
                continue
            depth += 1
            element.tag = element.tag.rpartition("}")[2].lower()
            if depth > MAX_DEPTH:
                raise ParseError(f"nested over the limit of {MAX_DEPTH} deep")
    except DefusedXmlException as error:
        raise BrgpuError(f"{path}: XML entities are not allowed.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise BrgpuError(f"{path}: cannot be read as XML: {error}.") from error
    root: Element = element
    return root


def _objects(parent: Element) -> Iterator[Element]:
    """Yield each <object>, even within a wrapper such as <objects>, but not within another."""
    for child in parent:
        if child.tag == "object":
            yield child
        elif len(child):
            yield from _objects(child)


def _number(parent: Element, tag: str, where: str, *, optional: bool = False) -> float:
    text = (parent.findtext(tag) or "").strip()
    try:
        return float(_FLAG_WORDS.get(text.lower(), text) if optional else text)
    except ValueError:
        raise BrgpuError(f"{where}: <{tag}> should be a number, not '{text}'.") from None


def _from_zero(start: float) -> float:
    """Count a first pixel from 0. Many tools already write a 0, for the image's edge."""
    return start - 1 if start else start


def _box(thing: Element, where: str) -> list[float]:
    """Return an object's corners from 0. A rotated box gives the upright one that holds it."""
    if thing.find("robndbox") is not None and thing.find("bndbox") is None:  # roLabelImg's
        tags = ["cx", "cy", "w", "h", "angle"]
        x, y, width, height, angle = (_number(thing, f"robndbox/{tag}", where) for tag in tags)
        return enclose_rotated(around_centre(x, y, width, height), math.degrees(angle))
    tags = ["xmin", "ymin", "xmax", "ymax"]
    x0, y0, x1, y1 = (_number(thing, f"bndbox/{tag}", where) for tag in tags)
    if x1 < x0 or y1 < y0:
        raise BrgpuError(f"{where}: the box is inverted.")
    if x1 == x0 or y1 == y0:  # a click without a drag
        return [x0, y0, x0, y0]
    box = [_from_zero(x0), _from_zero(y0), x1, y1]
    attributes = thing.find("attributes")  # CVAT's
    for attribute in () if attributes is None else attributes:
        if attribute.findtext("name") == "rotation":
            return enclose_rotated(box, _number(attribute, "value", where, optional=True))
    return box


def read_entry(annotation: Path, root: Element, image: str, frame: Frame | None) -> Entry:
    """Return the entry that the parsed file `annotation` gives for its image."""
    boxes = []
    names = []
    difficult = []
    truncated = []
    for i, thing in enumerate(_objects(root), 1):
        where = f"{annotation}, object {i}"
        name = (thing.findtext("name") or "").strip()
        if not name:
            raise BrgpuError(f"{where}: it has no <name>.")
        names.append(class_name(name, where))
        boxes.append(_box(thing, where))
        difficult.append(_number(thing, "difficult", where, optional=True) != 0)
        truncated.append(_number(thing, "truncated", where, optional=True) != 0)
    where = str(annotation)
    declared = [_number(root, f"size/{side}", where, optional=True) for side in ("width", "height")]
    header = Header.read(image)
    frame = header.choose_frame(frame, where, declared, boxed=bool(boxes))
    upright = header.to_upright(boxes, frame)
    return Entry(image, header.size, upright, names, difficult, truncated, where)


def printable(text: str) -> str:
    """Return the text with a space for each character that XML cannot hold."""
    return _NOT_IN_XML.sub(" ", text)


def _add(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        SubElement(parent, tag).text = printable(str(value))


def write_entry(entry: Entry, file: str) -> str:
    """Return the XML text for an entry whose image is saved as `file`."""
    root = Element("annotation")
    _add(root, folder="JPEGImages", filename=file)
    _add(SubElement(root, "size"), width=entry.size[0], height=entry.size[1], depth=3)
    for i, (x0, y0, x1, y1) in enumerate(entry.boxes.tolist()):
        thing = SubElement(root, "object")
        _add(thing, name=tidy(entry.names[i]), pose="Unspecified")
        _add(thing, truncated=int(entry.truncated[i]), difficult=int(entry.ignore[i]))
        if entry.scores:
            _add(thing, score=entry.scores[i])
        xmin = rounded(x0 + 1)
        ymin = rounded(y0 + 1)
        # Corners that meet would be read as no box.
        xmax = rounded(max(x1, xmin + 0.001))
        ymax = rounded(max(y1, ymin + 0.001))
        _add(SubElement(thing, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    indent(root)
    return tostring(root, "unicode") + "\n"
