"""What a detector's entry points take, and the errors for anything else."""

import math
from numbers import Real

from torch import Tensor
from torch.utils import data as torch_data

from brgpu.datasets.dataset import Dataset
from brgpu.datasets.torch_format import TorchData
from brgpu.errors import BrgpuError
from brgpu.images.load import as_list, is_path
from brgpu.storage.atomic import PathLike

#: A `brgpu.Dataset`, its path, or a torch dataset or loader in torchvision's detection format.
DatasetLike = Dataset | PathLike | TorchData
#: The value of a setting.
Option = bool | int | float | PathLike


def check_path(path: object) -> PathLike:
    """Return `path`, if it is one."""
    if not is_path(path):
        raise BrgpuError(f"A detector's file is given by its path, not as {type(path).__name__}.")
    return path


def check_dataset(data: object) -> DatasetLike:
    """Return `data`, if it is a dataset with images, a torch dataset or loader, or a path."""
    if isinstance(data, Dataset):
        if not len(data):
            raise BrgpuError("The dataset has no images.")
        return data
    if not is_path(data) and not isinstance(data, torch_data.Dataset | torch_data.DataLoader):
        raise BrgpuError(
            "A dataset is a path or a brgpu.Dataset(images, boxes, labels), or a torch Dataset or "
            f"DataLoader, not {type(data).__name__}."
        )
    return data


def check_threshold(threshold: object, default: float) -> float:
    """Return `threshold` if it is a number, or `default` if it is None."""
    if threshold is None:
        return default
    if not isinstance(threshold, Real | Tensor) or math.isnan(threshold):
        raise BrgpuError(f"threshold must be a number, not {threshold!r}.")
    return float(threshold)


def check_classes(classes: object) -> list[str]:
    """Return None, one name or many as a list."""
    names = as_list(classes)
    if not all(isinstance(name, str) for name in names):
        raise BrgpuError(f"classes must be names, not {classes!r}.")
    return [str(name) for name in names]


def check_class_words(classes: object) -> list[str]:
    """Return one or many names of classes as a list, without repeats."""
    names = as_list(classes)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise BrgpuError(f"Give the names of one or more classes, not {classes!r}.")
    return list(dict.fromkeys(name.strip() for name in names))
