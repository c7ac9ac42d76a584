"""The class names that the numeric labels of a torch dataset stand for."""

from collections.abc import Mapping, Sequence

from brgpu.datasets.classes import class_name
from brgpu.errors import BrgpuError

#: Class names: a list whose first class has label 1, or the name of each label.
ClassNames = Sequence[str] | Mapping[int, str]

_BACKGROUND = ("background", "bg")
_GAP = "N/A"  # torchvision's lists of COCO's classes have this for each id that is not used


def is_background(name: str) -> bool:
    """Tell whether this is a usual name for label 0, such as "__background__"."""
    return name.lower().strip("_ ") in _BACKGROUND


def is_ours(dataset: object) -> bool:
    """Tell whether its items are a `brgpu.Dataset`'s, whose module cannot be imported from here."""
    get_item = getattr(type(dataset), "__getitem__", None)
    return getattr(get_item, "__module__", None) == "brgpu.datasets.dataset"


def names_by_label(classes: ClassNames) -> dict[int, str]:
    """Return the name of each label. A list starts at 1, unless it starts with the background.

    >>> names_by_label(["cat", "dog"]), names_by_label(["__background__", "N/A", "dog"])
    ({1: 'cat', 2: 'dog'}, {0: '__background__', 2: 'dog'})
    """
    if not isinstance(classes, Mapping):
        names = [classes] if isinstance(classes, str) else list(classes)
        first_label = 0 if names and is_background(str(names[0])) else 1
        classes = dict(enumerate(names, first_label))
    if not all(isinstance(label, int) for label in classes):
        raise BrgpuError("classes is a list of names, or a dict from each label to its name.")
    named = (label for label in sorted(classes) if classes[label] != _GAP)
    return {label: class_name(classes[label], "classes") for label in named}


def declared_names(dataset: object) -> dict[int, str] | None:
    """Return the name of each label, if the dataset itself tells."""
    from torchvision.datasets import CocoDetection, VOCDetection

    # Only under `wrap_dataset_for_transforms_v2` is it known how these two number their classes.
    wrapped = getattr(dataset, "_dataset", None)
    if isinstance(dataset, CocoDetection) and isinstance(wrapped, CocoDetection):
        return names_by_label({key: value["name"] for key, value in wrapped.coco.cats.items()})
    if isinstance(dataset, VOCDetection) and isinstance(wrapped, VOCDetection):
        from torchvision.models.segmentation import FCN_ResNet50_Weights

        return names_by_label(FCN_ResNet50_Weights.COCO_WITH_VOC_LABELS_V1.meta["categories"])
    classes = getattr(dataset, "classes", None)
    if is_ours(dataset):  # even a first class called "background" has label 1
        return dict(enumerate(classes or (), 1))
    if isinstance(classes, list | tuple) and classes and all(isinstance(c, str) for c in classes):
        return names_by_label(classes)
    return None


def choose_names(dataset: object, classes: ClassNames | None) -> dict[int, str] | None:
    """Return the name of each label: as given, or else as the dataset declares, or else None."""
    declared = declared_names(dataset)
    if classes is None:
        return declared
    given = names_by_label(classes)
    if declared and not isinstance(classes, Mapping):
        declared_labels = {name: label for label, name in declared.items()}
        for label, name in given.items():
            if name in declared_labels and declared.get(label) != name:
                raise BrgpuError(
                    f"classes gives '{name}' the label {label}, but the dataset gives it "
                    f"{declared_labels[name]}; leave classes out, or give it as {{label: name}}."
                )
    return given


def name_of(label: object, names: Mapping[int, str] | None, where: str) -> str | None:
    """Return the class that a label stands for, or None for the background.

    Without `names`, a class is named by its number.
    """
    if isinstance(label, str):
        return class_name(label, where)
    if not isinstance(label, int | float) or label % 1:
        raise BrgpuError(f"{where}: a label is a whole number or a name, not {label!r}.")
    number = int(label)
    if names is not None and number in names:
        return None if number == 0 and is_background(names[0]) else names[number]
    if number < 1:
        raise BrgpuError(
            f"{where}: a box has the label {number}, but labels start at 1, since 0 is the "
            "background. If yours start at 0, use "
            "Dataset.from_torch(dataset, classes=dict(enumerate(names)))."
        )
    if names is not None:
        raise BrgpuError(
            f"{where}: the label {number} has no class; name each label with "
            "Dataset.from_torch(dataset, classes={label: name})."
        )
    return str(number)
