"""Telling an edit of a file's pixels from one that left them alone, where digests cannot.

A file that was recoded without loss has a new digest. So has any tagged file that an index of
format version 1 or 2 holds, since those knew only the digests of bytes. Both give the vectors that
they gave before.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from brgpu.errors import ImageError
from brgpu.images.decode import decoding
from brgpu.images.video import is_mirrored
from brgpu.retrieval.store.folder import Writer
from brgpu.retrieval.store.records import Picture, Record

# The earlier formats ignored colour profiles. Converting from Display P3 moves a SigLIP vector by
# up to this share of its length, which is a cosine of 0.997.
_RECOLOURING = 0.08


def _has_colour_profile(path: str) -> bool:
    with suppress(ImageError), decoding(path) as still:
        return still.profile is not None
    return False


def is_unchanged(writer: Writer, old: Record, path: str, pictures: Sequence[Picture]) -> bool:
    """Whether the `pictures` just read from `path` are those of an `old` record."""
    earlier = writer.catalogue.pictures(old.ids)
    if writer.encode_alike(earlier, pictures):
        return True
    is_earlier_photo = earlier[0].hash is None and earlier[0].time is None
    return (
        is_earlier_photo
        and _has_colour_profile(path)
        and writer.encode_alike(earlier, pictures, tolerance=_RECOLOURING)
    )


def _new_by_colours(writer: Writer, first_new: int) -> dict[bytes, list[Record]]:
    by_colours = defaultdict(list)
    for record in writer.catalogue.visible(first_new):
        by_colours[_colours(writer, record)].append(record)
    return by_colours


def _colours(writer: Writer, record: Record) -> bytes:
    return writer.colours.read(writer.rows([record.first])).numpy().tobytes()


def _candidates(writer: Writer, first_new: int) -> Iterator[tuple[Record, Record]]:
    """Pairs of a hidden record and a new one: at one path, and then with the same colours."""
    source = writer.catalogue
    yield from source.replaced_records(first_new)
    undigested = [
        record for record in source.hidden_records() if record.key and record.node is None
    ]
    if undigested:
        by_colours = _new_by_colours(writer, first_new)
        for old in undigested:
            yield from ((old, new) for new in by_colours.get(_colours(writer, old), ())[:8])


def link_to_hidden(writer: Writer, first_new: int) -> list[Record]:
    """Tie the records from id `first_new` on to the hidden ones that they came from.

    This catches what a pass cannot see at a file's path: the file had also moved, or was away when
    the index was last brought up to date.

    Returns:
        The hidden records whose files turned out to be unchanged, and that are visible again.
    """
    source = writer.catalogue
    restored = []
    for old, new in _candidates(writer, first_new):
        are_current = (source.record_of(old.first), source.record_of(new.first)) == (old, new)
        if not (are_current and old.key and new.key) or source.successor(old.key):
            continue
        pictures = source.pictures(new.ids)
        if not source.has_copies(new) and is_unchanged(writer, old, new.name, pictures):
            source.put([replace(new, first=old.first, key=old.key)])
            source.put([replace(new, key=None, hidden=True)])  # the next prune deletes its rows
            source.move_digests(new.key, old.key)
            if pictures[0].time is None:
                source.put_pictures([pictures[0]._replace(id=old.first)])
            restored.append(old)
        elif old.path == new.path:
            source.set_successor(old.key, new.key)
    return restored


def retire_mirrored_videos(writer: Writer) -> None:
    """Have the videos read again that format versions 1 and 2 showed upside down.

    Boxes on those frames do not fit today's, so they come to need a look.
    """
    source = writer.catalogue
    for record in source.undigested_videos():
        if is_mirrored(record.name):
            source.put([replace(record, key=None, hidden=True)])
