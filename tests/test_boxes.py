"""Box operations, against torchvision's and by hand."""

import pytest
import torch
from torchvision import ops

from brgpu import boxes


def random_boxes(*shape, device="cpu", extent=100):
    corners = extent * torch.rand(*shape, 2, dtype=torch.float64, device=device)
    return torch.cat([corners, corners + 1 + 50 * torch.rand_like(corners)], -1)


@pytest.mark.parametrize("count", [0, 7])
def test_conversions_areas_and_clipping(device, count):
    xyxy = random_boxes(count, device=device) - 20
    cxcywh = ops.box_convert(xyxy, "xyxy", "cxcywh")
    torch.testing.assert_close(boxes.xyxy_to_cxcywh(xyxy), cxcywh)
    torch.testing.assert_close(boxes.cxcywh_to_xyxy(cxcywh), xyxy)
    torch.testing.assert_close(boxes.box_area(xyxy), ops.box_area(xyxy))
    clipped = boxes.clip_boxes(xyxy, xyxy.new_tensor([70, 40]))
    assert torch.equal(clipped, ops.clip_boxes_to_image(xyxy, (40, 70)))


@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0), (40, 30)])
def test_iou_of_all_pairs_in_a_batch(device, n, m):
    a = random_boxes(2, n, device=device)
    b = random_boxes(2, m, device=device)
    expected = torch.stack([ops.box_iou(*pair) for pair in zip(a, b, strict=True)])
    torch.testing.assert_close(boxes.box_iou(a, b), expected)


def test_paired_iou_and_its_gradient():
    a = random_boxes(9, extent=10).requires_grad_()
    b = random_boxes(9, extent=10)
    torch.testing.assert_close(boxes.paired_box_iou(a, b), ops.box_iou(a, b).diagonal())
    assert torch.autograd.gradcheck(boxes.paired_box_iou, (a, b))


def test_overlaps_by_hand():
    square_strip_point = torch.tensor([[0.0, 0, 4, 4], [2, 0, 6, 1], [1, 1, 1, 1]])
    ioa = boxes.box_ioa(square_strip_point, square_strip_point)
    assert ioa.tolist() == [[1, 0.125, 0], [0.5, 1, 0], [0, 0, 0]]
    assert boxes.box_iou(square_strip_point, square_strip_point)[2].tolist() == [0, 0, 0]


@pytest.mark.parametrize("count", [0, 1, 256, 257, 2000])
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.7])
def test_nms_with_and_without_groups(device, count, threshold):
    xyxy = random_boxes(count, device=device)
    scores = torch.rand_like(xyxy[:, 0])
    assert torch.equal(boxes.nms(xyxy, scores, threshold), ops.nms(xyxy, scores, threshold))
    for kinds in (3, 50):
        groups = torch.randint(kinds, (count,), device=device)
        expected = ops.batched_nms(xyxy, scores, groups, threshold)
        assert torch.equal(boxes.nms(xyxy, scores, threshold, groups), expected)


def test_nms_keeps_the_earlier_of_a_tie_and_a_box_at_the_threshold():
    xyxy = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 2, 1]])
    assert boxes.nms(xyxy, torch.ones(3), 0.5).tolist() == [0, 2]


def test_a_suppressed_box_suppresses_no_other():
    """In a chain in which each box overlaps only its neighbours, every second one is kept."""
    chain = torch.tensor([[x, 0.0, x + 2, 1] for x in range(301)])
    assert boxes.nms(chain, -chain[:, 0], 0.2).tolist() == list(range(0, 301, 2))


def test_nms_mask_passes_over_padding():
    conflicts = torch.ones(2, 3, 3, dtype=torch.bool)
    candidates = torch.tensor([[True, True, True], [False, True, True]])
    assert boxes.nms_mask(conflicts, candidates).int().tolist() == [[1, 0, 0], [0, 1, 0]]
