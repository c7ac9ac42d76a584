"""The Lightning module, for every ranker."""

import pkgutil
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from brgpu.datasets.dataset import Dataset
from brgpu.detection.arguments import Option
from brgpu.detection.detector import Detector
from brgpu.detection.families import choose_settings, family_of, to_stored
from brgpu.detection.features import Features
from brgpu.detection.results import Detections, score_detections
from brgpu.detection.settings import CUSTOM, Settings
from brgpu.detection.svm.ranking import Ranker, TaskMap
from brgpu.detection.torch_data import gives_single_items, images_in_batch, named_as
from brgpu.detection.training.data import DetectorDataModule, WholeImages
from brgpu.detection.training.learner import Learner, Ranks
from brgpu.detection.training.optimiser import JointOptimiser
from brgpu.errors import BrgpuError
from brgpu.storage.bundle import Bundle

_GRADIENT_NORM = 10.0  # the most, unless the trainer has a `gradient_clip_val`
_DEFAULT_MAX_EPOCHS = 1000  # Lightning's


def _check_parts(ranker: object, task_map: object, vocabulary: object) -> None:
    is_ranker = hasattr(ranker, "fit") and hasattr(ranker, "score")
    if not isinstance(ranker, str | None) and not is_ranker:
        raise BrgpuError(f"ranker is a name, or an object with fit and score, not {ranker!r}.")
    if not isinstance(task_map, str | None) and not callable(task_map):
        raise BrgpuError(f"task_map is a name or a function, not {task_map!r}.")
    if not isinstance(vocabulary, Features | None):
        raise BrgpuError(
            f"vocabulary is another detector's .features, not {type(vocabulary).__name__}."
        )


class DetectorModule(pl.LightningModule):
    """Trains a detector on a `DetectorDataModule`, under any `Trainer`.

    The neural ranker spreads its `steps` over the trainer's epochs, and logs `loss`. For an SVM an
    epoch is a round of constraint generation, which logs `violations` and `constraints`.
    Validation logs `val_map` and testing `test_map`, as `Detector.evaluate` gives them. Prediction
    gives a list of `Detections` for each batch. These three also take a plain `DataLoader`.

    Args:
        ranker: "neural", "anchor", "chi2", "gaussian", "linear", or your own `Ranker`.
        task_map: "leaf", "size", or your own `TaskMap`.
        paper: Start from the paper's settings, not the tuned ones.
        vocabulary: Another detector's `features`, to share them and their cache.
        options: Any field of `NeuralSettings` or of `SvmSettings`, whichever the ranker has.

    Attributes:
        learner: Does the training, in the way of the ranker's family.

    >>> import brgpu
    >>> brgpu.DetectorModule(steps=70).settings.ranker, brgpu.DetectorModule(c=5).settings.ranker
    ('neural', 'anchor')
    """

    def __init__(
        self,
        ranker: str | Ranker | None = None,
        task_map: str | TaskMap | None = None,
        *,
        paper: bool = False,
        vocabulary: Features | None = None,
        **options: Option,
    ) -> None:
        super().__init__()
        _check_parts(ranker, task_map, vocabulary)
        custom_parts = {}
        for name, part in {"ranker": ranker, "task_map": task_map}.items():
            if isinstance(part, str):
                options[name] = part
            elif part is not None:
                options[name] = CUSTOM
                custom_parts[name] = part
        if vocabulary:
            options |= vocabulary.settings
        settings = choose_settings(options, paper=paper)
        self.save_hyperparameters(to_stored(settings))
        given = set(settings.names() if paper else options)
        if (learner_name := family_of(settings.ranker).learner) is None:
            raise BrgpuError(
                f"The ranker {settings.ranker} is not trained; see Detector.from_words."
            )
        learner_class = pkgutil.resolve_name(learner_name)
        self.learner: Learner[Any] = learner_class(settings, given, vocabulary, custom_parts)
        self.automatic_optimization = self.learner.uses_gradients

    @property
    def settings(self) -> Settings:
        """The settings. Once training starts, they include what was chosen from the data."""
        return self.learner.settings

    @property
    def detector(self) -> Detector:
        """The detector as it stands."""
        if not self._trainer:
            self._move(self.device)  # after `load_from_checkpoint` or `to`
        detector = self.learner.final or self.learner.detector
        if detector is None:
            raise BrgpuError("This module has not been trained yet.")
        return detector

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    # Setting up

    def configure_callbacks(self) -> list[pl.Callback]:
        # This is the only hook before Lightning's own check, whose advice does not apply.
        trainer = self.trainer
        shapes_gradients = trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1
        if trainer.state.fn == "fit" and shapes_gradients and not self.learner.uses_gradients:
            raise BrgpuError(
                f"The ranker {self.settings.ranker} is solved without gradients; leave "
                "gradient_clip_val and accumulate_grad_batches unset."
            )
        return []

    def setup(self, stage: str) -> None:
        precisions = ["32-true", "bf16-mixed"]
        if not self.learner.uses_gradients:  # it is not affected by the scaling of the loss
            precisions.append("16-mixed")
        if self.trainer.precision not in precisions:
            raise BrgpuError(
                "The ranker chooses its own number types; leave the Trainer's precision unset."
            )
        device = self.trainer.strategy.root_device
        self._move(device)
        if stage == "fit" and not self.learner.detector:
            self.learner.plan(self._data, device)
            self.weights = self.learner.weights

    def _move(self, device: torch.device) -> None:
        detector = self.learner.final or self.learner.detector
        if detector and detector.device != device:
            self._adopt(detector.bundle().to(device))

    def _adopt(self, bundle: Bundle) -> None:
        """Go on from a saved detector. It is restored twice, as Lightning moves `weights` about."""
        learner = self.learner
        learner.detector = Detector.from_bundle(bundle, **learner.custom_parts)
        learner.final = Detector.from_bundle(bundle, **learner.custom_parts)
        learner.settings = learner.detector.settings
        self.weights = learner.weights

    def configure_optimizers(self) -> JointOptimiser:
        self._optimiser = JointOptimiser(self.learner.optimisers())
        return self._optimiser

    # Training

    @property
    def _data(self) -> DetectorDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DetectorDataModule):
            raise BrgpuError(
                "A detector makes its own training batches; call "
                "fit(module, datamodule=brgpu.DetectorDataModule(loader, val=...))."
            )
        return data

    @property
    def _max_epochs(self) -> int | None:
        """The trainer's limit, if the user has set one."""
        epochs = self.trainer.max_epochs or 0
        return epochs if 0 < epochs < _DEFAULT_MAX_EPOCHS else None

    @property
    def _rounds(self) -> int:
        return self._max_epochs or self.learner.usual_rounds

    def on_fit_start(self) -> None:
        learner = self.learner
        data = self._data
        if learner.detector and learner.detector.classes != data.data.classes:
            raise BrgpuError(
                f"The checkpoint has other classes: {', '.join(learner.detector.classes)}."
            )
        if learner.detector and learner.round:  # it may have been trained on other images
            data.leave_out_of_val(learner.detector.seen)
        data.feed = self._feed
        learner.start(data, self._ranks, self.device)
        assert learner.detector
        learner.detector.seen |= data.seen

    def _feed(self) -> Iterator[object]:
        return self.learner.batches(self._ranks, self._rounds, self.trainer.accumulate_grad_batches)

    def on_train_start(self) -> None:
        self.learner.final = None

    def training_step(self, batch: object, batch_idx: int) -> Tensor | None:
        with self._in_float32():
            loss = self.learner.step(batch, self._optimiser.parts)
        if loss is not None:
            self.log("loss", loss, prog_bar=True, batch_size=1)
        elif self._ends_round(batch_idx):
            self._end_round()
            self.optimizers().step()  # type: ignore[union-attr]  # Lightning counts steps on it
        return loss

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val is None:
            torch.nn.utils.clip_grad_norm_(self.parameters(), _GRADIENT_NORM)
        else:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, epoch: int, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(epoch, batch_idx, *args, **kwargs)
        if self._ends_round(batch_idx):
            self._end_round()

    def _in_float32(self) -> torch.autocast:
        """Turn off the trainer's autocast, which would coarsen the boxes."""
        return torch.autocast(self.device.type, enabled=False)

    def _ends_round(self, batch_idx: int) -> bool:
        at_limit = batch_idx + 1 >= self.trainer.num_training_batches
        return self.trainer.is_last_batch or at_limit

    def _end_round(self) -> None:
        """This must come before the epoch's validation and its checkpoint."""
        with self._in_float32():
            self.log_dict(self.learner.end_round(self._ranks), prog_bar=True, batch_size=1)
            self.learner.round += 1
            if self.learner.round >= self._rounds:
                self.learner.finish()
                # A solver has no schedule to end, so a trained one can go on for `max_epochs` more.
                if self.learner.uses_gradients or not self._max_epochs:
                    self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if not self.learner.final:  # the trainer stopped early
            self.learner.finish()

    # Validation, testing and prediction

    def validation_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self.trainer.state.fn == "fit" and not self.learner.round:
            return  # the sanity check, before anything is learnt
        if batch_idx == 0:
            self._log_map("val_map", batch, self.trainer.val_dataloaders)

    def test_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch_idx == 0:
            self._log_map("test_map", batch, self.trainer.test_dataloaders)

    def _log_map(self, name: str, first_batch: object, loader: object) -> None:
        """Measure on a whole set at once: batches lack the class names, and DDP pads them."""
        detector = self.detector
        if isinstance(first_batch, Dataset):
            data = first_batch
        elif isinstance(loader, DataLoader):
            data = Dataset.from_torch(loader)
        else:
            raise BrgpuError("Give the trainer a DetectorDataModule or one DataLoader.")
        data = named_as(data, detector.label_names)
        if self.trainer.state.fn != "fit":  # where they were left out at the start
            data = detector.seen.leave_out(data, detector.classes, "Give other images.")
        ranks = self._ranks
        rows = range(ranks.rank, len(data), ranks.count)
        share = dict(zip(rows, detector.detect_dataset(data.subset(rows)), strict=True))
        by_row = {row: found for part in ranks.gather(share) for row, found in part.items()}
        in_order = [by_row[row] for row in range(len(data))]
        result = score_detections(in_order, data, detector.classes, "voc07")
        self.log(name, result.map, prog_bar=True, batch_size=1, sync_dist=True)

    def predict_step(
        self, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> list[Detections]:
        if isinstance(batch, WholeImages):
            return self.detector.detect(batch.images, distributed=self.trainer.world_size > 1)
        loaders = self.trainer.predict_dataloaders
        loader = loaders[dataloader_idx] if isinstance(loaders, list | tuple) else loaders
        if gives_single_items(loader):
            batch = [batch]
        return self.detector.detect(images_in_batch(batch))

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = {"round": self.learner.round, "detector": vars(self.detector.bundle())}
        checkpoint["brgpu"] = saved | self.learner.state()
        if checkpoint.get("optimizer_states"):  # a checkpoint lists each part on its own
            checkpoint["optimizer_states"] = checkpoint["optimizer_states"][0]["parts"]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "brgpu" not in checkpoint:
            raise BrgpuError("That is not a checkpoint of brgpu's DetectorModule.")
        saved = checkpoint["brgpu"]
        device = self._trainer.strategy.root_device if self._trainer else self.device
        self._adopt(Bundle(**saved["detector"]).to(device))
        self.learner.round = saved["round"]
        self.learner.restore(saved)
        if checkpoint.get("optimizer_states"):
            checkpoint["optimizer_states"] = [{"parts": checkpoint["optimizer_states"]}]
        if not self.learner.uses_gradients:  # its `weights` are a placeholder
            checkpoint["state_dict"] = self.state_dict()
