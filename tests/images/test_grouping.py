"""Grouping by sorts gives what comparing every pair would."""

from itertools import combinations

import numpy as np
import pytest

from brgpu.images import grouping
from brgpu.images.grouping import NO_MOMENT, Comparison, choose_leaders, link


def packed(bits):
    return np.packbits(bits, axis=1).view(np.uint64)


def on_lines(seed, dated):
    """Items along eight lines that have signs of their own. Those within 1 are copies."""
    chance = np.random.default_rng(seed)
    count = int(chance.integers(2, 40))
    lines = chance.integers(0, 8, count)
    places = (100 * lines + chance.uniform(0, 4, count)).astype(np.float32)
    bits = (chance.random((8, 192)) < 0.5)[lines] ^ (chance.random((count, 192)) < 0.03)
    moments = chance.choice([NO_MOMENT, NO_MOMENT, 1, 2] if dated else [NO_MOMENT], count)

    def distance(a, b):
        gaps = np.abs(places[a] - places[b])
        two_moments = (moments[a] > 0) & (moments[b] > 0) & (moments[a] != moments[b])
        return np.where((gaps <= 1) & ~two_moments, gaps, np.inf)

    return Comparison([packed(bits)], distance, moments)


@pytest.mark.parametrize("seed", range(30))
def test_linked_groups_are_the_connected_components(seed):
    comparison = on_lines(seed, dated=seed % 2)
    expected = list(range(len(comparison.moments)))
    for a, b in combinations(range(len(expected)), 2):
        if comparison.distance(a, b) < np.inf:
            low, high = sorted([expected[a], expected[b]])
            expected = [low if group == high else group for group in expected]
    assert link(comparison).tolist() == expected


@pytest.mark.parametrize("seed", range(30))
def test_each_item_goes_to_the_nearest_earlier_leader(seed):
    comparison = on_lines(seed, dated=False)
    count = len(comparison.moments)
    items = np.flatnonzero(np.random.default_rng(seed).random(count) < 0.8)
    expected = list(range(count))
    leaders = []
    for item in items:
        near = [(comparison.distance(leader, item), leader) for leader in leaders]
        if near and min(near)[0] < np.inf:
            expected[item] = min(near)[1]
        else:
            leaders.append(item)
    assert choose_leaders(comparison, link(comparison), items).tolist() == expected


@pytest.mark.parametrize("seed", range(30))
def test_no_group_holds_two_moments_or_a_stranger_to_its_leader(seed):
    comparison = on_lines(seed, dated=True)
    items = np.arange(len(comparison.moments))
    leaders = choose_leaders(comparison, link(comparison), items)
    assert (leaders <= items).all() and (leaders[leaders] == leaders).all()
    assert np.isfinite(comparison.distance(leaders, items)).all()
    for leader in leaders:
        assert len(set(comparison.moments[leaders == leader]) - {NO_MOMENT}) <= 1


def counted(signs, are_copies, moments):
    """A comparison, and a list of how many pairs each call gave it."""
    calls = []

    def distance(a, b):
        calls.append(len(a))
        return np.where(are_copies(a, b), 0, np.inf)

    return Comparison([signs], distance, moments), calls


def test_copies_are_found_among_lookalikes_in_a_linear_number_of_comparisons(monkeypatch):
    monkeypatch.setattr(grouping, "_SPARE_SHARED", 0)
    chance = np.random.default_rng(0)
    views = chance.random((2000, 192)) < 0.1  # any two differ in about 35 signs
    copies = views[:200] ^ (chance.random((200, 192)) < 0.01)
    signs = packed(np.concatenate([views, copies]))
    comparison, calls = counted(signs, lambda a, b: abs(a - b) == 2000, np.full(2200, NO_MOMENT))
    assert link(comparison).tolist() == [*range(2000), *range(200)]
    assert sum(calls) <= 3 * 2200


def test_a_copy_with_its_date_is_found_among_frames_with_the_same_signs():
    moments = np.arange(2000) % 1000
    comparison, calls = counted(np.zeros((2000, 3), np.uint64), lambda a, b: a >= 0, moments)
    assert link(comparison).tolist() == moments.tolist()
    assert sum(calls) == 1000


def test_an_endless_chain_is_split_in_a_linear_number_of_comparisons(monkeypatch):
    monkeypatch.setattr(grouping, "_SPARE_SHARED", 0)
    items = np.arange(3000)
    signs = np.zeros((3000, 3), np.uint64)
    comparison, calls = counted(signs, lambda a, b: abs(a - b) <= 1, np.full(3000, NO_MOMENT))
    leaders = choose_leaders(comparison, np.zeros(3000, int), items)
    assert leaders[:4].tolist() == [0, 0, 2, 2] and (items - leaders <= 1).all()
    assert sum(calls) <= 3 * 3000
