"""Properties of box sets, for every partition scheme, against sampled members."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from brgpu.boxes import cxcywh_to_xyxy
from brgpu.detection.overlap import max_overlap, min_overlap, union_box
from brgpu.detection.partition import SCHEMES, make_partition, make_space
from brgpu.detection.training.svm.constraints import descend

partitions = st.builds(make_partition, st.sampled_from(SCHEMES), st.just(0.3), st.booleans())
spaces = st.builds(
    lambda *v: make_space(torch.tensor([v[:2]]), torch.tensor([v[2:]])).double(),
    st.floats(16, 500),
    st.floats(16, 500),
    st.floats(8, 60),
    st.floats(0.1, 1),
    st.floats(1, 8),
)
paths = st.lists(st.integers(0, 3), max_size=8)


def reach(partition, space, path):
    sets = partition.root(space)
    for turn in path:
        children, real = partition.split(sets, space)
        if real.any():
            sets = children[real][turn % int(real.sum())][None]
    return sets


def members(sets, count=400):
    """Random points, a third of whose coordinates are on the faces."""
    share = (
        1.5 * torch.rand(count, 4, generator=torch.Generator().manual_seed(0)).double() - 0.25
    ).clamp(0, 1)
    return sets[:, :4].lerp(sets[:, 4:], share)


def is_legal(boxes, space, slack=0.0):
    width, height, least, thin, wide = space[0]
    w, h = (boxes[:, 2:] - boxes[:, :2]).T
    inside = (
        (boxes[:, :2].amin(1) >= -slack)
        & (boxes[:, 2] <= width + slack)
        & (boxes[:, 3] <= height + slack)
    )
    return (
        inside
        & (torch.minimum(w, h) >= least - slack)
        & (w / h >= thin - slack)
        & (w / h <= wide + slack)
    )


@given(partitions, spaces, paths)
def test_children_cover_their_parent_and_stay_in_it(partition, space, path):
    sets = reach(partition, space, path)
    children, real = partition.split(sets, space)
    points = members(sets)
    points = points[is_legal(partition.box(points), space)]
    assert partition.contains(children[real], points[:, None]).any(1).all()
    assert partition.contains(sets, children[real].view(-1, 4)).all()


@given(partitions, spaces, paths)
def test_shrinkage_loses_no_legal_box(partition, space, path):
    loose = reach(partition, space, path)
    loose += 0.1 * (loose[:, 4:] - loose[:, :4]).tile(2) * torch.tensor([-1, -1, 0, 0, 1, 1, 1, 1])
    points = members(loose)
    assert partition.contains(
        partition.shrink(loose, space), points[is_legal(partition.box(points), space)]
    ).all()


boxes = st.builds(
    lambda *v: cxcywh_to_xyxy(torch.tensor([v]).double()),
    *[st.floats(0, 400)] * 2,
    *[st.floats(2, 400)] * 2,
)


@given(partitions, spaces, paths, boxes)
def test_overlaps_and_the_union_box_bound_the_members(partition, space, path, box):
    sets = reach(partition, space, path)
    hull, inside = partition.hull(sets), partition.box(members(sets))
    overlaps, cover = box_iou(inside, box), union_box(hull)
    assert (
        min_overlap(hull, box) - 1e-6
        <= overlaps.min()
        <= overlaps.max()
        <= max_overlap(hull, box) + 1e-6
    )
    assert (inside[:, :2] >= cover[:, :2] - 1e-2).all() and (
        inside[:, 2:] <= cover[:, 2:] + 1e-2
    ).all()


def test_overlaps_are_exact_on_a_grid(device):
    for _ in range(40):  # on whole numbers, the extremes lie on the grid
        low, box = torch.randint(4, 24, (2, 4)).double()
        high = low + torch.randint(0, 11, (4,))
        overlaps = box_iou(
            cxcywh_to_xyxy(torch.cartesian_prod(*map(torch.arange, low, high + 1))),
            cxcywh_to_xyxy(box[None]),
        )
        pair = torch.cat([low, high]).to(device), cxcywh_to_xyxy(box).to(device)
        assert [float(min_overlap(*pair)), float(max_overlap(*pair))] == pytest.approx(
            list(map(float, overlaps.aminmax()))
        )


@given(partitions, spaces, boxes)
def test_every_true_box_has_a_path_to_one_leaf(partition, space, box):
    space, point = space.float(), partition.nearest_legal(box.float(), space.float())
    assert is_legal(partition.box(point), space, slack=0.01).all()
    _, sets, leaf, on_path = descend(partition, point, space)
    assert (leaf & on_path).sum() == 1
    assert partition.contains(sets[on_path], point).all()
