"""Torch datasets and loaders, as a detector takes them. Their labels are numbers from 1."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from brgpu.datasets.dataset import Dataset
from brgpu.datasets.torch_format import as_drawn
from brgpu.images.load import ImageLike, is_path


def label_names(classes: Sequence[str], category_ids: Mapping[str, object]) -> dict[int, str]:
    """Number `classes` by their training set's ids, or from 1 if those cannot be torch labels.

    >>> label_names(["cat", "dog"], {}), label_names(["dog"], {"cat": 17, "dog": 18})
    ({1: 'cat', 2: 'dog'}, {18: 'dog'})
    """
    by_id = {category_ids.get(name): name for name in classes}
    labels = {key: name for key, name in by_id.items() if isinstance(key, int) and key > 0}
    return labels if len(labels) == len(classes) else dict(enumerate(classes, 1))


def named_as(data: Dataset, names: Mapping[int, str]) -> Dataset:
    """Return `data` with a detector's class `names`, given by label.

    Its classes may be spelt in another way or, in a torch dataset, be known only by their labels.
    """
    by_label = all(str(data.category_ids.get(name)) == name for name in data.classes)
    if not by_label or not set(names.values()).isdisjoint(data.classes):
        return data.spelt_as(list(names.values()))
    renamed = {str(label): name for label, name in names.items()}
    entries = [entry.renamed(renamed) for entry in data.entries]
    return Dataset.from_entries(entries, [renamed.get(name, name) for name in data.classes])


def as_images(images: Any) -> Any:
    """Return the images of a dataset or loader, to be drawn as they are needed; else `images`."""
    if isinstance(images, Dataset):
        return images.images
    if isinstance(images, torch_data.DataLoader) and images.batch_sampler is not None:
        return (image for batch in images for image in images_in_batch(batch))
    if isinstance(images, torch_data.DataLoader | torch_data.IterableDataset):
        return map(_image_of, images)
    if isinstance(images, torch_data.Dataset):
        return (_image_of(images[row]) for row in range(len(images)))  # type: ignore[arg-type]
    return images


def gives_single_items(loader: object) -> bool:
    """Tell whether iterating over a dataset or loader gives its items, and not batches of them."""
    if isinstance(loader, torch_data.DataLoader):
        return loader.batch_sampler is None
    return isinstance(loader, torch_data.Dataset)


def images_in_batch(batch: Any) -> Iterator[ImageLike]:
    """Return the images of a loader's batch, without any targets.

    A batch is its images, stacked or in a list; those images followed by their targets, as the
    default and torchvision's collate functions give them; or a list of (image, target) pairs.
    """
    if _is_image(batch) or isinstance(batch, Mapping):
        batch = [batch]
    elif isinstance(batch, list | tuple) and batch and _holds_images(batch[0]):
        batch = batch if _are_pairs(batch) else batch[0]
    return map(_image_of, batch)


def _image_of(item: Any) -> ImageLike:
    """Return the image of a dataset's item, which may have a target after it."""
    return as_drawn(item[0] if isinstance(item, list | tuple) else item, "A torch dataset")


def _is_image(value: object) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 3
    return is_path(value) or isinstance(value, Image.Image)


def _holds_images(value: object) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 4
    return isinstance(value, list | tuple) and all(map(_is_image, value))


def _are_pairs(batch: Sequence[Any]) -> bool:
    """Tell pairs whose target could pass for an image, as a file name or mask does, from columns.

    Every pair starts with an image, and its target is of another kind.
    """
    if not all(isinstance(part, list | tuple) and part and _is_image(part[0]) for part in batch):
        return False
    start_alike = len({is_path(part[0]) for part in batch}) == 1
    return start_alike and len(set(map(_kind, batch[0]))) > 1


def _kind(image: Any) -> object:
    """Return what the images of a dataset usually share, and their masks and names do not."""
    if isinstance(image, Tensor | np.ndarray):
        return image.dtype, min(image.shape)  # the latter is the number of channels
    return image.mode if isinstance(image, Image.Image) else "path"
