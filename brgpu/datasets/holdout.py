"""Choosing the images to validate on, so that none has a near-duplicate among the others."""

import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from brgpu.datasets.entry import Entry
from brgpu.images.load import ImageLike, is_path, is_still_file

# The names that our exports give to a video's frames, and Roboflow's to a photo's variants.
_DERIVED = re.compile(r"(.+)(_\d+\.\d\ds(-\d+)?|\.rf\.[0-9a-f]{32})\.\w+")


def _original(image: ImageLike) -> str | None:
    """Return the video or photo that an image is known to come from."""
    if not is_path(image):
        return None
    if not is_still_file(image):
        return os.fspath(image)
    derived = _DERIVED.fullmatch(os.path.basename(image))
    return derived[1] if derived else None


def _related(entries: Sequence[Entry], copies: Sequence[int]) -> list[list[int]]:
    """Group the entries' numbers, joining copies, images of one original, and chains of both."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while parents.setdefault(node, node) != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for entry, copy in zip(entries, copies, strict=True):
        if (original := _original(entry.image)) is not None:
            parents[root(copy)] = root(original)
    groups = defaultdict(list)
    for row, copy in enumerate(copies):
        groups[root(copy)].append(row)
    return list(groups.values())


def hold_out(entries: Sequence[Entry], copies: Sequence[int], share: float) -> set[int]:
    """Choose about `share` of each class's images, and of the empty ones, for validation.

    Related images stay together, and every class keeps an image to train on. If that leaves any
    choice, the result is not empty and has a box. The same input gives the same result.

    Args:
        entries: The dataset.
        copies: For each entry, a number that it shares with its near-duplicates.
        share: Above 0 and below 1.

    Returns:
        The chosen entries' numbers.
    """
    classes = [set(entry.counted_names()) for entry in entries]
    in_training = Counter(name for names in classes for name in names)
    image_counts = dict(in_training)
    held: set[int] = set()

    def classes_of(group: list[int]) -> Counter[str]:
        return Counter(name for row in group for name in classes[row])

    def take(group: list[int]) -> bool:
        """Hold a group out, unless training needs it, and tell whether it was."""
        needed = classes_of(group)
        if len(held) + len(group) == len(entries):
            return False
        if any(count == in_training[name] for name, count in needed.items()):
            return False
        in_training.subtract(needed)
        held.update(group)
        return True

    def rarest_class(group: list[int]) -> tuple[int, str]:
        """Return its image count and its name. A group without boxes sorts last."""
        counted = ((image_counts[name], name) for name in classes_of(group))
        return min(counted, default=(len(entries), ""))

    groups = _related(entries, copies)
    random.Random(0).shuffle(groups)
    by_class = defaultdict(list)
    for group in groups:
        by_class[rarest_class(group)].append(group)
    quota = 0.0
    for _, class_groups in sorted(by_class.items()):
        quota += share * sum(map(len, class_groups))
        for group in class_groups:
            if len(held) + len(group) / 2 <= quota:
                take(group)
    # In a tiny dataset, the quota may be less than any group.
    for group in sorted(groups, key=lambda group: (not classes_of(group), len(group))):
        has_box = any(classes[row] for row in held)
        if has_box or (held and not classes_of(group)):
            break
        if take(group):
            break
    return held
