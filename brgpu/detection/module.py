"""The Lightning module: delayed constraint generation, one round an epoch."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from torch import Tensor

from brgpu.detection.constraints import Constraints, Miner, Truth
from brgpu.detection.data import DetectorDataModule, MiningBatch
from brgpu.detection.detector import Detections, Detector, score_detections
from brgpu.detection.measure import data_needs, measure_class
from brgpu.detection.pyramid import Pyramid
from brgpu.detection.ranking import Ranker, Ranking, TaskMap
from brgpu.detection.refine import fit_refiner
from brgpu.detection.settings import Settings
from brgpu.detection.words import WordMaps
from brgpu.errors import BrgpuError
from brgpu.storage.bundle import Bundle

T = TypeVar("T")


class DetectorModule(pl.LightningModule):
    """Trains a detector on a `DetectorDataModule`, under any `Trainer`.

    Epoch 0 learns from the paths to the true boxes; each later one adds the constraints that the
    current ranker violates, and solves again. It logs `constraints`, `violations` and `val_map`.

    Args:
        ranker: "anchor", "chi2", "gaussian", "linear", or your own `Ranker`.
        task_map: "leaf", "size", or your own `TaskMap`.
        paper: Start from the paper's settings, not the tuned ones.
        vocabulary: Another detector's `features`, to share its vocabulary and cached word maps.
        options: Any field of `Settings`.
    """

    def __init__(
        self,
        ranker: str | Ranker = "anchor",
        task_map: str | TaskMap | None = None,
        *,
        paper: bool = False,
        vocabulary: WordMaps | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._own = (
            (None if isinstance(ranker, str) else ranker),
            (task_map if callable(task_map) else None),
        )
        if task_map is not None:
            options["task_map"] = task_map if isinstance(task_map, str) else "custom"
        if vocabulary:
            options |= {"words": len(vocabulary.words), "root_sift": vocabulary.root}
        name = ranker if isinstance(ranker, str) else "custom"
        self.settings = Settings.preset(name, paper=paper).changed(**options)
        self._given = set(vars(self.settings) if paper else options)
        self.save_hyperparameters(asdict(self.settings))
        self.automatic_optimization = False
        # The SVMs are solved exactly. But DDP needs a parameter, and Lightning counts steps, by
        # which it names checkpoints, on an optimiser.
        self.placeholder = torch.nn.Parameter(torch.zeros(()))
        self._vocabulary, self._round = vocabulary, 0
        self._detector: Detector | None = None
        self._constraints: dict[int, Constraints] = {}
        self._mined: list[tuple[int, dict[int, Constraints], dict[int, tuple[Tensor, Tensor]]]] = []

    @property
    def detector(self) -> Detector:
        """The detector as it stands."""
        if self._detector is None:
            raise BrgpuError("This module has not been trained yet.")
        return self._detector

    @property
    def _data(self) -> DetectorDataModule:
        data: DetectorDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        return data

    def _gather(self, value: T) -> list[T]:
        """`value` from every rank."""
        values = [value] * self.trainer.world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def _to(self, device: torch.device) -> None:
        self._detector = Detector.from_bundle(self.detector.bundle().to(device), *self._own)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.placeholder], lr=0)

    def on_fit_start(self) -> None:
        data = self._data
        data.round = self._round
        if not self._detector:
            needs = data_needs(data.data, self.settings)
            self.settings = self.settings.changed(
                **{k: needs[k] for k in needs.keys() - self._given}
            )
        settings = self.settings
        if self._detector:
            if self.detector.classes != data.data.classes:
                raise BrgpuError(
                    f"The checkpoint has other classes: {', '.join(self.detector.classes)}."
                )
            self._to(self.device)
            data.load(self.detector.features, settings)
            return
        features = self._vocabulary
        if features is None and self.trainer.is_global_zero:
            features = WordMaps.fit(
                data.data.images, settings.words, settings.root_sift, self.device, settings.seed
            )
        first = self._gather(features and features.bundle().to(torch.device("cpu")))[0]
        assert first
        features = WordMaps.from_bundle(first.to(self.device))
        data.load(features, settings)
        measured = [
            measure_class(settings, *data.taught_boxes(c)) for c in range(len(data.data.classes))
        ]
        limits, edges = (torch.stack(part).to(self.device) for part in zip(*measured, strict=True))
        self._detector = Detector(
            data.data.classes, features, Ranking(settings, limits, edges, {}, {}, *self._own)
        )

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, MiningBatch) and batch.truth:
            batch.maps = [grid.to(device) for grid in batch.maps]
            batch.truth = Truth(*(value.to(device) for value in vars(batch.truth).values()))
        return batch

    @torch.no_grad()
    def training_step(self, batch: MiningBatch, step: int) -> None:
        if batch.truth:
            miner = Miner(self.detector.ranking, Pyramid(batch.maps, self.settings), batch.truth)
            generator = torch.Generator().manual_seed(self.settings.seed * 100_003 + batch.number)
            found = miner.violations() if self._round else miner.paths(generator)
            leaves = (
                miner.near_leaves(generator) if self.settings.refine and not self._round else {}
            )
            found = {key: part.to("cpu") for key, part in found.items()}
            self._mined.append(
                (batch.number, found, {c: (x.cpu(), y.cpu()) for c, (x, y) in leaves.items()})
            )
        if batch.last or step + 1 >= self.trainer.num_training_batches:  # a Trainer may set a limit
            self._solve()
            self.optimizers().step()  # type: ignore[union-attr]

    def _solve(self) -> None:
        """Pool what all ranks mined, and solve each task that has new constraints."""
        new, near = defaultdict(list), defaultdict(list)
        for _, found, leaves in sorted(
            (m for own in self._gather(self._mined) for m in own), key=lambda m: m[0]
        ):
            for key, part in found.items():
                new[key].append(part)
            for label, pair in leaves.items():
                near[label].append(pair)
        self._mined = []
        violations = sum(int((~part.positive).sum()) for parts in new.values() for part in parts)
        ranking = self.detector.ranking
        for label, pairs in near.items():
            x, offsets = (torch.cat(part).to(self.device) for part in zip(*pairs, strict=True))
            ranking.refiners[label] = fit_refiner(x, offsets)
        solved = {}
        for turn, key in enumerate(sorted(new)):
            old = [self._constraints[key]] if key in self._constraints else []
            self._constraints[key] = Constraints.join(old + new.pop(key))
            if (
                turn % self.trainer.world_size == self.global_rank
                and self._constraints[key].positive.any()
            ):
                problem = self._constraints[key].to(self.device)
                ranking.states.pop(key, None)  # it may be large
                state = ranking.ranker.fit(problem.x, problem.margins(self.settings), problem.dual)
                solved[key] = {name: value.cpu() for name, value in state.items()}
        for key, state in (item for own in self._gather(solved) for item in own.items()):
            if (dual := state.pop("dual", None)) is not None:
                self._constraints[key].dual = dual
                self._constraints[key] = self._constraints[key][
                    self._constraints[key].positive | (dual != 0)
                ]
            ranking.states[key] = {name: value.to(self.device) for name, value in state.items()}
        self._data.round = self._round = self._round + 1
        kept = sum(len(part.x) for part in self._constraints.values())
        self.log_dict(
            {"violations": float(violations), "constraints": float(kept)},
            prog_bar=True,
            batch_size=1,
        )

    def validation_step(self, rows: range, _: int) -> None:
        if (val := self._data.val) is None or not self._round:
            return
        own = self.detector.detect_dataset(val.subset(rows))
        found: dict[int, Detections] = {}
        for part in self._gather(dict(zip(rows, own, strict=True))):
            found |= part
        result = score_detections(
            [found[i] for i in range(len(val))], val, self.detector.classes, "voc07"
        )
        self.log("val_map", result.map, prog_bar=True, batch_size=1, sync_dist=True)

    def on_validation_start(self) -> None:
        if self._detector and self.detector.device != self.device:
            self._to(self.device)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["brgpu"] = {
            "round": self._round,
            "detector": vars(self.detector.bundle()),
            "constraints": {key: vars(part) for key, part in self._constraints.items()},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["brgpu"]
        self._round = saved["round"]
        self._detector = Detector.from_bundle(
            Bundle(**saved["detector"]).to(self.device), *self._own
        )
        self.settings = self._detector.settings
        self._constraints = {
            k: Constraints(**part).to("cpu") for k, part in saved["constraints"].items()
        }
