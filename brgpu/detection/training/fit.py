"""`Detector.train`: the Lightning module under a quiet `Trainer`."""

from itertools import chain
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment

from brgpu.datasets.dataset import Dataset
from brgpu.detection.detector import Detector
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.module import DetectorModule
from brgpu.errors import BrgpuError
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike


class _Bar(pl.Callback):
    """Counts the optimiser's steps: many for the neural ranker, and one for an SVM's round."""

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, DetectorModule)
        self.ticks = progress(range(module.learner.total_updates), "Training")
        next(self.ticks)

    def on_before_optimizer_step(self, *_: Any) -> None:
        next(self.ticks, None)


def _fit(module: DetectorModule, feed: DetectorDataModule, device: torch.device) -> Detector:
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
    ).fit(module, datamodule=feed)
    return module.detector


def train(
    data: Dataset | PathLike, feeding: dict[str, Any], device: torch.device, options: dict[str, Any]
) -> Detector:
    """Train on one device, leaving no logs or checkpoints. `feeding` is for the data module."""
    grid = [{"c": c} for c in options["c"]] if isinstance(options.get("c"), list | tuple) else [{}]
    if not grid or (len(grid) > 1 and feeding["val"] is None):
        raise BrgpuError(
            "To choose among several values of c, give them and a validation set as val=."
        )
    first = DetectorModule(**options | grid[0])
    feed = DetectorDataModule(data, **feeding)
    detector = _fit(first, feed, device)
    if (held_out := feed.val) is None or len(grid) == 1:
        return detector
    shared: dict[str, Any] = options | {"vocabulary": detector.features}
    others = (_fit(DetectorModule(**shared | choice), feed, device) for choice in grid[1:])

    def quality(candidate: Detector) -> float:
        # The data module has left out the training images already.
        return candidate.evaluate(held_out, metric="voc10", include_training=True).map

    return max(chain([detector], others), key=quality)
