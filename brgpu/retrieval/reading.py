"""What any rank can do with a file: name its content, and encode it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee

import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.errors import ImageError
from brgpu.features.batches import batch_size, chunks, extract_all
from brgpu.features.colours import colour_shares
from brgpu.features.team import Job
from brgpu.images.decode import refuse_raw
from brgpu.images.load import Moment, Photo, Source, in_background, load_image, pictures
from brgpu.storage.cache import file_digest

Numbered = Iterable[tuple[int, str]]


@dataclass
class Item:
    """A photo or a video frame, encoded. The end of a frame's shot is known once its video is."""

    vector: Tensor
    colours: Tensor
    moment: Moment | None = None


def content_digest(path: str | os.PathLike[str]) -> bytes:
    """What the catalogue knows a file's content by."""
    try:
        return bytes.fromhex(file_digest(path))[:16]
    except OSError as error:
        raise ImageError(os.fspath(path), error.strerror or str(error)) from error


def _digests(files: Numbered) -> Iterator[tuple[int, bytes | ImageError]]:
    numbers, paths = tee(files)
    digests = in_background(
        lambda path: content_digest(refuse_raw(path)), (path for _, path in paths)
    )
    return zip((number for number, _ in numbers), digests, strict=True)


class Reader:
    """Gives each file one result or more: items, a reason, or None if there is nothing to add."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    @property
    def jobs(self) -> dict[str, Job]:
        """For a `Team`. An empty path stands for a file that needs no encoding."""
        return {"digest": _digests, "encode": self._encode}

    def _load(self, source: Source) -> tuple[Photo, Tensor] | None:
        if isinstance(source, str) and not source:
            return None
        photo = load_image(source, self._encoder.fit_size)
        return None if photo.drawn else (photo, colour_shares(photo.to_pil()))

    def _encode(self, files: Numbered) -> Iterator[tuple[int, Item | ImageError | None]]:
        encoder = self._encoder
        facts, sources = tee(
            (number, *view[:2])
            for number, path in files
            for view in pictures(path, True, encoder.fit_size)
        )
        loaded = in_background(self._load, (source for _, _, source in sources))  # type: ignore[arg-type]
        pairs = (
            (number, what if isinstance(what, Moment) else None, own)
            for (number, what, _), own in zip(facts, loaded, strict=True)
        )
        for batch in chunks(pairs, batch_size(encoder.device)):
            photos = [own[0] for _, _, own in batch if isinstance(own, tuple)]
            encoded = extract_all(encoder.encode, photos, encoder.device)
            vectors = iter(torch.stack(encoded).cpu() if encoded else ())
            for number, moment, own in batch:
                # A copy: a row that is sent to another rank would take its whole batch along.
                yield (
                    number,
                    Item(next(vectors).clone(), own[1], moment) if isinstance(own, tuple) else own,
                )
