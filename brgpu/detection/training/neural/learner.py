"""Training the neural ranker, by gradient steps on windows of the cached tokens."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brgpu.detection.detector import Detector
from brgpu.detection.neural.evidence import gather_evidence
from brgpu.detection.neural.network import Network
from brgpu.detection.neural.ranking import NeuralRanking
from brgpu.detection.neural.scorer import SetScorer
from brgpu.detection.neural.settings import NeuralSettings
from brgpu.detection.tokens import Tokens
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.learner import Learner, Ranks
from brgpu.detection.training.measure import box_limits, neural_needs
from brgpu.detection.training.neural.calibration import calibrate
from brgpu.detection.training.neural.crops import Cropper, Crops
from brgpu.detection.training.neural.losses import dense_loss, ignored_tokens, ranking_loss
from brgpu.detection.training.neural.transfer import Discriminant, GenericNegatives, load_starter
from brgpu.kernels.linear import fastest_dtype
from brgpu.metrics.boxes import rank_detections
from brgpu.storage.bundle import Bundle

_ROUNDS = 7
_VOTES = 128  # clustered in each window
_CHANNEL_DROPOUT = 0.1
_TOKEN_DROPOUT = 0.05
_MUON_RATE = 4e-3
_FINE_TUNING = 0.3  # of Muon's rate, for weights that come from the starter
_ADAM_RATE = 3e-3
_WEIGHT_DECAY = 0.1

# Calibration holds out a share of the images, if that is within these bounds.
_HELD_OUT = 0.05
_MOST_HELD_OUT = 150
_LEAST_HELD_OUT = 15  # also the fewest boxes to calibrate on
_RARE_CLASS = 50  # boxes
_UNCALIBRATED = [1, 0]  # the slope and shift of the logits


class NeuralBatch(NamedTuple):
    """Windows of images. The batches, and the steps that learn from them, count from 0."""

    number: int
    step: int
    crops: Crops


class NeuralLearner(Learner[NeuralSettings]):
    """Gives each round an equal share of `settings.steps`."""

    uses_gradients = True
    _starter: Bundle | None = None
    _negatives: GenericNegatives | None = None
    _next_batch = 0  # the number of the batch to go on from in a round that was begun

    @property
    def usual_rounds(self) -> int:
        return _ROUNDS

    @property
    def total_updates(self) -> int:
        return self.settings.steps

    def plan(self, data: DetectorDataModule, device: torch.device) -> None:
        model = Tokens.choose(self.settings, device).model
        self._starter = None if self.settings.from_scratch else load_starter(model)
        self.settings = self.settings.changed(from_scratch=self._starter is None)
        self.settings = self.with_defaults(neural_needs(data.data, self.settings, self.given))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings.seed)  # the CPU's alone
            network = Network(model.dim, len(data.data.classes))
        if self._starter:
            network.load_state_dict(self._starter.part("network").tensors, strict=False)
        limits = box_limits(self.settings.min_size, torch.cat(data.data.boxes)).to(device)
        calibration = limits.new_tensor(_UNCALIBRATED)
        ranking = NeuralRanking(self.settings, limits, network.to(device), calibration)
        features = Tokens(model, self.settings.resolution)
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
            torch.optim.Muon(matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY),
        ]

    def start(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> None:
        assert self.detector and isinstance(self.detector.features, Tokens)
        features = self.detector.features
        if not self._starter and not self.settings.from_scratch:  # it resumes, without `plan`
            self._starter = load_starter(features.model)
        self._uncalibrate()
        data.load(features, self.settings.flips)
        self._data = data
        self._held_out = self._hold_out(data)
        taught = sorted(set(range(len(data.data))) - set(self._held_out))
        background = [maps[0] for maps in data.background_maps(features, self.settings.seed)]
        masked = []
        if self._starter or background:
            discriminant = Discriminant(data, taught, self._starter, background)
            masked = [(tokens, discriminant.mask(tokens)) for tokens in background]
            if self._starter:
                self._negatives = discriminant.negatives(device)
            if self._starter and not self.round:
                discriminant.initialise(self.weights.by_class["affinity"])
        self._cropper = Cropper(data, taught, masked, self.settings.flips)

    def _uncalibrate(self) -> None:
        """Undo what `finish` did, in order to go on from a finished run."""
        ranking = self._ranking
        if ranking.calibration.tolist() != _UNCALIBRATED:
            self.settings = self.settings.changed(stop=self.initial_settings.stop)
            ranking.settings = self.settings
            ranking.calibration = ranking.calibration.new_tensor(_UNCALIBRATED)

    def _hold_out(self, data: DetectorDataModule) -> list[int]:
        """Choose images to calibrate on, if they can be spared. A rare class keeps all of its."""
        count = min(_MOST_HELD_OUT, round(_HELD_OUT * len(data.data)))
        rare = {name for name, boxes in data.data.counts().items() if boxes <= _RARE_CLASS}
        common = [i for i, names in enumerate(data.data.labels) if rare.isdisjoint(names)]
        if data.val or count < _LEAST_HELD_OUT or len(common) < 4 * count:
            return []
        return sorted(random.Random(self.settings.seed).sample(common, count))

    def _steps(self, rounds: int) -> range:
        """Return this round's steps. Past the last round, it goes on at the same pace."""
        first = self.settings.steps * self.round // rounds
        end = self.settings.steps * (self.round + 1) // rounds
        return range(first, max(end, first + 1))

    def batches(self, ranks: Ranks, rounds: int, per_step: int) -> Iterator[NeuralBatch]:
        steps = self._steps(rounds)
        numbers = range(steps.start * per_step, steps.stop * per_step)
        size = math.ceil(self.settings.batch / ranks.count)
        seed = f"{self.settings.seed} {self.round} {ranks.rank}"
        windows = self._cropper.batches(
            len(numbers), size, seed, fastest_dtype(self._ranking.device)
        )
        first = min(self._next_batch, numbers[-1])  # a round without a batch would never end
        for number, crops in zip(numbers, windows, strict=True):
            if number >= first:
                yield NeuralBatch(number, number // per_step, crops)

    def _loss(self, crops: Crops, generator: torch.Generator) -> Tensor:
        batch, rows, columns, _ = crops.tokens.shape
        _drop_out(crops.tokens, generator)
        dense = self.weights.dense(crops.tokens)
        ignored = ignored_tokens(crops, self.weights.classes)
        sure = replace(dense, logits=dense.logits.detach().masked_fill(ignored, -math.inf))
        size = Tokens.step * crops.boxes.new_tensor([columns, rows])
        scorer = SetScorer(
            self.weights,
            self.settings.partition,
            dense.pooled,
            gather_evidence(sure, size, _VOTES),
            self._ranking.spaces(size.expand(batch, 2)),
        )
        loss = dense_loss(dense, crops, ignored) + ranking_loss(scorer, crops, generator)
        if self._negatives is not None:
            loss = loss + self._negatives.loss(self.weights.by_class["affinity"])
        return loss

    def _learning_rates(self, step: int) -> list[float]:
        """Return each optimiser's rate: it warms up, stays, and then falls linearly."""
        steps = self.settings.steps
        warm_up = (step + 1) / min(50, 0.1 * steps + 1)
        decay = max(0.01, 1.4 * (1 - step / steps))
        share = min(warm_up, 1, decay)
        muon_rate = _MUON_RATE * (1 if self.settings.from_scratch else _FINE_TUNING)
        return [muon_rate * share, _ADAM_RATE * share]

    def step(self, batch: NeuralBatch, optimisers: list[torch.optim.Optimizer]) -> Tensor:
        for optimiser, rate in zip(optimisers, self._learning_rates(batch.step), strict=True):
            optimiser.param_groups[0]["lr"] = rate
        generator = torch.Generator().manual_seed(self.settings.seed * 1_000_003 + batch.number)
        self._next_batch = batch.number + 1
        return self._loss(batch.crops, generator)

    def end_round(self, ranks: Ranks) -> dict[str, float]:
        self._next_batch = 0
        return {}

    def finish(self) -> None:
        """Round the weights as a file keeps them, and calibrate on images that it has not seen."""
        assert self.detector
        ranking = NeuralRanking.from_bundle(self._ranking.bundle(), self.settings, {})
        self.final = self.detector.with_ranking(ranking)
        classes = self.final.classes
        unseen = self._data.val or self._data.data.subset(self._held_out)
        if sum(unseen.counts().get(name, 0) for name in classes) < _LEAST_HELD_OUT:
            return
        found = self.final.detect_dataset(unseen)
        line, threshold = calibrate(rank_detections(found, unseen, classes).values())
        ranking.calibration = line.to(ranking.device)
        # The search is to go as far as before, on the new scale.
        slope, shift = line
        stop = (slope * torch.tensor(self.settings.stop).logit() + shift).sigmoid()
        ranking.settings = self.with_defaults(
            {"threshold": threshold, "stop": float(f"{stop:.2g}")}
        )

    def state(self) -> dict[str, Any]:
        return {"next_batch": self._next_batch}

    def restore(self, state: dict[str, Any]) -> None:
        self._next_batch = state.get("next_batch", 0)  # brgpu 0.2 did not record it


def _drop_out(tokens: Tensor, generator: torch.Generator) -> None:
    """In place, zero some channels of each (B, H, W, D) window, and some whole tokens."""
    batch, rows, columns, dim = tokens.shape
    kept_channels = torch.rand(batch, 1, 1, dim, generator=generator) > _CHANNEL_DROPOUT
    tokens *= (kept_channels / (1 - _CHANNEL_DROPOUT)).to(tokens)
    kept_tokens = torch.rand(batch, rows, columns, 1, generator=generator) > _TOKEN_DROPOUT
    tokens *= kept_tokens.to(tokens)
