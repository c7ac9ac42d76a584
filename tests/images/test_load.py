"""The right result for each kind of image that people bring."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFile, ImageOps
from skimage import data as samples

import brgpu
from brgpu.errors import ImageError
from brgpu.images import formats, raster
from brgpu.images.decode import decoding
from brgpu.images.load import as_list, expand, image_size, load_image, longest_side, pictures
from tests.images.files import cat, chunk, encoded, pixels, with_chunks, written

KINDS = ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "JPEG2000", "TGA"]


@pytest.fixture(scope="module")
def photo():
    return ImageOps.autocontrast(Image.fromarray(samples.chelsea()).resize((96, 64)))


def error(source, expected, fit=None):
    return np.abs(
        np.asarray(load_image(source, fit).to_pil(), float) - np.asarray(expected.convert("RGB"))
    ).mean()


def png(path, size, depth, kind, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, kind, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_exif_orientation(photo, tmp_path, turn, suffix):
    t = Image.Transpose
    undo = {
        2: t.FLIP_LEFT_RIGHT,
        3: t.ROTATE_180,
        4: t.FLIP_TOP_BOTTOM,
        5: t.TRANSPOSE,
        6: t.ROTATE_90,
        7: t.TRANSVERSE,
        8: t.ROTATE_270,
    }
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = turn
    (photo.transpose(undo[turn]) if turn > 1 else photo).save(
        path, exif=exif, **({} if suffix == "tif" else {"quality": 98})
    )
    assert error(path, photo) < 4
    assert error(path, photo.resize((24, 16)), longest_side(24)) < 6
    assert image_size(path) == load_image(path, longest_side(24)).size == (96, 64)
    with Image.open(path) as image:
        assert error(image, photo) < 4


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize(
    "form", ["grey.png", "grey.tif", "rgb.png", "rgb.tif", "deflated.tif", "planar.tif"]
)
def test_deep_images_are_scaled(photo, tmp_path, white, form):
    expected, path = photo.convert("L") if form.startswith("grey") else photo, tmp_path / form
    values = np.rint(np.asarray(expected) / 255 * white).astype(np.uint16)
    if form == "grey.png":
        Image.fromarray(values).save(path)
    elif form == "rgb.png":
        png(
            path, photo.size, 16, 2, b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
        )
    elif form == "planar.tif":
        tifffile.imwrite(
            path, np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate"
        )
    else:
        tifffile.imwrite(path, values, compression="zlib" if form == "deflated.tif" else None)
    assert error(path, expected) < 1


@pytest.mark.parametrize("white", [1, 255, 7.5])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_float_images_are_scaled(photo, tmp_path, white, mode):
    expected = ImageOps.autocontrast(photo.convert(mode))
    values = np.asarray(expected, np.float32) / 255 * white
    values[0, 0] = np.nan
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb" if mode == "RGB" else None)
    assert error(tmp_path / "a.tif", expected) < 1


@pytest.mark.parametrize(
    ("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.gif")]
)
def test_black_line_art_is_laid_on_white(tmp_path, mode, name):
    art, expected = Image.new("RGBA", (20, 20), (0, 0, 0, 0)), Image.new("RGB", (20, 20), "white")
    art.paste((0, 0, 0, 255), (5, 5, 7, 15))
    expected.paste((0, 0, 0), (5, 5, 7, 15))
    art.convert(mode).save(tmp_path / name)
    assert error(tmp_path / name, expected) == 0


@pytest.mark.parametrize(
    ("mode", "name"),
    [("CMYK", "a.tif"), ("CMYK", "a.jpg"), ("L", "a.png"), ("P", "a.png"), ("1", "a.tif")],
)
def test_other_modes_equal_their_rgb_copy(photo, tmp_path, mode, name):
    photo.convert(mode).save(tmp_path / name, **({"quality": 98} if name == "a.jpg" else {}))
    assert error(tmp_path / name, photo.convert(mode)) < 2


def test_wrong_extension_trailing_bytes_and_broken_exif(photo, tmp_path):
    photo.save(tmp_path / "clean.jpg")
    (tmp_path / "odd.PNG").write_bytes((tmp_path / "clean.jpg").read_bytes() + b"trailing" * 50)
    photo.save(tmp_path / "exif.jpg", exif=b"Exif\0\0nonsense")
    for name in ("odd.PNG", "exif.jpg"):
        assert torch.equal(
            load_image(tmp_path / name).pixels, load_image(tmp_path / "clean.jpg").pixels
        )


def test_unreadable_files_say_why(photo, tmp_path, monkeypatch):
    photo.save(tmp_path / "whole.jpg")
    photo.save(tmp_path / "raw.NEF", "TIFF")
    whole = (tmp_path / "whole.jpg").read_bytes()
    for name, content in {
        "cut.jpg": whole[: len(whole) // 2],
        "empty.jpg": b"",
        "page.jpg": b"<html>",
        "a.heic": b"\0\0\0\x18ftypheic" + bytes(40),
    }.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(formats, "readable_formats", lambda: ["JPEG", "TIFF"])
    reasons = {
        "cut.jpg": "truncated",
        "empty.jpg": "empty",
        "page.jpg": "not an image",
        "raw.NEF": "RAW",
        "a.heic": "'heic' extra",
        "gone.jpg": "No such file",
    }
    for name, reason in reasons.items():
        with pytest.raises(ImageError, match=f"{name}: .*{reason}"):
            load_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.webp"])
def test_the_first_frame_is_used_and_said_so(tmp_path, caplog, name):
    first = Image.new("RGB", (16, 16), "red")
    first.save(tmp_path / name, save_all=True, append_images=[Image.new("RGB", (16, 16), "blue")])
    assert error(tmp_path / name, first) < 3
    assert "only the first" in caplog.text


def test_the_size_limit_is_ours_and_comes_from_the_header(photo, tmp_path, monkeypatch):
    with pytest.raises(ImageError, match="1,600 megapixels is over the limit of 1,000"):
        load_image(png(tmp_path / "huge.png", (40_000, 40_000), 8, 0, b""))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    photo.save(tmp_path / "a.png")
    assert error(tmp_path / "a.png", photo) == 0
    assert Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setenv("BRGPU_MAX_MEGAPIXELS", "0.001")
    with pytest.raises(ImageError, match="over the limit"):
        load_image(tmp_path / "a.png")


def test_tensors_arrays_and_crops(photo):
    array = np.array(photo)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    for source in (
        photo,
        array,
        array / 255,
        tensor,
        tensor / 255,
        tensor.float(),
        tensor.long(),
        tensor / 254.9,
    ):
        assert error(source, photo) < 0.5
    assert error(brgpu.Crop(tensor, (10, 5, 500, 30)), photo.crop((10, 5, 96, 30))) == 0
    for bad in (tensor[None], tensor[:, :0], 3.5, brgpu.Crop(photo, (200, 0, 300, 10))):
        with pytest.raises(brgpu.BrgpuError):
            load_image(bad)


def test_real_files(data):
    upright = load_image(data / "formats/orientation/Landscape_1.jpg", longest_side(90)).to_pil()
    for path in (data / "formats/orientation").glob("*.jpg"):
        assert error(path, upright, longest_side(90)) < 2
    for path in (data / "formats/assorted").iterdir():
        if not path.name.startswith("LICENSE"):
            assert 10 < load_image(path).pixels.float().mean() < 255, path
    assert (
        error(
            data / "formats/assorted/hopper_16bit.pgm",
            Image.open(data / "formats/assorted/hopper_gray.jpg"),
        )
        < 5
    )


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"restart_marker_blocks": 1}, {"progressive": True}]
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_lacks_its_end_is_read(tmp_path, mode, options):
    whole = encoded(cat((300, 400)).convert(mode), "JPEG", **options)
    expected = pixels(written(tmp_path, whole))
    for content in (whole[:-1], whole[:-2], whole[:-2] + bytes(999)):
        assert np.array_equal(pixels(written(tmp_path, content)), expected)
    for content in (whole[:-25], whole[: len(whole) * 98 // 100]):
        assert np.abs(pixels(written(tmp_path, content)) - expected)[:380].mean() < 0.5
    for content in (whole[: len(whole) // 6], whole[: len(whole) // 6].ljust(len(whole), b"\0")):
        with pytest.raises(ImageError, match="truncated"):
            load_image(written(tmp_path, content))
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_jpeg_needs_95_percent_of_its_rows(tmp_path):
    whole = encoded(cat((32, 1600)), "JPEG", restart_marker_rows=1)
    row_ends = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7]", whole)]
    assert len(row_ends) == 99
    assert load_image(written(tmp_path, whole[: row_ends[94]])).size == (32, 1600)
    with pytest.raises(ImageError, match="holds 94% of its rows"):
        load_image(written(tmp_path, whole[: row_ends[93]]))


@pytest.mark.parametrize(
    ("kind", "lost"), [("PNG", 1), ("PNG", 12), ("PNG", 16), ("PNG", 20), ("GIF", 2), ("TGA", 26)]
)
def test_other_files_that_lack_only_their_trailer(photo, tmp_path, kind, lost):
    whole = encoded(photo, kind)
    assert np.array_equal(
        pixels(written(tmp_path, whole[:-lost])), pixels(written(tmp_path, whole))
    )


@pytest.mark.parametrize("last", [False, True])
def test_no_metadata_makes_a_png_unreadable(photo, tmp_path, last):
    xmp = zlib.compress(b'<a tiff:Orientation="6"/>' + b" " * 2**22)
    content = with_chunks(
        encoded(photo, "PNG"),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + xmp),
        *[chunk(b"zTXt", b"workflow\0\0" + xmp)] * 20,
        chunk(b"tEXt", b"Title\0bad checksum")[:-4] + bytes(4),
        chunk(b"iCCP", b"a\0\0not deflated"),
        last=last,
    )
    assert error(written(tmp_path, content), photo.transpose(Image.Transpose.ROTATE_270)) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [*KINDS, "HEIF"])
def test_pillow_s_settings_are_never_touched(photo, tmp_path, monkeypatch, kind):
    path = written(tmp_path, encoded(photo, kind))
    expected = pixels(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(raster, "_STRIP", 1000)

    def fit(size):
        assert Image.MAX_IMAGE_PIXELS == 100
        return size

    assert np.array_equal(pixels(path, fit), expected)
    assert load_image(brgpu.Crop(path, (0, 0, 50, 40))).size == (50, 40)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_the_host_s_limit_holds_for_the_host_alone(photo, tmp_path, monkeypatch, kind):
    path = written(tmp_path, encoded(photo, kind))
    expected = np.asarray(Image.open(io.BytesIO(encoded(photo, kind))).convert("RGB"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert image_size(path) == photo.size
    with decoding(path) as still:
        assert np.array_equal(still.upright(None), expected)
        with pytest.raises(Image.DecompressionBombError):
            Image.open(path)


@pytest.mark.filterwarnings("error")
def test_odd_files_above_pillow_s_limit(photo, tmp_path, monkeypatch):
    frames = {"save_all": True, "append_images": [photo.rotate(180)]}
    contents = [encoded(photo, kind, disposal=2, **frames) for kind in ("GIF", "WEBP", "TIFF")]
    contents.append(encoded(photo, "JPEG")[:-2])
    paths = [written(tmp_path, content) for content in contents]
    expected = [pixels(path) for path in paths]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal([pixels(path) for path in paths], expected)


def test_the_host_s_leniency_does_not_let_in_half_a_picture(photo, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = encoded(photo, "PNG")
    with pytest.raises(ImageError, match="truncated"):
        load_image(written(tmp_path, whole[: len(whole) // 2]))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "1", "I;16", "F"])
@pytest.mark.parametrize("side", [7, 40, 96])
def test_strips_give_what_the_whole_gives(photo, monkeypatch, mode, side):
    image = (photo.convert("L") if mode == "I;16" else photo).convert(mode)
    if mode.endswith("A"):
        image.putalpha(photo.convert("L"))
    expected = load_image(load_image(image).to_pil(), longest_side(side)).to_pil()
    monkeypatch.setattr(raster, "_STRIP", 500)
    assert error(image, expected, longest_side(side)) == 0


@pytest.mark.filterwarnings("ignore")
def test_odd_arguments_work_or_say_why(photo, tmp_path):
    tensor = torch.from_numpy(np.array(photo)).permute(2, 0, 1)
    for source in (tensor.to_sparse(), (tensor / 255).requires_grad_(), tensor.bfloat16()):
        assert error(source, photo) == 0
    assert [error(one, photo) for one in as_list(tensor[None].to_sparse())] == [0]
    with Image.open(written(tmp_path, encoded(photo, "PNG"))) as closed:
        pass
    for reason, source in {
        "meta": tensor.to("meta"),
        "complex": tensor.cfloat(),
        "object": np.array(photo, object),
        "nested": torch.nested.nested_tensor([tensor[0], tensor[1]]),
        "empty": Image.new("RGB", (0, 5)),
        "closed": closed,
        "not bytes": as_list(b"GIF89a")[0],
    }.items():
        with pytest.raises(brgpu.BrgpuError, match=reason):
            load_image(source)


def test_a_hit_is_not_resolved_until_it_is_loaded():
    class Hit:
        time = None

        def __fspath__(self):
            raise ImageError("a.jpg", "gone")

    hit = Hit()
    assert list(expand([hit])) == [(hit, False)]
    assert list(pictures(hit, False, longest_side(9))) == [(hit, hit, False)]
