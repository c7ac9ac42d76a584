"""What any rank can do with a file: name its bytes and its pixels, and encode it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.distributed import Job
from brgpu.encoding.encoder import Encoder
from brgpu.errors import ImageError
from brgpu.features.batches import batch_size, chunks, extract_all
from brgpu.features.colours import colour_shares
from brgpu.images.decode import Size, refuse_raw
from brgpu.images.identity import Identity, identify, load_identified
from brgpu.images.load import Moment, Photo, in_background, pictures
from brgpu.images.perceptual import perceptual_hash
from brgpu.images.walk import is_video
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.checks import bytes_digest


class Order(NamedTuple):
    """A file to read, the digest of its bytes, and whether it is a video."""

    path: str
    digest: bytes
    is_video: bool


@dataclass
class Reading:
    """What was read of one picture, or of a whole video that the index holds already.

    Attributes:
        identity: That of its file.
        size: Its upright width and height.
        hash: Its `perceptual_hash`.
        colours: Its `colour_shares`.
        moment: In a video, its time. The end of its shot is known once the video has been read.
        vector: (D,) float32 on the CPU; None if the index holds its content already.
    """

    identity: Identity
    size: Size | None = None
    hash: bytes | None = None
    colours: Tensor | None = None
    moment: Moment | None = None
    vector: Tensor | None = None


#: A file gives one or more of these. None says that there is nothing to add.
Result = Reading | ImageError | None


@dataclass
class _Task:
    """One picture on its way from the file to the encoder."""

    number: int
    order: Order | None
    result: Result = None
    photo: Photo | None = None


def _digest(task: tuple[int, str]) -> tuple[int, Order | ImageError]:
    number, path = task
    try:
        return number, Order(path, bytes_digest(refuse_raw(path)), is_video(path))
    except ImageError as error:
        return number, error


def _digests(paths: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Order | ImageError]]:
    return (result for result in in_background(_digest, paths) if isinstance(result, tuple))


def _is_held(source: Catalogue, order: Order, identity: Identity) -> bool:
    return any(source.with_digest(order.digest)) or any(source.with_digest(identity.digest))


class Reader:
    """Reads files for the index in `folder`, and encodes what its last commit does not hold."""

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        self._encoder = encoder
        self._folder = folder

    @property
    def jobs(self) -> dict[str, Job]:
        """The jobs: "digest" makes orders of paths, and "read" takes those, or None to pass."""
        return {"digest": _digests, "read": self._read}

    def _frames(self, number: int, order: Order) -> Iterator[_Task]:
        try:
            identity = identify(order.path)
        except ImageError as error:
            yield _Task(number, order, error)
            return
        with catalogue.transaction(self._folder) as source:
            held = _is_held(source, order, identity)
        if held:
            yield _Task(number, order, Reading(identity))
            return
        for frame in pictures(order.path, True, self._encoder.fit_size):
            if isinstance(frame.source, Moment) and isinstance(frame.image, Photo):
                yield _Task(number, order, Reading(identity, moment=frame.source), frame.image)
            elif isinstance(frame.image, ImageError):
                yield _Task(number, order, frame.image)

    def _tasks(self, orders: Iterable[tuple[int, Order | None]]) -> Iterator[_Task]:
        for number, order in orders:
            if order and order.is_video:
                yield from self._frames(number, order)
            else:
                yield _Task(number, order)

    def _load(self, task: _Task) -> _Task:
        """Decode a photo, and describe it or a frame. This runs in threads."""
        if task.order and task.result is None:
            try:
                photo, identity = load_identified(task.order.path, self._encoder.fit_size)
            except ImageError as error:
                return replace(task, result=error)
            if not photo.drawn:
                task = replace(task, result=Reading(identity), photo=photo)
        if task.photo and isinstance(task.result, Reading):
            image = task.photo.to_pil()
            task.result.size = task.photo.size
            task.result.hash = perceptual_hash(image)
            task.result.colours = colour_shares(image)
        return task

    def _encode(self, batch: list[_Task]) -> None:
        """Give a vector to each picture whose content is new."""
        readings, photos = [], []
        with catalogue.transaction(self._folder) as source:
            for task in batch:
                if not (task.order and task.photo and isinstance(task.result, Reading)):
                    continue
                if task.result.moment or not _is_held(source, task.order, task.result.identity):
                    readings.append(task.result)
                    photos.append(task.photo)
        if photos:
            vectors = torch.stack(extract_all(self._encoder.encode, photos, self._encoder.device))
            for reading, vector in zip(readings, vectors.cpu(), strict=True):
                reading.vector = vector.clone()  # else it takes its batch along to another rank

    def _read(self, orders: Iterable[tuple[int, Order | None]]) -> Iterator[tuple[int, Result]]:
        loaded = (t for t in in_background(self._load, self._tasks(orders)) if isinstance(t, _Task))
        for batch in chunks(loaded, batch_size(self._encoder.device)):
            if any(task.photo for task in batch):
                self._encode(batch)
            yield from ((task.number, task.result) for task in batch)
