"""Examples of any kind, as vectors. A file is encoded once, however often it is used."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import extract_stream
from brgpu.images.load import ImageLike, as_list, expand, is_still_file
from brgpu.progress import progress
from brgpu.retrieval.arguments import ExamplesLike, as_id
from brgpu.retrieval.concept import Concept, Evidence, Place
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.learn.learning import check_example_count
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.search.ranking import Scorer
from brgpu.retrieval.search.runs import Runs
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.checks import bytes_digest
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

log = logging.getLogger("brgpu")


class _Example(NamedTuple):
    """One example, or a matrix of vectors.

    Attributes:
        value: An item's id, an (n, D) matrix, or what `expand` gave.
        hit: The hit that it was given as, if any.
        in_folder: Whether it was found in a folder, and so may be skipped.
    """

    kind: Literal["item", "vectors", "image"]
    value: Any
    hit: Hit | None = None
    in_folder: bool = False


class Examples:
    """What a user gave as examples: counted at once, and read or encoded only on request.

    Args:
        given: Paths, folders, images, `Crop`s, hits, item ids or vectors; one or many.
    """

    def __init__(self, given: ExamplesLike | None, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._dim = snapshot.store.vectors.dim
        self._examples = list(self._sort_out(given))

    def __len__(self) -> int:
        return sum(len(e.value) if e.kind == "vectors" else 1 for e in self._examples)

    def _sort_out(self, given: ExamplesLike | None) -> Iterator[_Example]:
        if _is_float_array(given) and (given.ndim == 1 or given.shape[1:] == (self._dim,)):
            yield self._as_vectors(given)
            return
        listed = as_list(given)
        hits = [example for example in listed if isinstance(example, Hit)]
        ids = iter(self._snapshot.items.ids_of(hits) if hits else ())
        for example in listed:
            if isinstance(example, Hit):
                yield self._from_hit(example, next(ids))
            elif (item := as_id(example)) is not None:
                yield _Example("item", item)
            elif isinstance(example, Tensor | np.ndarray) and example.ndim == 1:
                yield self._as_vectors(example)
            else:
                for image in expand([example]):
                    yield _Example("image", image.source, in_folder=image.in_folder)

    def _as_vectors(self, values: Tensor | np.ndarray) -> _Example:
        if values.shape[-1] != self._dim:
            raise BrgpuError(
                f"The index holds {self._dim}-D vectors, not {values.shape[-1]}-D ones."
            )
        return _Example("vectors", as_matrix(values[None] if values.ndim == 1 else values))

    @staticmethod
    def _from_hit(hit: Hit, item: int | None) -> _Example:
        if item is not None:
            return _Example("item", item, hit)
        if hit.key and not hit.origin:
            raise BrgpuError(f"Item {hit.id} is a vector of another index; give the vector itself.")
        return _Example("image", hit, hit)

    def _read(self, encoder: Encoder | None) -> Iterator[tuple[list[_Example], Tensor]]:
        """Groups of examples that could be used, each with its vectors."""
        for kind, group in groupby(self._examples, lambda example: example.kind):
            examples = list(group)
            if kind == "item":
                yield examples, self._snapshot.vectors([example.value for example in examples])
            elif kind == "image":
                yield _image_vectors(examples, self._snapshot, encoder)
            else:
                blocks = [block for e in examples for block in float_blocks(e.value)]
                yield examples, self._joined(blocks)

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        device = self._snapshot.device
        return torch.cat([torch.empty(0, self._dim, device=device), *(p.to(device) for p in parts)])

    def vectors(self, encoder: Encoder | None) -> Tensor:
        """(n, D) float32, in the order given."""
        return self._joined([vectors for _, vectors in self._read(encoder)])

    def images(self) -> list[ImageLike]:
        """The examples as images. An item becomes its hit."""
        items = self._snapshot.items
        images: list[ImageLike] = []
        for example in self._examples:
            if example.kind == "vectors":
                raise BrgpuError("This needs pictures, and not their vectors.")
            if example.kind == "item":
                images += items.hits(items.rows([example.value]), dead=True)
            elif not isinstance(example.value, ImageError):
                images.append(example.value)
        return images

    def evidence(self, encoder: Encoder | None, concept: Concept | None = None) -> Evidence:
        """The vectors, with the places of those that are pictures of a collection.

        A video hit covers its run. A frame that came from no search covers its run under `concept`.
        """
        parts = []
        places: list[Place | None] = []
        for examples, vectors in self._read(encoder):
            parts.append(vectors)
            if examples[0].kind == "vectors" or not self._snapshot.store.meta["has_encoder"]:
                places += [None] * len(vectors)
            elif examples[0].kind == "image":
                places += [_place(example.hit) for example in examples]
            else:
                places += self._places_of_items(examples, concept)
        return Evidence(self._joined(parts), places)

    def _places_of_items(
        self, examples: list[_Example], concept: Concept | None
    ) -> list[Place | None]:
        items = self._snapshot.items
        hits = items.hits(items.rows([example.value for example in examples]), dead=True)
        if concept:
            scorer = Scorer.of_concept(concept, self._snapshot.device, unmarked_only=True)
            runs = Runs(self._snapshot, scorer.weights)
        places = []
        for example, hit in zip(examples, hits, strict=True):
            if example.hit and example.hit.is_run:
                hit = replace(hit, span=example.hit.span, is_run=True)
            elif concept:
                # A new mark stops short of the earlier ones, unless it is there to replace one.
                covered = partial(scorer.left_out.covers, hit)
                hit = runs.spanned(hit, (lambda _: False) if covered(hit.time) else covered)
            places.append(_place(hit))
        return places


def gather_evidence(
    right: ExamplesLike | None,
    wrong: ExamplesLike | None,
    concept: Concept | None,
    snapshot: Snapshot,
    encoder: Encoder | None,
) -> tuple[Evidence, Evidence]:
    """Right and wrong examples for a `concept`, or a new one. Too many are refused at once."""
    positives = Examples(right, snapshot)
    negatives = Examples(wrong, snapshot)
    held = len(concept.positives) + len(concept.negatives) if concept else 0
    check_example_count(held + len(positives) + len(negatives), snapshot.store.vectors.dim)
    return positives.evidence(encoder, concept), negatives.evidence(encoder, concept)


def _is_float_array(value: object) -> TypeGuard[Tensor | np.ndarray]:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.ndim > 0
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim > 0


def _place(hit: Hit | None) -> Place | None:
    if hit is None or hit.origin is None:
        return None
    return Place(hit.content, hit.time, *(hit.span if hit.span and hit.is_run else ()))


def _indexed_vector(digest: bytes, snapshot: Snapshot) -> Tensor | None:
    """The vector of the photo with these bytes, if the index holds one."""
    with snapshot.items.catalogue() as source:
        record = next(source.with_digest(digest), None)
        if record is None or record.first >= snapshot.store.next_id:
            return None
        is_photo = source.picture(record.first).time is None
    return snapshot.vectors([record.first])[0] if is_photo else None


def _file_digest(image: ImageLike | ImageError) -> bytes | None:
    if is_still_file(image):
        with suppress(ImageError):  # the loader reports it
            return bytes_digest(image)
    return None


def _image_vectors(
    images: list[_Example], snapshot: Snapshot, encoder: Encoder | None
) -> tuple[list[_Example], Tensor]:
    """The images that can be read, and their vectors: from the index, the cache or the encoder."""
    if encoder is None:
        raise BrgpuError("An index of bare vectors cannot encode images; give item ids or vectors.")
    cache = Cache("examples", encoder.identity)
    digests = [_file_digest(image.value) for image in images]
    vectors: dict[int, Tensor] = {}
    for i, digest in enumerate(digests):
        if digest and (indexed := _indexed_vector(digest, snapshot)) is not None:
            vectors[i] = indexed
        elif digest and (entry := cache.get(digest.hex())):
            vectors[i] = entry.tensors["vector"].to(snapshot.device)
    new = [i for i in range(len(images)) if i not in vectors]
    sources = (images[i].value for i in new)
    results = extract_stream(encoder, sources, encoder.fit_size, encoder.device)
    for i, result in zip(new, progress(results, "Encoding examples", len(new)), strict=True):
        if isinstance(result, ImageError):
            if not images[i].in_folder:
                raise result
            log.warning("Skipped %s", result)
            continue
        photo, vector = result
        if not (photo.drawn and images[i].in_folder):
            vectors[i] = vector
        if (digest := digests[i]) and not photo.drawn:
            cache.put(digest.hex(), Bundle({}, {"vector": vector}))
    if not vectors:
        raise BrgpuError("None of the example images can be read.")
    usable = sorted(vectors)
    return [images[i] for i in usable], torch.stack([vectors[i] for i in usable])
