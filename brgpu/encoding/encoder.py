"""What an index needs of an encoder."""

import copy
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brgpu.devices import Device, choose_device
from brgpu.encoding.identity import probe_images, sketch
from brgpu.errors import BrgpuError
from brgpu.images.decode import Size
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

_PROBE_SIZE = (320, 240)  # of the photos that the test images stand for
_REPEATABLE = 0.02  # the greatest 1 - cosine between two vectors of one image


class Encoder(ABC):
    """Turns each image into one vector. To index with your own, define `fit_size` and `encode`.

    For a network, `TorchEncoder` does that for you. An index holds no code, so it keeps only your
    encoder's `identity`: give the encoder again, as `Index.open(path, encoder=encoder)`.

    Tensors and modules that are attributes of the encoder count as its weights, and follow it to
    the index's device.

    Args:
        bundle: Further state, as JSON settings and named tensors.
        device: Where `encode` is given its images.

    Attributes:
        name: What messages call it; by default the name of its class.
        device, bundle: As given.
        binary: Whether all entries of a vector have one magnitude, so that it is stored as bits.

    >>> class MeanColour(Encoder):
    ...     def fit_size(self, size):
    ...         return 16, 16
    ...
    ...     def encode(self, images):
    ...         return images.float().mean((2, 3))
    >>> red = torch.zeros(1, 3, 16, 16, dtype=torch.uint8)
    >>> red[:, 0] = 200
    >>> MeanColour()(red).tolist()
    [[1.0, 0.0, 0.0]]
    """

    binary: ClassVar[bool] = False

    def __init__(self, bundle: Bundle | None = None, device: Device = "cpu") -> None:
        self.device = choose_device(device)
        self.bundle = (bundle or Bundle()).to(self.device)
        self.name: str = self.bundle.settings.get("name", type(self).__name__)

    @abstractmethod
    def fit_size(self, size: Size) -> Size:
        """Choose the size at which an image is loaded for `encode`.

        Args:
            size: The upright image's (width, height), in pixels.

        Returns:
            The (width, height) to resize it to. Images of one size are encoded together.
        """

    @abstractmethod
    def encode(self, images: Tensor) -> Tensor:
        """Compute the vectors. As with a module's `forward`, call the encoder, and not this.

        Args:
            images: (B, 3, H, W) uint8 RGB on `device`, at a size that `fit_size` chose.

        Returns:
            (B, D) finite numbers, at any scale.
        """

    def __call__(self, images: Tensor) -> Tensor:
        """Run `encode` without gradients, and check what it gives.

        Args:
            images: As for `encode`.

        Returns:
            (B, D) float32 on `device`. Each row has unit length, or is zero.
        """
        return self._unit_vectors(images, self.dim)

    def _unit_vectors(self, images: Tensor, dim: int | None) -> Tensor:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            output = self.encode(images)
        return self._checked(output, len(images), dim, f"images of shape {tuple(images.shape)}")

    def _checked(self, output: object, count: int, dim: int | None, given: str) -> Tensor:
        """Normalise what must be a (count, dim) tensor. `given` names the input, for errors."""
        fault = f"For {given}, the {self.name} encoder gave"
        wanted = f"a tensor of shape ({count}, {dim or 'D'})"
        if not isinstance(output, Tensor):
            raise BrgpuError(f"{fault} a {type(output).__name__}, not {wanted}.")
        is_matrix = output.ndim == 2 and output.numel() > 0
        if not is_matrix or output.shape != (count, dim or output.shape[1]):
            raise BrgpuError(f"{fault} the shape {tuple(output.shape)}, not {wanted}.")
        # In float64 the squares of no float32 overflow or vanish.
        vectors = output.detach().to(self.device, torch.float64)
        if not vectors.isfinite().all():
            raise BrgpuError(f"{fault} NaN or infinite numbers.")
        return F.normalize(vectors, dim=1, eps=1e-300).float()

    @cached_property
    def _probe_vectors(self) -> Tensor:
        """Its vectors of the test images, which show its faults before anything is indexed."""
        images = probe_images(self.fit_size(_PROBE_SIZE)).to(self.device)
        vectors = self._unit_vectors(images.clone(), None)
        alone = self._unit_vectors(images[-1:], vectors.shape[1])
        if (alone - vectors[-1:]).square().sum() / 2 > _REPEATABLE:
            raise BrgpuError(
                f"The {self.name} encoder gave two different vectors for one image. It must not "
                "be random, nor depend on the other images of a batch."
            )
        return vectors

    @cached_property
    def dim(self) -> int:
        """The length D of its vectors."""
        return self.bundle.settings.get("dim") or self._probe_vectors.shape[1]

    @property
    def reads_text(self) -> bool:
        """Whether it can encode words, which it can if its class defines `encode_text`."""
        return type(self).encode_text is not Encoder.encode_text

    def encode_text(self, text: str) -> Tensor:
        """Encode words, so that their vector is near those of the images that they describe.

        Args:
            text: The words.

        Returns:
            (D,) finite numbers, at any scale.
        """
        raise BrgpuError(
            f"The {self.name} encoder cannot read words. Give example pictures (--like), fetch "
            "some from the web (--web commons), or index with siglip2."
        )

    def text_vector(self, text: str) -> Tensor:
        """Run `encode_text` without gradients, and check what it gives.

        Args:
            text: The words.

        Returns:
            (D,) float32 on `device`, of unit length.
        """
        with torch.no_grad():
            output = self.encode_text(text)
        if isinstance(output, Tensor) and output.ndim == 1:
            output = output[None]
        return self._checked(output, 1, self.dim, f"the words {text!r}")[0]

    def _weights(self) -> list[Tensor]:
        """The tensors of its bundle and its attributes, modules included."""
        found: list[object] = [value for _, value in sorted(self.bundle.tensors.items())]
        for name, value in sorted(vars(self).items()):
            if isinstance(getattr(type(self), name, None), cached_property):
                continue  # it is derived from the others, and may not be there yet
            found += value.state_dict().values() if isinstance(value, nn.Module) else [value]
        return [value for value in found if isinstance(value, Tensor) and not value.is_quantized]

    @cached_property
    def identity(self) -> str:
        """Its name, and a fingerprint of its weights and behaviour that holds on any device.

        An index refuses the vectors, concepts and pools of an encoder with another fingerprint.
        """
        vectors = self._probe_vectors
        weights = self._weights()
        settings = self.bundle.settings | {"dim": self.dim, "size": self.fit_size(_PROBE_SIZE)}
        state = Bundle(settings, {str(i): value.detach() for i, value in enumerate(weights)})
        in_16_bits = any(value.dtype in (torch.float16, torch.bfloat16) for value in weights)
        return f"{self.name} [{state.fingerprint()[:16]}-{sketch(vectors, coarse=in_16_bits)}]"

    def to(self, device: Device) -> Self:
        """Give the encoder on another device, and leave this one as it is.

        Args:
            device: Where it should run. None is CUDA if it works.

        Returns:
            A copy whose tensors and modules are there, or this encoder if it is there already.
        """
        device = choose_device(device)
        if device == self.device:
            return self
        moved = copy.copy(self)
        moved.device = device
        for name, value in vars(self).items():
            if isinstance(value, nn.Module):
                setattr(moved, name, copy.deepcopy(value).to(device))
            elif isinstance(value, Tensor | Bundle):
                setattr(moved, name, value.to(device))
        return moved

    def record(self) -> Bundle:
        """Return what a file holds of it. For your own encoder that is little but its identity."""
        size = self.fit_size(_PROBE_SIZE)
        return Bundle({"name": self.name, "dim": self.dim, "size": size, "custom": self.identity})

    def save(self, path: PathLike) -> None:
        """Write its `record`. If it is one of brgpu's, `Index.build` takes the file as `encoder`.

        Args:
            path: A new file, or a saved encoder to replace.
        """
        self.record().save(path, "encoder")
