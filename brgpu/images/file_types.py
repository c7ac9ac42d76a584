"""Whether a file is an image, a video or neither, by its first bytes and its name."""

import codecs
import os
import re
from contextlib import suppress
from typing import Literal

RAW_SUFFIXES = frozenset(
    ".3fr .arw .cr2 .cr3 .crw .dng .erf .kdc .mrw .nef .nrw .orf .pef .raf .raw .rw2 .sr2 .srw "
    ".x3f".split()
)
IMAGE_SUFFIXES = RAW_SUFFIXES | frozenset(
    ".apng .avif .bmp .gif .heic .heif .hif .j2k .jfif .jp2 .jpe .jpeg .jpg .jxl .mpo .pbm .pfm "
    ".pgm .png .pnm .ppm .psd .tga .tif .tiff .webp".split()
)
_MOTION_JPEG_SUFFIXES = frozenset({".mjpeg", ".mjpg"})
# Text goes by these too: TypeScript, and numbered logs.
_SHARED_SUFFIXES = frozenset({".264", ".265", ".mts", ".ts"})
#: A file of such a name that cannot be read is listed. Other videos are known by their content.
VIDEO_SUFFIXES = (_MOTION_JPEG_SUFFIXES | _SHARED_SUFFIXES) | frozenset(
    ".3g2 .3gp .3gpp .asf .avi .braw .crm .dav .divx .dv .f4v .flv .h264 .h265 .hevc .insv .lrv "
    ".m1v .m2t .m2ts .m2v .m4v .mkv .mov .mp4 .mpeg .mpg .mxf .ogv .qt .r3d .rmvb .tod .vob .vro "
    ".webm .wmv .wtv".split()
)
# Not worth opening: sidecars, unfinished downloads, thumbnails, and sound in a video's container.
_OTHER_SUFFIXES = frozenset(
    ".3ga .aac .aae .aax .crdownload .csv .json .m4a .m4b .m4p .m4r .md .mka .mp3 .part .thm .txt "
    ".weba .wma .xml .xmp .yaml".split()
)
# ExifTool leaves `a.jpg_original` beside each file whose tags it edits.
_EXIFTOOL_BACKUP = "_original"

_HEAD = 1024  # bytes; they hold four packets of a transport stream, wherever it was cut
_JPEG = b"\xff\xd8\xff"
_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|.{8}(?:WEBP|avi[fs]|he[iv][cx]|mif1|msf1)",
    re.DOTALL,
)
_VIDEO = re.compile(
    rb"""
      .{4}ftyp(?!M4[ABP]|crx|jp2|jxl)             # MP4 and MOV, but for sound and stills
    | .{4}mdat.*\0 | \0.{3}(?:moov|wide|free|skip|pnot)  # older QuickTime
    | \x1a\x45\xdf\xa3                            # Matroska and WebM
    | RIFF.{4}(?:AVI|CDXA)
    | \x30\x26\xb2\x75\x8e\x66                    # ASF and WMV
    | \xb7\xd8\x00\x20\x37\x49                    # WTV
    | \x06\x0e\x2b\x34\x02\x05                    # MXF
    | \x1f\x07\x00[\x3f\xbf]                      # DV
    | OggS.*\x80theora
    | FLV\x01 | DKIF\0 | \.RMF\0 | YUV4MPEG2\ W | nut/multimedia\ container\0
    | DHAV[\xf0-\xfd] | DAHUA.*\0 | IMKH.*\0 | H[XE]V[ST].*\0  # CCTV recorders
    | \0{2,3}\x01[\xb0\xb3\xba]                   # MPEG-4, MPEG-1 and 2, and program streams
    | \0{2,3}\x01(?:\x09.\0\0|[\x27\x47\x67][\x42\x4d\x58\x64\x6e\x7a\xf4])  # H.264
    | \0{2,3}\x01[\x40\x46]\x01                   # H.265
    | \x12\x00\x0a                                # AV1
    | --.{1,80}\r\nContent-[Tt]ype:\ image/jpeg.{,200}\xff\xd8\xff  # a saved camera stream
    """,
    re.DOTALL | re.VERBOSE,
)
# Packets of 188 bytes that start with "G", which some recorders pad to 192 or 204.
_TRANSPORT_STREAM = re.compile(rb".{,203}?G(?:(?:.{187}G){4}|(?:.{191}G){4}|(?:.{203}G){4})", re.S)
# BMP, PNM, PSD and BigTIFF. Their rows can be as long as packets, and a column can be all "G".
_BITMAP = re.compile(rb"BM.{13}\0\0\0|P[1-6Ff]\s|8BPS|II\+\0|MM\0\+", re.DOTALL)

Kind = Literal["image", "video"]


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _is_text(head: bytes) -> bool:
    return b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _is_transport_stream(head: bytes) -> bool:
    is_flat_bitmap = head.count(b"G") > len(head) // 32
    return not (is_flat_bitmap or _is_text(head)) and bool(_TRANSPORT_STREAM.match(head))


def kind_of(path: str) -> Kind | None:
    """What a regular file holds. Its name decides only if its content does not.

    Raises:
        OSError: If the file cannot be read.
    """
    suffix = _suffix(path)
    if suffix in _OTHER_SUFFIXES:
        return None
    if suffix in RAW_SUFFIXES:
        return "image"
    with open(path, "rb", buffering=0) as file:
        head = file.read(_HEAD)
    if _IMAGE.match(head):
        is_motion_jpeg = head.startswith(_JPEG) and suffix in _MOTION_JPEG_SUFFIXES
        return "video" if is_motion_jpeg else "image"
    is_bitmap = _BITMAP.match(head) or suffix == ".tga"  # TGA has no signature
    if _VIDEO.match(head) or (not is_bitmap and _is_transport_stream(head)):
        return "video"
    if suffix in IMAGE_SUFFIXES:
        return "image"
    if suffix in _SHARED_SUFFIXES and _is_text(head):
        return None
    return "video" if suffix in VIDEO_SUFFIXES else None


def is_video(path: str) -> bool:
    """Whether a file holds a video or, if it cannot be read, is named as one."""
    with suppress(OSError):
        if os.path.isfile(path):  # reading from a pipe would use it up
            return kind_of(path) == "video"
    return _suffix(path) in VIDEO_SUFFIXES


def is_media(path: str, *, video: bool) -> bool:
    """Whether a walk takes a regular file. Raises `OSError` if it must be read, and cannot be."""
    suffix = _suffix(path)
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix.endswith(_EXIFTOOL_BACKUP) and os.path.exists(path.removesuffix(_EXIFTOOL_BACKUP)):
        return False
    if suffix in VIDEO_SUFFIXES and (not video or suffix not in _SHARED_SUFFIXES):
        return video
    kind = kind_of(path)
    return kind == "image" or (video and kind == "video")
