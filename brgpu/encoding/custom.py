"""A user's torch module as an encoder, and what stands in for a user's encoder that is absent."""

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from brgpu.encoding.builtin import BuiltIn
from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError
from brgpu.images.decode import Size


def _copy_for_inference(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    # torch refuses to copy a tensor that is part of a graph, as weight_norm and prune leave.
    detached = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, detached).eval()


class TorchEncoder(Encoder):
    """Any torch module, as the `encoder` of `Index.build` and `Index.open`.

    It runs a copy of the module, in eval mode and on the index's device. Your module is never
    changed, and changes that you make to it later do not reach the encoder.

    Args:
        module: Maps (B, 3, size, size) RGB images in [0, 1] to (B, D) vectors, at any scale. It
            does its own normalisation of the pixels, which have the dtype of its weights.
        size: The side in pixels of the square that each whole image is squashed to.
        text: Maps a string to a (D,) or (1, D) vector in the same space, so that the index can be
            searched by words. It is no part of the encoder's `identity`.

    Attributes:
        module: The copy.
        size: As given.

    >>> import brgpu
    >>> from PIL import Image
    >>> for colour in ("red", "blue"):
    ...     Image.new("RGB", (64, 48), colour).save(f"{colour}.png")
    >>> module = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    >>> encoder = brgpu.TorchEncoder(module, size=32)
    >>> _ = brgpu.Index.build(["red.png", "blue.png"], "colours.brgpu", encoder=encoder)
    >>> index = brgpu.Index.open("colours.brgpu", encoder=encoder)
    >>> index.search(Image.new("RGB", (9, 9), "navy"))[0].path.endswith("blue.png")
    True
    """

    def __init__(
        self, module: nn.Module, size: int = 224, *, text: Callable[[str], Tensor] | None = None
    ) -> None:
        if not isinstance(module, nn.Module):
            raise BrgpuError(f"TorchEncoder takes a torch.nn.Module, not {type(module).__name__}.")
        if not isinstance(size, int | np.integer) or size < 1:
            raise BrgpuError(f"size must be a whole number of pixels, not {size!r}.")
        if not (text is None or callable(text)):
            raise BrgpuError(f"text must be a function from a string to a vector, not {text!r}.")
        self.module: nn.Module = _copy_for_inference(module)
        tensors = [*self.module.parameters(), *self.module.buffers()]
        super().__init__(device=next((t.device for t in tensors if t.is_cuda), "cpu"))
        self.module.to(self.device)
        self.name = type(self.module).__name__
        self.size: int = int(size)
        self._text: Callable[[str], Tensor] | None = text
        floats = (p.dtype for p in self.module.parameters() if p.is_floating_point())
        self._dtype: torch.dtype = next(floats, torch.float32)

    def fit_size(self, size: Size) -> Size:
        """Choose the module's square input for every image.

        Args:
            size: The upright image's (width, height), which makes no difference.

        Returns:
            The square's (width, height), in pixels.
        """
        return self.size, self.size

    def encode(self, images: Tensor) -> Tensor:
        """Run the module.

        Args:
            images: (B, 3, size, size) uint8 RGB on `device`.

        Returns:
            The module's (B, D) output, as it is. Calling the encoder also checks and normalises it.
        """
        return self.module((images / 255).to(self._dtype))

    @property
    def reads_text(self) -> bool:
        """Whether it was given `text`."""
        return self._text is not None

    def encode_text(self, text: str) -> Tensor:
        """Run the `text` function.

        Args:
            text: The words.

        Returns:
            Its (D,) or (1, D) output, as it is.
        """
        if self._text is None:
            raise BrgpuError(
                f"The {self.name} encoder cannot read words. Give example pictures, or give "
                "TorchEncoder a text= function."
            )
        return self._text(text)


class Absent(BuiltIn):
    """What is restored from the `record` of a user's encoder. It has the identity, and no code."""

    @cached_property
    def identity(self) -> str:
        return self.bundle.settings["custom"]

    @property
    def error(self) -> BrgpuError:
        """What to raise for anything that needs the code."""
        return BrgpuError(
            f"This needs your own {self.name} encoder, whose code no file holds; pass it as "
            "encoder= to Index.open or Index.build."
        )

    def fit_size(self, size: Size) -> Size:
        width, height = self.bundle.settings["size"]
        return width, height

    def encode(self, images: Tensor) -> Tensor:
        raise self.error

    @property
    def reads_text(self) -> bool:
        return False

    def encode_text(self, text: str) -> Tensor:
        raise self.error
