"""Training the SVMs: delayed constraint generation (Branch&Rank section 4.4)."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from brgpu.detection.detector import Detector
from brgpu.detection.refine import fit_refiner
from brgpu.detection.settings import Settings
from brgpu.detection.svm.pyramid import Pyramid
from brgpu.detection.svm.ranking import Ranker, Ranking, TaskMap
from brgpu.detection.svm.words import WordMaps
from brgpu.detection.training.data import DetectorDataModule, with_few_negatives
from brgpu.detection.training.learner import Learner, Ranks
from brgpu.detection.training.measure import measure_class, svm_needs
from brgpu.detection.training.svm.constraints import Constraints, Miner
from brgpu.detection.training.svm.rounds import MiningBatch, Rounds


class SvmLearner(Learner):
    """Round 0 learns from the paths to the true boxes; each later one adds what is violated."""

    def __init__(
        self,
        settings: Settings,
        vocabulary: WordMaps | None,
        own: tuple[Ranker | None, TaskMap | None],
    ) -> None:
        super().__init__(settings)
        self._vocabulary, self._own = vocabulary, own
        # The SVMs are solved exactly. But DDP needs a parameter, and Lightning counts steps, by
        # which it names checkpoints, on an optimiser.
        self._placeholder = nn.ParameterList([torch.zeros(())])
        self._constraints: dict[int, Constraints] = {}
        self._mined: list[tuple[int, dict[int, Constraints], dict[int, tuple[Tensor, Tensor]]]] = []

    @property
    def _ranking(self) -> Ranking:
        assert self.detector and isinstance(self.detector.ranking, Ranking)
        return self.detector.ranking

    def plan(self, data: DetectorDataModule, given: set[str], device: torch.device) -> None:
        needs = svm_needs(data.data, self.settings)
        self.settings = self.settings.changed(**{k: needs[k] for k in needs.keys() - given})

    @property
    def weights(self) -> nn.Module:
        return self._placeholder

    def optimisers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.SGD(self._placeholder, lr=0)]

    def _words(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> WordMaps:
        words = self._vocabulary
        if words is None and not ranks.own:
            words = WordMaps.fit(data.data.images, self.settings, device)
        first = ranks.gather(words and words.bundle().to(torch.device("cpu")))[0]
        assert first
        return WordMaps.from_bundle(first.to(device))

    def start(self, data: DetectorDataModule, ranks: Ranks, device: torch.device) -> None:
        settings, classes = self.settings, data.data.classes
        features = self.detector.features if self.detector else self._words(data, ranks, device)
        data.load(features, settings.flips)
        self._rounds = Rounds(data, data.background_maps(features, settings.seed), settings)
        if data.val and settings.paper_protocol:
            data.val = with_few_negatives(data.val, classes, settings.seed)
        if not self.detector:
            measured = [
                measure_class(settings, *self._rounds.taught_boxes(c)) for c in range(len(classes))
            ]
            limits, edges = (torch.stack(part).to(device) for part in zip(*measured, strict=True))
            ranking = Ranking(settings, limits, edges, {}, {}, *self._own)
            self.detector = Detector(classes, features, ranking, data.origin)

    def batches(self, ranks: Ranks, epochs: int) -> Iterator[MiningBatch]:
        return self._rounds.batches(self.round, ranks)

    @torch.no_grad()
    def step(self, batch: MiningBatch, optimisers: list[Any], backward: Any) -> dict[str, Any]:
        if batch.truth:
            miner = Miner(self._ranking, Pyramid(batch.maps, self.settings), batch.truth)
            generator = torch.Generator().manual_seed(self.settings.seed * 100_003 + batch.number)
            found = miner.violations() if self.round else miner.paths(generator)
            leaves = miner.near_leaves(generator) if self.settings.refine and not self.round else {}
            found = {key: part.to("cpu") for key, part in found.items()}
            self._mined.append(
                (batch.number, found, {c: (x.cpu(), y.cpu()) for c, (x, y) in leaves.items()})
            )
        return {}

    @torch.no_grad()
    def end_round(self, ranks: Ranks, optimisers: list[Any]) -> dict[str, Any]:
        """Pool what all ranks mined, and solve each task that has new constraints."""
        new, near = defaultdict(list), defaultdict(list)
        for _, found, leaves in sorted(
            (m for own in ranks.gather(self._mined) for m in own), key=lambda m: m[0]
        ):
            for key, part in found.items():
                new[key].append(part)
            for label, pair in leaves.items():
                near[label].append(pair)
        self._mined = []
        violations = sum(int((~part.positive).sum()) for parts in new.values() for part in parts)
        ranking, device = self._ranking, self._ranking.box_limits.device
        for label, pairs in near.items():
            x, offsets = (torch.cat(part).to(device) for part in zip(*pairs, strict=True))
            ranking.refiners[label] = fit_refiner(x, offsets)
        solved = {}
        for turn, key in enumerate(sorted(new)):
            old = [self._constraints[key]] if key in self._constraints else []
            self._constraints[key] = Constraints.join(old + new.pop(key))
            if turn % ranks.count == ranks.own and self._constraints[key].positive.any():
                problem = self._constraints[key].to(device)
                ranking.states.pop(key, None)  # it may be large
                state = ranking.ranker.fit(problem.x, problem.margins(self.settings), problem.dual)
                solved[key] = {name: value.cpu() for name, value in state.items()}
        for key, state in (item for own in ranks.gather(solved) for item in own.items()):
            if (dual := state.pop("dual", None)) is not None:
                self._constraints[key].dual = dual
                self._constraints[key] = self._constraints[key][
                    self._constraints[key].positive | (dual != 0)
                ]
            ranking.states[key] = {name: value.to(device) for name, value in state.items()}
        optimisers[0].step()
        kept = sum(len(part.x) for part in self._constraints.values())
        return {"violations": float(violations), "constraints": float(kept)}

    def state(self) -> dict[str, Any]:
        return {"constraints": {key: vars(part) for key, part in self._constraints.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        saved = state["constraints"]
        self._constraints = {key: Constraints(**part).to("cpu") for key, part in saved.items()}
