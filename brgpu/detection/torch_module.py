"""A detector as an `nn.Module` that behaves as torchvision's detectors do."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from brgpu.datasets.torch_format import as_drawn
from brgpu.detection.results import Detections
from brgpu.errors import BrgpuError
from brgpu.images.load import ImagesLike
from brgpu.storage.bundle import Bundle


class _Detector(Protocol):
    """What the module needs of a `Detector`."""

    @property
    def label_names(self) -> dict[int, str]: ...

    def detect(self, images: ImagesLike) -> list[Detections]: ...


class DetectionModel(nn.Module):
    """A trained detector, for inference. `Detector.as_module` makes one.

    `to` moves it between devices. It keeps its own number types, so `half`, `double` and autocast
    change nothing. Its `state_dict` has only tensors: a copy of the detector's, and its settings as
    the bytes of JSON. The frozen DINOv2 is named there, and is loaded when it is first needed.

    Args:
        bundle: The detector's state.
        restore: Makes a detector of such a state.
    """

    def __init__(self, bundle: Bundle, restore: Callable[[Bundle], _Detector]) -> None:
        super().__init__()
        self._settings = bundle.settings
        self._restore = restore
        self._restored: _Detector | None = None
        # A module's own names cannot hold dots.
        self._attributes = {name: name.replace(".", "/") for name in bundle.tensors}
        for name, attribute in self._attributes.items():
            with torch.inference_mode(False):
                tensor = bundle.tensors[name].clone(memory_format=torch.contiguous_format)
            if tensor.is_floating_point():
                self.register_parameter(attribute, nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(attribute, tensor)
        self.register_load_state_dict_post_hook(_forget_detector)
        self.eval()

    @property
    def _detector(self) -> _Detector:
        """The detector of the present tensors. It is made again after they are moved or loaded."""
        if self._restored is None:
            tensors = {k: getattr(self, name).detach() for k, name in self._attributes.items()}
            self._restored = self._restore(Bundle(self._settings, tensors))
        return self._restored

    @property
    def label_names(self) -> dict[int, str]:
        """The class name of each label that `forward` gives."""
        return self._detector.label_names

    def forward(
        self, images: Sequence[Tensor] | Tensor, targets: object = None
    ) -> list[dict[str, Tensor]]:
        """Find the objects in a batch of images. No gradients flow.

        Args:
            images: A list of (3, H, W) floats from 0 to 1, of any sizes, or a (B, 3, H, W) tensor.
            targets: Ignored in eval mode, as by torchvision, and refused in training mode.

        Returns:
            For each image, on its device and best first: "boxes", (n, 4) float32 x0, y0, x1, y1 in
            its pixels; "scores", (n,) float32; and "labels", (n,) int64 keys of `label_names`.
        """
        if self.training and targets is not None:
            raise BrgpuError("This module gives no losses; train with brgpu.DetectorModule.")
        images = list(images)
        for image in images:
            if not isinstance(image, Tensor) or image.ndim != 3:
                given = tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__
                raise BrgpuError(f"Give a list of (3, H, W) tensors, or a batch; one is {given}.")
        label_of = {name: label for label, name in self.label_names.items()}
        pixels = [as_drawn(image.detach(), f"Image {i}") for i, image in enumerate(images)]
        outputs = []
        for image, found in zip(images, self._detector.detect(pixels), strict=True):
            labels = torch.tensor([label_of[name] for name in found.labels], dtype=torch.int64)
            output = {"boxes": found.boxes, "labels": labels, "scores": found.scores}
            outputs.append({key: value.to(image.device) for key, value in output.items()})
        return outputs

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Torch's `to`, `cuda`, `half` and the like all come here."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        devices = {parameter.device for parameter in self.parameters()}
        super()._apply(keeping_dtype, recurse)
        if devices != {parameter.device for parameter in self.parameters()}:
            _forget_detector(self)
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(json.dumps(self._settings).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._settings = json.loads(bytes(state.tolist()))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_restored": None}


def _forget_detector(module: DetectionModel, incompatible_keys: object = None) -> None:
    module._restored = None
