"""Training the neural ranker, by gradient steps on windows of the cached tokens."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from brgpu.detection.detector import Detector
from brgpu.detection.neural.evidence import gather_evidence
from brgpu.detection.neural.network import Network
from brgpu.detection.neural.ranking import NeuralRanking
from brgpu.detection.neural.scene import Scene
from brgpu.detection.settings import Settings
from brgpu.detection.tokens import Tokens
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.learner import Learner, Ranks
from brgpu.detection.training.measure import box_limits, neural_needs
from brgpu.detection.training.neural.calibration import calibrate
from brgpu.detection.training.neural.crops import Cropper, Crops
from brgpu.detection.training.neural.losses import dense_loss, ranking_loss, unsure_tokens
from brgpu.detection.training.neural.transfer import Likeness, load_starter
from brgpu.kernels.linear import fastest_dtype
from brgpu.metrics.boxes import rank_detections

_VOTES = 128  # clustered in each window
_HELD_OUT, _MOST_HELD_OUT, _LEAST_HELD_OUT = 0.05, 150, 15  # images, for calibration
_DROPPED = 0.1  # of a window's channels, and half that of its tokens
_MUON_RATE, _ADAM_RATE, _DECAY = 4e-3, 3e-3, 0.1
_GENTLE = 0.3  # of Muon's rate, for weights that come from the starter


class NeuralLearner(Learner):
    """Each epoch has an equal share of `settings.steps`."""

    def plan(self, data: DetectorDataModule, given: set[str], device: torch.device) -> None:
        model = Tokens.choose(self.settings, device).model
        starter = None if self.settings.from_scratch else load_starter(model)
        settings = self.settings.changed(from_scratch=starter is None)
        needs = neural_needs(data.data, settings, given)
        self.settings = settings = settings.changed(**{k: needs[k] for k in needs.keys() - given})
        features = Tokens(model, settings.resolution)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)  # the CPU's alone
            network = Network(features.model.dim, len(data.data.classes))
        if starter:
            network.load_state_dict(starter.part("network").tensors, strict=False)
        limits = box_limits(settings.min_size, torch.cat(data.data.boxes)).to(device)
        ranking = NeuralRanking(settings, network.to(device), limits, limits.new_tensor([1, 0]))
        self.detector = Detector(data.data.classes, features, ranking, data.origin)

    @property
    def _ranking(self) -> NeuralRanking:
        assert self.detector and isinstance(self.detector.ranking, NeuralRanking)
        return self.detector.ranking

    @property
    def weights(self) -> Network:
        return self._ranking.network

    def optimisers(self) -> list[torch.optim.Optimizer]:
        matrices = [p for p in self.weights.body.parameters() if p.ndim == 2]
        rest = [p for p in self.weights.parameters() if not any(p is m for m in matrices)]
        return [
            torch.optim.Muon(matrices, weight_decay=_DECAY, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=_DECAY),
        ]

    def start(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> None:
        assert self.detector
        features = self.detector.features
        assert isinstance(features, Tokens)
        data.load(features, self.settings.flips)
        self._uncalibrate()
        self._data, self._held_out = data, self._hold_out(data)
        taught = sorted(set(range(len(data.data))) - set(self._held_out))
        starter = None if self.settings.from_scratch else load_starter(features.model)
        background = [maps[0] for maps in data.background_maps(features, self.settings.seed)]
        self._others = None
        if starter or background:
            likeness = Likeness(data, taught, starter, background)
            self._others = likeness.others(device) if starter else None
            if starter and not self.round:
                likeness.point(self.weights.by_class["affinity"])
        masked = [(tokens, likeness.mask(tokens)) for tokens in background]
        self._cropper = Cropper(data, taught, masked, self.settings.flips)

    def _uncalibrate(self) -> None:
        """To go on from a finished run."""
        ranking, usual = self._ranking, Settings.preset("neural")
        if ranking.calibration.tolist() != [1, 0]:
            ranking.calibration = ranking.calibration.new_tensor([1, 0])
            ranking.settings = self.settings = self.settings.changed(stop=usual.stop)

    def _hold_out(self, data: DetectorDataModule) -> list[int]:
        """Images to calibrate on, if they can be spared. A rare class keeps all its own."""
        count, boxes = min(_MOST_HELD_OUT, round(_HELD_OUT * len(data.data))), data.data.counts()
        common = [i for i, own in enumerate(data.data.labels) if all(boxes[n] > 50 for n in own)]
        if data.val or count < _LEAST_HELD_OUT or len(common) < 4 * count:
            return []
        return sorted(random.Random(self.settings.seed).sample(common, count))

    def _steps(self, epochs: int) -> range:
        """This round's share. Past the last epoch that was planned, it goes on at the same pace."""
        first, last = (self.settings.steps * n // epochs for n in (self.round, self.round + 1))
        return range(first, max(last, first + 1))

    def batches(self, ranks: Ranks, epochs: int) -> Iterator[tuple[int, Crops]]:
        steps, settings = self._steps(epochs), self.settings
        size, seed = math.ceil(settings.batch / ranks.count), f"{settings.seed} {self.round}"
        dtype = fastest_dtype(self._ranking.box_limits.device)
        crops = self._cropper.batches(len(steps), size, f"{seed} {ranks.own}", dtype)
        return zip(steps, crops, strict=True)

    def _loss(self, crops: Crops, generator: torch.Generator) -> Tensor:
        ranking, (batch, rows, columns, dim) = self._ranking, crops.tokens.shape
        for shape, share in (((batch, 1, 1, dim), 1), ((batch, rows, columns, 1), 0.5)):
            kept = torch.rand(shape, generator=generator) > share * _DROPPED
            crops.tokens *= (kept / (1 - _DROPPED * (share == 1))).to(crops.tokens)
        dense, unsure = self.weights.dense(crops.tokens), unsure_tokens(crops, self.weights.classes)
        size = Tokens.step * crops.boxes.new_tensor([columns, rows])
        sure = replace(dense, logits=dense.logits.detach().masked_fill(unsure, -math.inf))
        scene = Scene(
            self.weights,
            self.settings.partition,
            dense.pooled,
            gather_evidence(sure, size, _VOTES),
            ranking.spaces(size.expand(batch, 2)),
        )
        loss = dense_loss(dense, crops, unsure) + ranking_loss(scene, crops, generator)
        if self._others is not None:
            loss = loss + self._others.loss(self.weights.by_class["affinity"])
        return loss

    def step(
        self, batch: tuple[int, Crops], optimisers: list[Any], backward: Any
    ) -> dict[str, Any]:
        number, crops = batch
        steps = self.settings.steps
        pace = min(
            (number + 1) / min(50, 0.1 * steps + 1), 1, max(0.01, 1.4 * (1 - number / steps))
        )
        body = _MUON_RATE * (1 if self.settings.from_scratch else _GENTLE)
        generator = torch.Generator().manual_seed(self.settings.seed * 1_000_003 + number)
        loss = self._loss(crops, generator)
        backward(loss)
        torch.nn.utils.clip_grad_norm_(self.weights.parameters(), 10.0)
        for optimiser, rate in zip(optimisers, (body, _ADAM_RATE), strict=True):
            optimiser.param_groups[0]["lr"] = rate * pace
            optimiser.step()
            optimiser.zero_grad()
        return {"loss": loss.detach()}

    def finish(self, given: set[str]) -> None:
        """Round the weights as a file keeps them, and calibrate on images that it has not seen."""
        assert self.detector
        ranking, data = self._ranking, self._data.val or self._data.data.subset(self._held_out)
        ranking = NeuralRanking.from_bundle(ranking.bundle(), self.settings)
        self.final = detector = self.detector.with_ranking(ranking)
        if sum(data.counts().get(name, 0) for name in detector.classes) >= _LEAST_HELD_OUT:
            found = detector.detect_dataset(data)
            line, threshold = calibrate(rank_detections(found, data, detector.classes).values())
            ranking.calibration = line.to(detector.device)
            # The search is to go as far as before, on the new scale.
            stop = (line[0] * torch.tensor(self.settings.stop).logit() + line[1]).sigmoid()
            fitted = {"threshold": threshold, "stop": float(f"{stop:.2g}")}
            ranking.settings = self.settings.changed(
                **{k: fitted[k] for k in fitted.keys() - given}
            )
