"""The trained neural ranker, as a detector uses it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from brgpu.detection.neural.evidence import Evidence, gather_evidence
from brgpu.detection.neural.network import Network
from brgpu.detection.neural.scorer import SetScorer
from brgpu.detection.neural.settings import NeuralSettings
from brgpu.detection.partition import make_space
from brgpu.detection.ranking import CustomParts, Ranking
from brgpu.detection.search import Leaves, SearchProblem
from brgpu.detection.tokens import Tokens
from brgpu.errors import BrgpuError
from brgpu.features.batches import by_shape
from brgpu.kernels.runtime import scratch_bytes
from brgpu.storage.bundle import Bundle

# The share of the network's change to a vote that is taken. It learnt on votes that the dense pass
# had been trained to get right, so it overrates them. Chosen on VOC 2007 val.
_TRUST = 0.4
_MOST_VOTES = 6000  # in one image: some 700 objects

log = logging.getLogger("brgpu")


class _DensePass(NamedTuple):
    """The dense pass on one image: its (H, W, C) pooled features, and the fields of its votes."""

    pooled: Tensor
    votes: dict[str, Tensor]


@dataclass
class NeuralRanking(Ranking[NeuralSettings]):
    """All that a neural detector learns. One search looks for all classes in an image.

    Attributes:
        network: The dense pass, and the scorer of sets.
        calibration: (2,) a and b; a score is sigmoid(a logit + b).
    """

    network: Network
    calibration: Tensor

    @property
    def images_per_batch(self) -> int:
        affordable = scratch_bytes(self.device) // (5 * self.settings.resolution**2)
        return min(256, max(1, affordable))

    def spaces(self, sizes: Tensor) -> Tensor:
        """Return the (N, 5) search spaces in images of (N, 2) sizes."""
        return make_space(sizes, self.box_limits.expand(len(sizes), 3))

    @torch.no_grad()
    def scorer(self, maps: list[Tensor]) -> SetScorer:
        """Run the dense pass on (D, H, W) maps, unpadded, so that none depends on its batch."""
        sizes = Tokens.step * self.box_limits.new_tensor([m.shape[:0:-1] for m in maps])
        rows = max(m.shape[1] for m in maps)
        columns = max(m.shape[2] for m in maps)

        def work(batch: list[Tensor]) -> Iterator[_DensePass]:
            dense = self.network.dense(torch.stack([m.permute(1, 2, 0) for m in batch]))
            height, width = batch[0].shape[1:]
            found = gather_evidence(
                dense, Tokens.step * sizes.new_tensor([width, height]), _MOST_VOTES
            )
            if (dense.logits > -1).sum((1, 2)).max() > _MOST_VOTES:
                log.warning("An image is too crowded to find all its objects; cut it into parts.")
            padded = F.pad(dense.pooled, (0, 0, 0, columns - width, 0, rows - height))
            for i, pooled in enumerate(padded):
                yield _DensePass(pooled, {name: values[i] for name, values in vars(found).items()})

        passes = by_shape(work, maps, 40, sizes.device)
        evidence = {
            name: pad_sequence(
                [one.votes[name] for one in passes],
                batch_first=True,
                padding_value=-torch.inf if name == "logits" else 0,
            )
            for name in passes[0].votes
        }
        return SetScorer(
            self.network,
            self.settings.partition,
            torch.stack([one.pooled for one in passes]),
            Evidence(**evidence),
            self.spaces(sizes),
        )

    def search_problem(self, maps: list[Tensor]) -> SearchProblem:
        scorer = self.scorer(maps)
        slope, shift = self.calibration

        def score(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
            scored = scorer.score(lanes, sets, leaf)
            share = torch.where(scored.voted.any(1, keepdim=True), _TRUST, 1.0)
            return (slope * scored.prior.lerp(scored.logits, share) + shift).sigmoid()

        def name(leaves: Leaves) -> tuple[Tensor, Tensor]:
            every = torch.ones_like(leaves.lanes, dtype=torch.bool)
            return leaves.columns, scorer.score(leaves.lanes, leaves.sets, every).boxes

        return SearchProblem(
            torch.arange(len(maps), device=slope.device), scorer.spaces, score, name
        )

    def bundle(self) -> Bundle:
        bundle = Bundle({}, {"box_limits": self.box_limits, "calibration": self.calibration})
        weights = self.network.state_dict()
        bundle.put("network", Bundle({}, {k: v.bfloat16() for k, v in weights.items()}))
        return bundle

    @classmethod
    def from_bundle(
        cls, bundle: Bundle, settings: NeuralSettings, custom_parts: CustomParts
    ) -> Self:
        weights = bundle.part("network").tensors
        classes, dim = weights["by_class.affinity.weight"].shape
        with torch.device("meta"):
            network = Network(dim, classes)
        try:
            network.load_state_dict({k: v.float() for k, v in weights.items()}, assign=True)
        except RuntimeError as error:
            raise BrgpuError("The detector's weights do not fit its network.") from error
        return cls(settings, bundle.tensors["box_limits"], network, bundle.tensors["calibration"])
