"""Training the SVMs: delayed constraint generation (Branch&Rank section 4.4).

There is an SVM for each class and task. Its key is class * tasks + task.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from brgpu.detection.detector import Detector
from brgpu.detection.features import Features
from brgpu.detection.ranking import CustomParts
from brgpu.detection.refine import fit_refiner
from brgpu.detection.svm.pyramid import Pyramid
from brgpu.detection.svm.ranking import SvmRanking
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import WordMaps
from brgpu.detection.training.data import DetectorDataModule, with_few_negatives
from brgpu.detection.training.learner import Learner, Ranks
from brgpu.detection.training.measure import measure_class, svm_needs
from brgpu.detection.training.svm.constraints import Constraints, Miner
from brgpu.detection.training.svm.rounds import MiningBatch, Rounds
from brgpu.svm.machines import State


class _Mined(NamedTuple):
    """What one batch gave, on the CPU.

    Attributes:
        number: The batch's place in its round.
        constraints: The new constraints of each SVM.
        near_leaves: By class, the features of leaves near true boxes, and their offsets to them.
    """

    number: int
    constraints: dict[int, Constraints]
    near_leaves: dict[int, tuple[Tensor, Tensor]]


class SvmLearner(Learner[SvmSettings]):
    """Round 0 learns from the paths to the true boxes; each later one adds what is violated."""

    uses_gradients = False

    def __init__(
        self,
        settings: SvmSettings,
        given: set[str],
        vocabulary: Features | None,
        custom_parts: CustomParts,
    ) -> None:
        super().__init__(settings, given, vocabulary, custom_parts)
        # The SVMs are solved exactly. But DDP needs a parameter, and Lightning counts steps, by
        # which it names checkpoints, on an optimiser.
        self._placeholder = nn.ParameterList([torch.zeros(())])
        self._constraints: dict[int, Constraints] = {}
        self._mined: list[_Mined] = []

    @property
    def _ranking(self) -> SvmRanking:
        assert self.detector and isinstance(self.detector.ranking, SvmRanking)
        return self.detector.ranking

    @property
    def usual_rounds(self) -> int:
        return self.settings.rounds + 1

    def plan(self, data: DetectorDataModule, device: torch.device) -> None:
        self.settings = self.with_defaults(svm_needs(data.data, self.settings))

    @property
    def weights(self) -> nn.Module:
        return self._placeholder

    def optimisers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD(self._placeholder, lr=0)]

    def _words(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> WordMaps:
        """Return the first rank's vocabulary, which it learns unless it was given one."""
        words = self.vocabulary if isinstance(self.vocabulary, WordMaps) else None
        if words is None and ranks.rank == 0:
            words = WordMaps.fit(data.data.images, self.settings, device)
        first = ranks.gather(words and words.bundle().to(torch.device("cpu")))[0]
        assert first
        return WordMaps.from_bundle(first, device)

    def start(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> None:
        settings = self.settings
        classes = data.data.classes
        features = self.detector.features if self.detector else self._words(data, ranks, device)
        data.load(features, settings.flips)
        self._rounds = Rounds(data, data.background_maps(features, settings.seed), settings)
        if data.val and settings.paper_protocol:
            data.val = with_few_negatives(data.val, classes, settings.seed)
        if not self.detector:
            taught = map(self._rounds.taught_boxes, range(len(classes)))
            measured = [measure_class(settings, *boxes) for boxes in taught]
            limits = torch.stack([one.box_limits for one in measured]).to(device)
            edges = torch.stack([one.task_edges for one in measured]).to(device)
            ranking = SvmRanking.untrained(settings, limits, edges, self.custom_parts)
            self.detector = Detector(classes, features, ranking, data.origin)

    def batches(self, ranks: Ranks, rounds: int, per_step: int) -> Iterator[MiningBatch]:
        return self._rounds.batches(self.round, ranks)

    @torch.no_grad()
    def step(self, batch: MiningBatch, optimisers: list[torch.optim.Optimizer]) -> None:
        if not batch.truth:
            return
        miner = Miner(self._ranking, Pyramid(batch.maps, self.settings), batch.truth)
        generator = torch.Generator().manual_seed(self.settings.seed * 100_003 + batch.number)
        found = miner.violations() if self.round else miner.paths(generator)
        leaves = miner.near_leaves(generator) if self.settings.refine and not self.round else {}
        found = {key: constraints.to("cpu") for key, constraints in found.items()}
        leaves_on_cpu = {label: (x.cpu(), offsets.cpu()) for label, (x, offsets) in leaves.items()}
        self._mined.append(_Mined(batch.number, found, leaves_on_cpu))

    @torch.no_grad()
    def end_round(self, ranks: Ranks) -> dict[str, float]:
        """Pool what all ranks mined, and solve each SVM that has new constraints."""
        mined = [batch for batches in ranks.gather(self._mined) for batch in batches]
        mined.sort(key=lambda batch: batch.number)
        self._mined = []
        self._fit_refiners(mined)
        new = [part for batch in mined for part in batch.constraints.values()]
        violations = sum(int((~part.positive).sum()) for part in new)
        del new  # `_pool` frees each part as it goes
        changed = self._pool(mined)
        solved = {
            key: self._solve(key)
            for key in changed[ranks.rank :: ranks.count]
            if self._constraints[key].positive.any()
        }
        for states in ranks.gather(solved):
            for key, state in states.items():
                self._adopt(key, state)
        kept = sum(len(part.x) for part in self._constraints.values())
        return {"violations": float(violations), "constraints": float(kept)}

    def _fit_refiners(self, mined: list[_Mined]) -> None:
        by_class = defaultdict(list)
        for batch in mined:
            for label, leaves in batch.near_leaves.items():
                by_class[label].append(leaves)
        for label, parts in by_class.items():
            x = torch.cat([x for x, _ in parts]).to(self._ranking.device)
            offsets = torch.cat([offsets for _, offsets in parts]).to(self._ranking.device)
            self._ranking.refiners[label] = fit_refiner(x, offsets)

    def _pool(self, mined: list[_Mined]) -> list[int]:
        """Move the new constraints to the old ones, and return the keys that have any, in order."""
        keys = sorted({key for batch in mined for key in batch.constraints})
        for key in keys:
            old = [self._constraints[key]] if key in self._constraints else []
            new = [batch.constraints.pop(key) for batch in mined if key in batch.constraints]
            self._constraints[key] = Constraints.join(old + new)
        return keys

    def _solve(self, key: int) -> State:
        """Solve one SVM on the device, and return its state on the CPU."""
        ranking = self._ranking
        ranking.states.pop(key, None)  # it may be large
        problem = self._constraints[key].to(ranking.device)
        state = ranking.ranker.fit(problem.x, problem.margins(self.settings), problem.dual)
        return {name: value.cpu() for name, value in state.items()}

    def _adopt(self, key: int, state: State) -> None:
        """Use a solution, and forget the negatives that have no weight in it."""
        if "dual" in state:
            constraints = self._constraints[key]
            constraints.dual = state.pop("dual")
            self._constraints[key] = constraints[constraints.positive | (constraints.dual != 0)]
        ranking = self._ranking
        ranking.states[key] = {name: value.to(ranking.device) for name, value in state.items()}

    def state(self) -> dict[str, Any]:
        return {"constraints": {key: vars(part) for key, part in self._constraints.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        saved = state["constraints"]
        self._constraints = {key: Constraints(**part).to("cpu") for key, part in saved.items()}
