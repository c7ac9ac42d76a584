"""The Lightning module, for every ranker."""

import pkgutil
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import pytorch_lightning as pl
import torch

from brgpu.detection.detector import Detector
from brgpu.detection.families import choose_settings, family_of, to_stored
from brgpu.detection.features import Features
from brgpu.detection.results import Detections, score_detections
from brgpu.detection.settings import CUSTOM, Settings
from brgpu.detection.svm.ranking import Ranker, TaskMap
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.learner import Learner, Ranks
from brgpu.errors import BrgpuError
from brgpu.storage.bundle import Bundle


def _check_parts(ranker: object, task_map: object, vocabulary: object) -> None:
    if not isinstance(ranker, str | None) and not (
        hasattr(ranker, "fit") and hasattr(ranker, "score")
    ):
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
    epoch is a round of constraint generation, which logs `violations` and `constraints`. With a
    validation set, both log `val_map`.

    Args:
        ranker: "neural", "anchor", "chi2", "gaussian", "linear", or your own `Ranker`.
        task_map: "leaf", "size", or your own `TaskMap`.
        paper: Start from the paper's settings, not the tuned ones.
        vocabulary: Another detector's `features`, to share them and their cache.
        options: Any field of `Settings`.
    """

    def __init__(
        self,
        ranker: str | Ranker | None = None,
        task_map: str | TaskMap | None = None,
        *,
        paper: bool = False,
        vocabulary: Features | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        _check_parts(ranker, task_map, vocabulary)
        parts = {"ranker": ranker, "task_map": task_map}
        parts = {name: part for name, part in parts.items() if part is not None}
        custom_parts = {name: part for name, part in parts.items() if not isinstance(part, str)}
        options |= parts | dict.fromkeys(custom_parts, CUSTOM)
        options |= vocabulary.settings if vocabulary else {}
        settings = choose_settings(options, paper=paper)
        self.save_hyperparameters(to_stored(settings))
        given = set(settings.names() if paper else options)
        learner_class = pkgutil.resolve_name(family_of(settings.ranker).learner)
        self.learner: Learner[Any] = learner_class(settings, given, vocabulary, custom_parts)
        self.automatic_optimization = False

    @property
    def settings(self) -> Settings:
        """Once training starts, they include what was chosen from the data."""
        return self.learner.settings

    @property
    def detector(self) -> Detector:
        """The detector as it stands."""
        if not self._trainer:
            self._move(self.device)  # after `load_from_checkpoint` or `to`
        if (detector := self.learner.final or self.learner.detector) is None:
            raise BrgpuError("This module has not been trained yet.")
        return detector

    @property
    def _data(self) -> DetectorDataModule:
        data: DetectorDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        return data

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    def _adopt(self, bundle: Bundle, device: torch.device) -> None:
        learner = self.learner
        learner.detector = Detector.from_bundle(bundle.to(device), **learner.custom_parts)
        learner.settings, learner.final = learner.detector.settings, None
        self.weights = learner.weights

    def _move(self, device: torch.device) -> None:
        if (own := self.learner.final or self.learner.detector) and own.device != device:
            self._adopt(own.bundle(), device)

    def setup(self, stage: str) -> None:
        if self.learner.uses_gradients and self.trainer.precision not in ("32-true", "bf16-mixed"):
            raise BrgpuError(
                "The ranker chooses its own number types; leave the Trainer's precision unset."
            )
        self._move(self.trainer.strategy.root_device)
        if stage == "fit" and not self.learner.detector:
            self.learner.plan(self._data, self.trainer.strategy.root_device)
            self.weights = self.learner.weights
        if stage == "validate":
            self._keep_val_unseen()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return self.learner.optimisers()

    def on_fit_start(self) -> None:
        learner, data = self.learner, self._data
        if learner.detector and learner.detector.classes != data.data.classes:
            raise BrgpuError(
                f"The checkpoint has other classes: {', '.join(learner.detector.classes)}."
            )
        learner.final = None
        data.feed = self._feed
        self._keep_val_unseen()
        learner.start(data, self._ranks, self.device)
        assert learner.detector
        learner.detector.seen |= data.seen

    def _keep_val_unseen(self) -> None:
        """A checkpoint may have been trained on other images than the data module's."""
        if (detector := self.learner.detector) and self.learner.round:
            self._data.leave_out_of_val(detector.seen)

    @property
    def _epochs(self) -> int:
        """The trainer's or, if it has only Lightning's default or no limit, the usual number."""
        planned = self.trainer.max_epochs or 0
        return planned if 0 < planned < 1000 else self.learner.usual_rounds

    def _feed(self) -> Iterator[tuple[Any, bool]]:
        """The round's batches, each with whether it is the last."""
        batches = self.learner.batches(self._ranks, self._epochs)
        return ((batch, after is None) for batch, after in pairwise(chain(batches, [None])))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if not self.trainer.training:
            return batch  # images are read on the CPU
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batch: tuple[Any, bool], step: int) -> None:
        optimisers = own if isinstance(own := self.optimizers(), list) else [own]
        learner = self.learner
        with torch.autocast(self.device.type, enabled=False):  # boxes need float32
            logged = learner.step(batch[0], optimisers, self.manual_backward)
            if batch[1] or step + 1 >= self.trainer.num_training_batches:  # it may set a limit
                logged |= learner.end_round(self._ranks)
                if not learner.uses_gradients:
                    optimisers[0].step()  # Lightning counts steps on it
                learner.round += 1
                if learner.round >= self._epochs and learner.uses_gradients:
                    learner.finish()  # before the last checkpoint
                    self.trainer.should_stop = True
        self.log_dict(logged, prog_bar=True, batch_size=1)

    def on_train_end(self) -> None:
        if not self.learner.final:
            self.learner.finish()

    def validation_step(self, rows: range, _: int) -> None:
        if (val := self._data.val) is None or not self.learner.round:
            return
        own = self.detector.detect_dataset(val.subset(rows))
        found: dict[int, Detections] = {}
        for part in self._ranks.gather(dict(zip(rows, own, strict=True))):
            found |= part
        result = score_detections(
            [found[i] for i in range(len(val))], val, self.detector.classes, "voc07"
        )
        self.log("val_map", result.map, prog_bar=True, batch_size=1, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = {"round": self.learner.round, "detector": vars(self.detector.bundle())}
        checkpoint["brgpu"] = saved | self.learner.state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (saved := checkpoint.get("brgpu")) is None:
            raise BrgpuError("That is not a checkpoint of brgpu's DetectorModule.")
        self._adopt(
            Bundle(**saved["detector"]),
            self._trainer.strategy.root_device if self._trainer else self.device,
        )
        self.learner.round = saved["round"]
        self.learner.restore(saved)
        if not self.learner.uses_gradients:  # the placeholder holds nothing
            checkpoint["state_dict"] = self.state_dict()
