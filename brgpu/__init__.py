"""Find a thing in a large photo or video collection, and draw boxes round it.

The public names load on first use, so that importing brgpu costs nothing.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# An installed brgpu has its own folder `kernels`. A checkout has a link to the top-level one, which
# git may have written as a text file, as it does on Windows. Then look for it beside the package.
if not os.path.isdir(os.path.join(__path__[0], "kernels")):
    __path__ = [*__path__, os.path.dirname(__path__[0])]

_HOMES = {
    "BrgpuError": "errors",
    "Concept": "retrieval.concept",
    "Count": "retrieval.answers.count",
    "Crop": "images.load",
    "Dataset": "datasets.dataset",
    "DenseSIFT": "features.sift",
    "Detections": "detection.results",
    "Detector": "detection.detector",
    "DetectorDataModule": "detection.training.data",
    "DetectorModule": "detection.training.module",
    "Encoder": "encoding.encoder",
    "Evaluation": "detection.results",
    "Hit": "retrieval.hits",
    "Hits": "retrieval.hits",
    "Index": "retrieval.index",
    "Report": "retrieval.ingest.files",
    "Sense": "retrieval.learn.senses",
    "Tags": "retrieval.answers.tags",
    "TorchEncoder": "encoding.custom",
    "chi2_kernel": "kernels.chi2",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from brgpu.datasets.dataset import Dataset as Dataset
    from brgpu.detection.detector import Detector as Detector
    from brgpu.detection.results import Detections as Detections
    from brgpu.detection.results import Evaluation as Evaluation
    from brgpu.detection.training.data import DetectorDataModule as DetectorDataModule
    from brgpu.detection.training.module import DetectorModule as DetectorModule
    from brgpu.encoding.custom import TorchEncoder as TorchEncoder
    from brgpu.encoding.encoder import Encoder as Encoder
    from brgpu.errors import BrgpuError as BrgpuError
    from brgpu.features.sift import DenseSIFT as DenseSIFT
    from brgpu.images.load import Crop as Crop
    from brgpu.kernels.chi2 import chi2_kernel as chi2_kernel
    from brgpu.retrieval.answers.count import Count as Count
    from brgpu.retrieval.answers.tags import Tags as Tags
    from brgpu.retrieval.concept import Concept as Concept
    from brgpu.retrieval.hits import Hit as Hit
    from brgpu.retrieval.hits import Hits as Hits
    from brgpu.retrieval.index import Index as Index
    from brgpu.retrieval.ingest.files import Report as Report
    from brgpu.retrieval.learn.senses import Sense as Sense


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'brgpu' has no attribute '{name}'")
    return getattr(import_module(f"brgpu.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
