"""What a detector's entry points take, and the errors for anything else."""

from collections.abc import Iterable

from brgpu.datasets.dataset import Dataset
from brgpu.errors import BrgpuError
from brgpu.images.load import ImageLike, as_list, is_path
from brgpu.storage.atomic import PathLike

#: One or many images, videos, hits or folders.
Images = ImageLike | Iterable[ImageLike]


def check_path(path: object) -> PathLike:
    """`path`, if it is one."""
    if not is_path(path):
        raise BrgpuError(f"A detector's file is given by its path, not as {type(path).__name__}.")
    return path


def check_dataset(data: object) -> Dataset | PathLike:
    """`data`, if it is a dataset with images, or a path."""
    if isinstance(data, Dataset):
        if not len(data):
            raise BrgpuError("The dataset has no images.")
        return data
    if not is_path(data):
        raise BrgpuError(
            f"A dataset is a path or a brgpu.Dataset(images, boxes, labels), not "
            f"{type(data).__name__}."
        )
    return data


def check_classes(classes: object) -> list[str]:
    """None, one name or many, as a list."""
    names = as_list(classes)
    if not all(isinstance(name, str) for name in names):
        raise BrgpuError(f"classes must be names, not {classes!r}.")
    return [str(name) for name in names]
