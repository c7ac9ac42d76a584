"""`Detector.train`: the Lightning module under a quiet `Trainer`."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment

from brgpu.detection.arguments import DatasetLike
from brgpu.detection.detector import Detector
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.module import DetectorModule
from brgpu.errors import BrgpuError
from brgpu.progress import progress


class _Bar(pl.Callback):
    """Counts the optimiser's steps: many for the neural ranker, and one for an SVM's round."""

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, DetectorModule)
        self.ticks = progress(range(module.learner.total_updates), "Training")
        next(self.ticks)

    def on_before_optimizer_step(self, *_: Any) -> None:
        next(self.ticks, None)


def _fit(module: DetectorModule, data: DetectorDataModule, device: torch.device) -> Detector:
    """Train on one device, leaving no logs or checkpoints."""
    pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        max_epochs=module.learner.usual_rounds,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[_Bar()],
        plugins=[LightningEnvironment()],  # one process, even inside a SLURM job
    ).fit(module, datamodule=data)
    return module.detector


def fit_best(
    data: DatasetLike,
    data_options: Mapping[str, Any],
    device: torch.device,
    options: Mapping[str, Any],
) -> Detector:
    """Train a detector, or one for each value in a list `c`, and return the best on `val`."""
    candidates = [dict(options)]
    if isinstance(options.get("c"), list | tuple):
        candidates = [{**options, "c": c} for c in options["c"]]
    if not candidates or (len(candidates) > 1 and data_options["val"] is None):
        raise BrgpuError(
            "To choose among several values of c, give them and a validation set as val=."
        )
    module = DetectorModule(**candidates[0])  # which checks the options before any data is read
    data_module = DetectorDataModule(data, **data_options)
    first = _fit(module, data_module, device)
    val = data_module.val
    if val is None or len(candidates) == 1:
        return first
    shared: dict[str, Any] = {"vocabulary": first.features}
    rest = (_fit(DetectorModule(**more | shared), data_module, device) for more in candidates[1:])

    def quality(detector: Detector) -> float:
        # The data module has left out the training images already.
        return detector.evaluate(val, metric="voc10", include_training=True).map

    return max(chain([first], rest), key=quality)
