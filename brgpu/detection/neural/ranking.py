"""The trained neural ranker, as a detector uses it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from brgpu.detection.neural.evidence import Evidence, gather_evidence
from brgpu.detection.neural.network import Network
from brgpu.detection.neural.scene import Scene
from brgpu.detection.partition import make_space
from brgpu.detection.search import Leaves, SearchProblem
from brgpu.detection.settings import Settings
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


@dataclass
class NeuralRanking:
    """All that a neural detector learns. A lane is an image, with all its classes."""

    settings: Settings
    network: Network
    box_limits: Tensor  #: (3,): smallest side, least and greatest aspect
    calibration: Tensor  #: (2,): a score is sigmoid(a logit + b)
    own = None, None  #: no part is the user's own

    @property
    def images_per_batch(self) -> int:
        """How many images to search together."""
        return min(
            256, max(1, scratch_bytes(self.box_limits.device) // (5 * self.settings.resolution**2))
        )

    def spaces(self, sizes: Tensor) -> Tensor:
        """The (N, 5) search spaces in images of (N, 2) sizes."""
        return make_space(sizes, self.box_limits.expand(len(sizes), 3))

    @torch.no_grad()
    def scene(self, maps: list[Tensor]) -> Scene:
        """Run the dense pass on (D, H, W) maps, unpadded, so that none depends on its batch."""
        sizes = Tokens.step * self.box_limits.new_tensor([m.shape[:0:-1] for m in maps])
        rows, columns = (max(m.shape[axis] for m in maps) for axis in (1, 2))

        def work(batch: list[Tensor]) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
            dense = self.network.dense(torch.stack([m.permute(1, 2, 0) for m in batch]))
            height, width = batch[0].shape[1:]
            found = gather_evidence(
                dense, Tokens.step * sizes.new_tensor([width, height]), _MOST_VOTES
            )
            if (dense.logits > -1).sum((1, 2)).max() > _MOST_VOTES:
                log.warning("An image is too crowded to find all its objects; cut it into parts.")
            for i, own in enumerate(
                F.pad(dense.pooled, (0, 0, 0, columns - width, 0, rows - height))
            ):
                yield own, {name: values[i] for name, values in vars(found).items()}

        pooled, votes = zip(*by_shape(work, maps, 40, sizes.device), strict=True)
        evidence = {
            name: pad_sequence(
                [own[name] for own in votes], True, -torch.inf if name == "logits" else 0
            )
            for name in votes[0]
        }
        return Scene(
            self.network,
            self.settings.partition,
            torch.stack(pooled),
            Evidence(**evidence),
            self.spaces(sizes),
        )

    def search_problem(self, maps: list[Tensor]) -> SearchProblem:
        """Prepare to search these maps."""
        scene, (slope, shift) = self.scene(maps), self.calibration

        def score(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
            verdict = scene.judge(lanes, sets, leaf)
            share = torch.where(verdict.voted.any(1, keepdim=True), _TRUST, 1.0)
            return (slope * verdict.prior.lerp(verdict.logits, share) + shift).sigmoid()

        def name(leaves: Leaves) -> tuple[Tensor, Tensor]:
            every = torch.ones_like(leaves.lanes, dtype=torch.bool)
            return leaves.columns, scene.judge(leaves.lanes, leaves.sets, every).boxes

        return SearchProblem(
            torch.arange(len(maps), device=slope.device), scene.spaces, score, name
        )

    def bundle(self) -> Bundle:
        """Its tensors. The settings are stored by its owner."""
        bundle = Bundle({}, {"box_limits": self.box_limits, "calibration": self.calibration})
        weights = self.network.state_dict()
        bundle.put("network", Bundle({}, {k: v.bfloat16() for k, v in weights.items()}))
        return bundle

    @classmethod
    def from_bundle(cls, bundle: Bundle, settings: Settings) -> "NeuralRanking":
        """Restore it."""
        weights, limits = bundle.part("network").tensors, bundle.tensors["box_limits"]
        with torch.device("meta"):
            network = Network(*weights["by_class.affinity.weight"].shape[::-1])
        try:
            network.load_state_dict({k: v.float() for k, v in weights.items()}, assign=True)
        except RuntimeError as error:
            raise BrgpuError("The detector's weights do not fit its network.") from error
        return cls(settings, network, limits, bundle.tensors["calibration"])
