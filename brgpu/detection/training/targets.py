"""An image's true boxes, as training takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass
class Targets:
    """The n true boxes of one image.

    Attributes:
        boxes: (n, 4) float32 xyxy, in working pixels.
        classes: (n,) int64, each box's place among the detector's classes.
        counted: (n,) bool, false for a box that is to be ignored.
    """

    boxes: Tensor
    classes: Tensor
    counted: Tensor

    @classmethod
    def empty(cls) -> "Targets":
        """Return the targets of an image without boxes."""
        none = torch.zeros(0)
        return cls(none.view(0, 4), none.long(), none.bool())

    @classmethod
    def padded(cls, images: Sequence["Targets"], least: int = 0) -> "Targets":
        """Stack the targets of several images along a new first axis.

        Each is padded to the same number of boxes, `least` or more, with empty ones that do not
        count.
        """

        def stack(tensors: list[Tensor]) -> Tensor:
            filler = tensors[0].new_zeros(least, *tensors[0].shape[1:])
            return pad_sequence([filler, *tensors], batch_first=True)[1:]

        return cls(
            stack([image.boxes for image in images]),
            stack([image.classes for image in images]),
            stack([image.counted for image in images]),
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Tensor) -> "Targets":
        return Targets(self.boxes[rows], self.classes[rows], self.counted[rows])
