"""A picture keeps its digest through any edit of metadata, and no other edit."""

import hashlib
import io
import re
import struct

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

from brgpu.errors import ImageError
from brgpu.images import icc, jpeg, pillow
from brgpu.images.identity import identify, load_identified, pixel_digest
from brgpu.images.isobmff import Heif
from brgpu.images.load import load_image, longest_side
from tests.images.files import cat, chunk, encoded, exif_of, segment, with_chunks, written

TAGGED = ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"]
ALL = [*TAGGED, "GIF", "BMP", "PPM", "JPEG2000", "TGA"]
LINEAR = icc.rgb_profile(icc.SRGB, icc.LEVELS)


@pytest.fixture
def digest(tmp_path):
    return lambda content: identify(written(tmp_path, content)).digest


@pytest.mark.parametrize("kind", ALL)
def test_loading_gives_the_same_identity_at_any_size(tmp_path, kind):
    path = written(tmp_path, encoded(cat(), kind))
    for side in (8, 50, 500):
        photo, identity = load_identified(path, longest_side(side))
        assert identity == identify(path)
        assert torch.equal(photo.pixels, load_image(path, longest_side(side)).pixels)


@pytest.mark.parametrize("kind", ALL)
def test_pixels_count_and_trailers_do_not(digest, kind):
    edited = cat()
    edited.paste("blue", (90, 60, 96, 64))
    assert digest(encoded(cat(), kind) + b"\0\0\0\x10free" + bytes(8)) == digest(
        encoded(cat(), kind)
    )
    assert digest(encoded(edited, kind)) != digest(encoded(cat(), kind))


@pytest.mark.parametrize("kind", TAGGED)
def test_only_orientation_and_colour_space_count_among_tags(digest, kind):
    plain = digest(encoded(cat(), kind))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if kind == "AVIF":  # its encoder codes the image differently when it is given a profile
        srgb = None
    tags = exif_of({0x4746: 5, 270: "A cat", 274: 1}, {36867: "2001:02:03 04:05:06"})
    assert digest(encoded(cat(), kind, exif=tags, xmp=b"<x:xmpmeta/>", icc_profile=srgb)) == plain
    turned = [digest(encoded(cat(), kind, exif=exif_of({274: turn}))) for turn in range(2, 9)]
    assert len({plain, digest(encoded(cat(), kind, icc_profile=LINEAR)), *turned}) == 9


def box(kind, *parts):
    body = b"".join(parts)
    return struct.pack(">I4s", len(body) + 8, kind) + body


@pytest.mark.parametrize("of_the_tile", [b"", box(b"dimg", struct.pack(">3H", 3, 1, 1))])
def test_the_tiles_of_a_derived_heic_image_count(of_the_tile):
    """Item 1 is a crop of the grid 2, which has the tile 3. A damaged file may go in a circle."""
    version = bytes(4)
    derived = [box(b"dimg", struct.pack(">3H", item, 1, item + 1)) for item in (1, 2)]
    properties = box(b"ipma", version, struct.pack(">IHB", 1, 1, 0))
    locations = struct.pack(">BBH3H2I", 0x44, 0, 1, 3, 0, 1, 8, 4)
    meta = box(
        b"meta",
        version,
        box(b"pitm", version, b"\0\1"),
        box(b"iref", version, *derived, of_the_tile),
        box(b"iprp", box(b"ipco"), properties),
        box(b"iloc", version, locations),
    )
    items = Heif(io.BytesIO(box(b"mdat", b"tile") + meta)).items()
    assert b"".join(item.data for item in items) == b"tile"


def test_a_jpeg_that_ends_before_its_pixels_has_no_identity(digest):
    with pytest.raises(ImageError, match="ends before its pixels"):
        digest(b"\xff\xd8\xff\xd9" + encoded(cat(), "JPEG")[2:])


def test_a_heic_thumbnail_does_not_count(digest):
    assert digest(encoded(cat(), "HEIF", thumbnails=[32])) == digest(encoded(cat(), "HEIF"))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_is_its_coded_image(digest, monkeypatch, options):
    content = encoded(cat(), "JPEG", **options)
    other = encoded(cat((16, 16)), "JPEG")
    tables = re.search(rb"\xff\xdb\0C(.{65})\xff\xdb\0C(.{65})", content, re.DOTALL)
    plain = digest(content)
    assert digest(content[:-2]) == plain
    monkeypatch.setattr(pillow.ImageFile.ImageFile, "load", None)  # nothing below may decode
    monkeypatch.setattr(jpeg, "_BLOCK", 7)
    for edited in (
        content[:2] + segment(0xFE, b"comment \xff\xd9") + segment(0xE5, other) + content[2:],
        content + other + b"ftypmp42",
        content[:-2] + b"\xff\xff" + segment(0xFE, b"late") + content[-2:],
        content.replace(tables[0], b"\xff" + segment(0xDB, tables[2] + tables[1])),
    ):
        assert digest(edited) == plain
    assert digest(content.replace(tables[1], tables[1][:-1] + b"\1")) != plain


def test_lossless_copies_are_one_picture(digest):
    image = cat((1500, 800)).quantize(16)  # over one strip
    content = encoded(image, "PNG")
    copies = [encoded(image.convert(mode), "TIFF") for mode in ("RGB", "RGBA")]
    copies.append(with_chunks(content, chunk(b"tEXt", b"Rating\0five"), last=True))
    assert {digest(copy) for copy in [content, *copies]} == {pixel_digest(image)}


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_deep_samples_count_in_full(tmp_path, dtype, channels):
    values = np.random.default_rng(0).integers(0, 4000, (9, 9, *channels)).astype(dtype)

    def saved(**options):
        tifffile.imwrite(
            tmp_path / "a.tif", values, photometric="rgb" if channels else None, **options
        )
        return identify(str(tmp_path / "a.tif")).digest

    assert (before := saved()) == saved(description="Scan", byteorder=">")
    values[0, 0] += 1
    assert saved() != before


def test_the_digest_never_changes(digest):
    assert (
        pixel_digest(Image.new("L", (2, 1), 7))
        == (hashlib.sha256(b"1 sRGB2 1 RGBA" + b"\7\7\7\xff" * 2).digest()[:16])
    )
    table = b"\0" + b"\1" * 64
    frame = b"\x08\0\x08\0\x08\1\1\x11\0"
    scan = b"\1\1\0\0\x3f\0"
    segments = segment(0xDB, table) + segment(0xC0, frame) + segment(0xDA, scan)
    assert (
        digest(b"\xff\xd8" + segments + b"data\xff\xd9")
        == (hashlib.sha256(b"1 sRGB\xc0" + frame + table + scan + b"data").digest()[:16])
    )


@pytest.mark.parametrize("kind", TAGGED)
@pytest.mark.parametrize(
    ("stated", "taken"),
    [
        ("2019:07:04 23:59:01", "2019-07-04T23:59:01"),
        ("2019-07-04T23:59:01+09:00", "2019-07-04T23:59:01"),
        ("0000:00:00 00:00:00", None),
        ("    :  :     :  :  ", None),
        ("2019:13:04 00:00:00", None),
    ],
)
def test_the_date_taken(tmp_path, kind, stated, taken):
    tags = exif_of({306: "2024:01:01 00:00:00"}, {36867: stated})
    assert identify(written(tmp_path, encoded(cat(), kind, exif=tags))).taken == taken


@pytest.mark.parametrize(
    "text",
    [
        b"Creation Time\0Thu, 4 Jul 2019 23:59:01 +0900",
        b'XML:com.adobe.xmp\0<a photoshop:DateCreated="2019-07-04T23:59:01.5"/>',
    ],
)
def test_dates_outside_exif(tmp_path, text):
    content = with_chunks(encoded(cat(), "PNG"), chunk(b"tEXt", text), last=True)
    assert identify(written(tmp_path, content)).taken == "2019-07-04T23:59:01"


@pytest.mark.parametrize("kind", ALL)
def test_half_a_file_has_no_identity(digest, kind):
    content = encoded(cat((200, 200)), kind)
    with pytest.raises(ImageError):
        digest(content[: len(content) // 2])
