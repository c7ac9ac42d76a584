"""What an index stores of a picture's pixels, at its detail."""

from typing import NamedTuple, get_args

from torch import Tensor

from brgpu.detection.objects.describer import Describer
from brgpu.detection.objects.nouns import has_regions, load_nouns
from brgpu.detection.objects.regions import REGION_COUNTS, Detail
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.neural import Pretrained
from brgpu.errors import BrgpuError
from brgpu.features.pretrained import Model
from brgpu.images.load import Crop
from brgpu.retrieval.store.regions import rows_of


class Encoded(NamedTuple):
    """A picture's (D,) vector and, unless the detail is low, its packed regions on the CPU."""

    vector: Tensor
    regions: Tensor | None = None


def _region_model(encoder: Encoder | None) -> Model | None:
    if not isinstance(encoder, Pretrained):
        return None
    model = Model(encoder.bundle.settings, encoder.device)  # this needs none of its files
    return model if has_regions(model) else None


def choose_detail(encoder: Encoder, detail: str | None) -> str:
    """Return the detail that was asked for if the encoder can give it, or else its usual one."""
    if detail is None:
        return "normal" if _region_model(encoder) else "low"
    if detail != "low" and not _region_model(encoder):
        raise BrgpuError(f"The detail {detail} needs the encoder siglip2, not {encoder.name}.")
    return detail


def check_detail(detail: object) -> None:
    """Refuse anything but a detail, or None."""
    if detail not in (None, *get_args(Detail)):
        raise BrgpuError(f"Unknown detail '{detail}'; choose from {', '.join(get_args(Detail))}.")


def centred_words(prior: Tensor, encoder: Encoder | None) -> Tensor:
    """Take from (0 or 1, D) text vectors what all texts share, where that is known."""
    return prior - load_nouns(prior.device).mean if len(prior) and _region_model(encoder) else prior


class PictureEncoder:
    """An encoder, with the regions that `detail` asks for.

    Attributes:
        fit_size: As in `Encoder`.
    """

    def __init__(self, encoder: Encoder, detail: str) -> None:
        self._encoder = encoder
        self._count = REGION_COUNTS[detail]
        self._describer = None
        if self._count:
            assert isinstance(encoder, Pretrained)
            self._describer = Describer(encoder.model, detail)
        self.device = encoder.device
        self.fit_size = (self._describer or encoder).fit_size

    def __call__(self, images: Tensor) -> list[Encoded]:
        """Encode (B, 3, H, W) uint8 images of a size that `fit_size` chose."""
        if self._describer is None:
            return list(map(Encoded, self._encoder(images)))
        vectors, regions = self._describer(images)
        return list(map(Encoded, vectors, rows_of(regions, self._count)))

    def crop_regions(self, crop: Crop) -> Tensor:
        """Return packed regions that are all the box of `crop`."""
        assert self._describer
        return rows_of(self._describer.describe_crop(crop), self._count)[0]
