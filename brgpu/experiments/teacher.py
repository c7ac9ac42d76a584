"""Boxes from DETR, for the objects that a dataset's own labels leave out."""

import math
from dataclasses import replace
from functools import cache, partial

import torch
from torch import nn

from brgpu.boxes import box_iou, cxcywh_to_xyxy
from brgpu.datasets.entry import Entry
from brgpu.errors import BrgpuError
from brgpu.images.load import load_image
from brgpu.images.raster import BilinearSize, Size
from brgpu.kernels.linear import fastest_dtype
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache, file_digest

TEACHER = "facebook/detr-resnet-50"

_AREA = 480 * 640  # pixels that it sees
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_UNSURE = 0.5  # from this score a box is ignored,
_SURE = 0.8  # and from this one it is taught


@cache
def _network(device: torch.device) -> nn.Module:
    from transformers import DetrForObjectDetection

    try:
        network = DetrForObjectDetection.from_pretrained(TEACHER, use_safetensors=True)
    except ImportError as error:
        raise BrgpuError(f"The teacher {TEACHER} needs the package timm; install it.") from error
    return network.to(device, fastest_dtype(device)).eval()


def _fit(size: Size) -> Size:
    scale = math.sqrt(_AREA / (size[0] * size[1]))
    return BilinearSize(*(32 * max(1, round(side * scale / 32)) for side in size))


@torch.no_grad()
def _detect(entry: Entry, device: torch.device) -> Bundle:
    network = _network(device)
    pixels = load_image(entry.image, _fit).pixels.to(device) / 255
    mean, std = (pixels.new_tensor(values).view(3, 1, 1) for values in (_MEAN, _STD))
    output = network(pixel_values=((pixels - mean) / std)[None].to(fastest_dtype(device)))
    scores, labels = output.logits[0].float().softmax(1)[:, :-1].cpu().max(1)  # the last is "none"
    boxes = cxcywh_to_xyxy(output.pred_boxes[0].float().cpu()) * torch.tensor(entry.size).tile(2)
    kept = scores > _UNSURE
    names = [network.config.id2label[label] for label in labels[kept].tolist()]  # type: ignore[union-attr, index]
    return Bundle({"names": names}, {"boxes": boxes[kept], "scores": scores[kept]})


def with_teachers_boxes(entry: Entry, device: torch.device) -> Entry:
    """Add the teacher's boxes of whatever has none yet. Those that it is unsure of are ignored."""
    make = partial(_detect, entry, device)
    found = Cache("teacher", TEACHER).get_or_make(file_digest(str(entry.image)), make)
    boxes = found.tensors["boxes"]
    is_new = (box_iou(boxes, entry.boxes) < 0.5).all(1)
    names = [name for name, new in zip(found.settings["names"], is_new, strict=True) if new]
    unsure = found.tensors["scores"][is_new] <= _SURE
    return replace(
        entry,
        boxes=torch.cat([entry.boxes, boxes[is_new]]),
        names=[*entry.names, *names],
        ignore=[False] * len(entry.names) + unsure.tolist(),
    )
