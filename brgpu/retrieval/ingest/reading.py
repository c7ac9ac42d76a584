"""The work on a file that any process can do: hash its bytes and its pixels, and encode it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.distributed import Job
from brgpu.encoding.encoder import Encoder
from brgpu.errors import ImageError
from brgpu.features.batches import Keyed, batch_size, extract_all, map_in_batches, map_in_threads
from brgpu.features.colours import colour_shares
from brgpu.images.decode import Size, refuse_raw
from brgpu.images.identity import Identity, identify, load_identified
from brgpu.images.load import Moment, Photo, pictures
from brgpu.images.perceptual import perceptual_hash
from brgpu.images.walk import is_video
from brgpu.retrieval.encoded import PictureEncoder
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.checks import bytes_digest
from brgpu.retrieval.store.folder import detail_of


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
        regions: As in `Encoded`.
    """

    identity: Identity
    size: Size | None = None
    hash: bytes | None = None
    colours: Tensor | None = None
    moment: Moment | None = None
    vector: Tensor | None = None
    regions: Tensor | None = None


#: A file gives one or more of these. None says that there is nothing to add.
Result = Reading | ImageError | None


class _Picture(NamedTuple):
    """A photo or a video frame on its way to the encoder.

    Attributes:
        order: Its file.
        reading: What is known of it so far.
        photo: Its pixels; None for a video that the index holds already, which is not decoded.
    """

    order: Order
    reading: Reading
    photo: Photo | None = None


#: What a loading thread is given: a photo's file, a part of a video, or None for nothing to do.
_Task = Order | _Picture | None


def _order_for(path: str) -> Order:
    return Order(path, bytes_digest(refuse_raw(path)), is_video(path))


def _digest(paths: Iterable[tuple[int, str]]) -> Iterator[Keyed[int, Order]]:
    return map_in_threads(_order_for, (Keyed(number, path) for number, path in paths))


def _is_held(source: Catalogue, order: Order, identity: Identity) -> bool:
    """Whether the index has a file with the same bytes or the same pixels."""
    return any(source.with_digest(order.digest)) or any(source.with_digest(identity.digest))


def _describe(reading: Reading, photo: Photo) -> None:
    """Fill in everything that comes from the pixels, but the vector."""
    image = photo.to_pil()
    reading.size = photo.size
    reading.hash = perceptual_hash(image)
    reading.colours = colour_shares(image)


class Reader:
    """Reads files for the index in `folder`, and encodes what its last commit does not hold."""

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        with catalogue.transaction(folder) as source:
            self._encoder = PictureEncoder(encoder, detail_of(source.meta()))
        self._folder = folder

    @property
    def jobs(self) -> dict[str, Job]:
        """The jobs for a `WorkerGroup`.

        "digest" makes an `Order` of each path. "read" gives the `Result`s of each order, and
        None for None.
        """
        return {"digest": _digest, "read": self._read}

    def _read(self, orders: Iterable[tuple[int, Order | None]]) -> Iterator[tuple[int, Result]]:
        tasks = (
            Keyed[int, _Task](number, task)
            for number, order in orders
            for task in self._tasks(order)
        )
        loaded = map_in_threads(self._load, tasks)
        return map_in_batches(self._encode, loaded, batch_size(self._encoder.device))

    def _tasks(self, order: Order | None) -> Iterable[_Task | ImageError]:
        """A video is decoded here, frame after frame. A photo is left to the threads."""
        return self._frames(order) if order and order.is_video else [order]

    def _frames(self, order: Order) -> Iterator[_Picture | ImageError]:
        try:
            identity = identify(order.path)
        except ImageError as error:
            yield error
            return
        with catalogue.transaction(self._folder) as source:
            held = _is_held(source, order, identity)
        if held:
            yield _Picture(order, Reading(identity))
            return
        for frame in pictures(order.path, True, self._encoder.fit_size):
            if isinstance(frame.source, Moment) and isinstance(frame.image, Photo):
                yield _Picture(order, Reading(identity, moment=frame.source), frame.image)
            elif isinstance(frame.image, ImageError):
                yield frame.image

    def _load(self, task: _Task) -> _Picture | None:
        """Decode a photo, and describe it or a frame. Our own drawings give None."""
        if isinstance(task, Order):
            photo, identity = load_identified(task.path, self._encoder.fit_size)
            task = None if photo.drawn else _Picture(task, Reading(identity), photo)
        if task and task.photo:
            _describe(task.reading, task.photo)
        return task

    def _encode(self, batch: list[_Picture | None]) -> list[Reading | None]:
        """Return each picture's reading, with a vector if its content is new to the index."""
        new = self._new([picture for picture in batch if picture and picture.photo])
        photos = [picture.photo for picture in new if picture.photo]
        if photos:
            encoded = extract_all(self._encoder, photos, self._encoder.device)
            vectors = torch.stack([one.vector for one in encoded]).cpu()
            for picture, vector, (_, regions) in zip(new, vectors, encoded, strict=True):
                # A view would take its whole batch along to another process.
                picture.reading.vector = vector.clone()
                picture.reading.regions = None if regions is None else regions.clone()
        return [picture.reading if picture else None for picture in batch]

    def _new(self, decoded: list[_Picture]) -> list[_Picture]:
        """The pictures that the index does not hold. A video is decoded only if it is new."""
        if not decoded:
            return []
        with catalogue.transaction(self._folder) as source:
            return [
                picture
                for picture in decoded
                if picture.reading.moment
                or not _is_held(source, picture.order, picture.reading.identity)
            ]
