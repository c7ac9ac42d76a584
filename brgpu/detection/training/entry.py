"""Where `Detector.train` enters: importing this does not load Lightning yet."""

from collections.abc import Mapping
from typing import Any

import torch

from brgpu.detection.arguments import DatasetLike, check_dataset
from brgpu.detection.detector import Detector
from brgpu.detection.training.isolation import isolated


def train(
    data: DatasetLike,
    data_options: Mapping[str, Any],
    device: torch.device,
    options: Mapping[str, Any],
) -> Detector:
    """Do the work of `Detector.train`. Even the import of Lightning must be isolated."""
    check_dataset(data)
    with isolated(device):
        from brgpu.detection.training.fit import fit_best

        return fit_best(data, data_options, device, options)
