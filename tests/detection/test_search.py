import heapq
import math

import pytest
import torch

from brgpu.detection.overlap import max_overlap, min_overlap
from brgpu.detection.partition import SCHEMES, make_partition, make_space
from brgpu.detection.search import Limits, search, slide

SPACES = make_space(
    torch.tensor([[500.0, 375], [200, 300], [40, 40]]), torch.tensor([[50, 0.4, 2.5]] * 3)
)
OBJECTS = torch.tensor([[20.0, 30, 120, 140], [100, 150, 190, 290], [300, 50, 480, 200]])


def ranker(partition, noise):
    """The bound itself, plus noise, in steps so coarse that scores tie."""

    def score(lanes, sets, leaf):
        bound = max_overlap(partition.hull(sets)[:, None], OBJECTS.to(sets.device)).amax(1)
        return ((bound + noise * torch.sin(sets.sum(1).round() + lanes)) * 32).round() / 32

    return score


def algorithm_1(partition, space, lane, score, limits):
    found, calls, queue = [], 0, [(-math.inf, 0, False, partition.root(space))]
    while queue:
        negated, number, penalised, sets = heapq.heappop(queue)
        if -negated <= limits.stop:
            break
        if not penalised and any(
            min_overlap(partition.hull(sets), partition.middle_box(d)) > limits.overlap
            for d, *_ in found
        ):
            heapq.heappush(queue, (negated + limits.penalty, number, True, sets))
        elif number and partition.is_leaf(sets, space):
            found.append((sets, -negated, calls))
        elif calls + partition.branches <= limits.calls:
            children, real = partition.split(sets, space)
            for child in children[real].split(1):
                calls += 1
                heapq.heappush(queue, (-float(score(lane, child, None)), calls, False, child))
    return found, calls


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "limits",
    [Limits(120), Limits(300, stop=0.8, overlap=0.3), Limits(90, penalty=0.25)],
    ids=["budget", "threshold", "soft"],
)
def test_the_batched_search_is_algorithm_1(scheme, limits, device):
    partition, spaces = make_partition(scheme, 0.4), SPACES.to(device)
    score = ranker(partition, 0.1)
    leaves = search(partition, spaces, score, limits)
    assert len(leaves.lanes) > 2
    for lane, space in enumerate(spaces.split(1)):
        found, calls = algorithm_1(partition, space, lane, score, limits)
        own = leaves.lanes == lane
        assert leaves.calls[lane] == calls
        assert list(
            zip(leaves.scores[own].tolist(), leaves.found_after[own].tolist(), strict=True)
        ) == [f[1:] for f in found]
        torch.testing.assert_close(
            leaves.sets[own], torch.cat([spaces.new_zeros(0, 8), *(f[0] for f in found)])
        )


@pytest.mark.parametrize("width", [1, 3])
def test_a_perfect_ranker_finds_everything_in_a_fraction_of_the_windows(width, device):
    partition, space, seen = make_partition("quadruple", 0.3), SPACES[:1].to(device), []

    def score(*args):
        seen.append(len(args[0]))
        return ranker(partition, 0)(*args)

    limits = Limits(400, stop=0.95, overlap=0.3, width=width)
    ours = search(partition, space, score, limits)
    assert ours.calls[0] == sum(seen)
    assert max(seen) == 4 * width
    windows = slide(partition, space, score, limits)
    assert 20 * ours.calls[0] < windows.calls[0]
    for leaves in (ours, windows):
        assert max_overlap(leaves.sets[:, None], OBJECTS.to(device)).amax(0).min() > 0.95
        assert len(leaves.sets) <= 4
