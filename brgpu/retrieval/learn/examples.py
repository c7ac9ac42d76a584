"""Examples of any kind, as vectors and regions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import Crop, ImageLike, InputImage, as_list, expand
from brgpu.retrieval.arguments import ExamplesLike, as_id
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.encoded import PictureEncoder
from brgpu.retrieval.evidence import Evidence, Place
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.learn.images import encode_images
from brgpu.retrieval.learn.learning import check_example_count
from brgpu.retrieval.learn.objects import Bag
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.search.objects import same_region
from brgpu.retrieval.search.runs import Runs
from brgpu.retrieval.search.scorer import concept_scorer
from brgpu.retrieval.search.snapshot import Snapshot


class _Example(NamedTuple):
    """One example, or a matrix of vectors.

    Attributes:
        value: An item's id, an (n, D) matrix, or what `expand` gave.
        hit: The hit that it was given as, if any.
        in_folder: Whether it was found in a folder, and so may be skipped.
        regions: An image's packed regions, once it has been encoded.
        place: An image's, if it then turns out to be a photo of the index.
    """

    kind: Literal["item", "vectors", "image"]
    value: Any
    hit: Hit | None = None
    in_folder: bool = False
    regions: Tensor | None = None
    place: Place | None = None

    @property
    def object_crop(self) -> Crop | None:
        """If it is a hit on an object, that object. Its vector is still the whole picture's."""
        hit = self.hit
        return Crop(hit, hit.box) if hit and hit.box and hit.region is not None else None

    @property
    def picture(self) -> int | str | None:
        """The id of its item or, for a hit from another index, its key."""
        if self.kind == "item":
            return int(self.value)
        return self.hit.key if self.hit else None


class Marks(NamedTuple):
    """New evidence for a concept: its pictures, and the regions of those that have any."""

    right: Evidence
    wrong: Evidence
    bags: list[Bag]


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

    def _from_hit(self, hit: Hit, item: int | None) -> _Example:
        if hit.box and hit.region is not None and not self._snapshot.regions.count:
            return _Example("image", Crop(hit, hit.box))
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
                images = [InputImage(example.value, example.in_folder) for example in examples]
                encoded = encode_images(images, self._snapshot, encoder)
                usable = [
                    examples[i]._replace(regions=one.regions, place=place)
                    for i, (one, place) in encoded.items()
                ]
                yield usable, torch.stack([one.vector for one, _ in encoded.values()])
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
        """The examples as images. An item becomes its hit, and an object its crop."""
        items = self._snapshot.items
        images: list[ImageLike] = []
        for example in self._examples:
            if example.kind == "vectors":
                raise BrgpuError("This needs pictures, and not their vectors.")
            if crop := example.object_crop:
                images.append(crop)
            elif example.kind == "item":
                images += items.hits(items.rows([example.value]), dead=True)
            elif not isinstance(example.value, ImageError):
                images.append(example.value)
        return images

    def evidence(
        self, encoder: Encoder | None, concept: Concept | None, *, right: bool
    ) -> tuple[Evidence, list[Bag]]:
        """The pictures' vectors with their places in a collection, and their regions.

        A video hit covers its run. A frame that came from no search covers its run under `concept`.
        A right object makes its picture right, but a wrong one says nothing of its picture.
        """
        parts = []
        bags = []
        for examples, vectors in self._read(encoder):
            if examples[0].kind == "vectors":
                parts.append(Evidence.of(vectors))
                continue
            if examples[0].kind == "image":
                places = [_place(example.hit) or example.place for example in examples]
            else:
                places = self._places_of_items(examples, concept)
            if self._snapshot.regions.count:
                for example, vector, place in zip(examples, vectors, places, strict=True):
                    boxed = bool(example.object_crop) or isinstance(example.value, Crop)
                    row = self._regions(example, encoder)
                    bags.append(Bag(row, vector, place, right, boxed, concept is not None))
            flags = torch.tensor(_speak_of_pictures(examples, right), device=vectors.device)
            parts.append(Evidence(vectors, places).keep(flags))
        places = [place for part in parts for place in part.places]
        return Evidence(self._joined([part.vectors for part in parts]), places), bags

    def _regions(self, example: _Example, encoder: Encoder | None) -> Tensor:
        """Its packed regions. An object's are all the same, and are stored or else described."""
        snapshot = self._snapshot
        if crop := example.object_crop:
            assert example.hit and encoder
            is_here = example.kind == "item"
            if is_here and (row := same_region(example.hit, example.value, snapshot)) is not None:
                return row
            return PictureEncoder(encoder, snapshot.store.detail).crop_regions(crop)
        if example.regions is not None:
            return example.regions
        return snapshot.regions.packed(snapshot.items.rows([example.value]))[0]

    def _places_of_items(
        self, examples: list[_Example], concept: Concept | None
    ) -> list[Place | None]:
        items = self._snapshot.items
        hits = items.hits(items.rows([example.value for example in examples]), dead=True)
        if concept:
            scorer = concept_scorer(concept, self._snapshot, unmarked_only=True)
            runs = Runs(self._snapshot, scorer.pictures)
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
) -> Marks:
    """Right and wrong examples for a `concept`, or a new one. Too many are refused at once."""
    positives = Examples(right, snapshot)
    negatives = Examples(wrong, snapshot)
    held = concept.count if concept else 0
    check_example_count(held + len(positives) + len(negatives), snapshot.store.vectors.dim)
    right_pictures, right_bags = positives.evidence(encoder, concept, right=True)
    wrong_pictures, wrong_bags = negatives.evidence(encoder, concept, right=False)
    return Marks(right_pictures, wrong_pictures, right_bags + wrong_bags)


def _speak_of_pictures(examples: list[_Example], right: bool) -> list[bool]:
    """Which examples mark a whole picture. Of several right objects in one, the first does."""
    spoken_of = {example.picture for example in examples if not example.object_crop}
    flags = []
    for example in examples:
        if example.object_crop:
            flags.append(right and example.picture not in spoken_of)
            spoken_of.add(example.picture)
        else:
            flags.append(True)
    return flags


def _is_float_array(value: object) -> TypeGuard[Tensor | np.ndarray]:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.ndim > 0
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim > 0


def _place(hit: Hit | None) -> Place | None:
    if hit is None or not hit.key:
        return None
    return Place(hit.content, hit.time, *(hit.span if hit.span and hit.is_run else ()))
