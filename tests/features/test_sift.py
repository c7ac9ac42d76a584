import pytest
import torch
from skimage import data as samples

import brgpu
from brgpu.features.sift import to_grey
from brgpu.images.load import load_image


def agreement(image, vlfeat, device):
    descriptors, frames = brgpu.DenseSIFT()(image[None].to(device) / 255)
    theirs, their_frames = map(torch.tensor, vlfeat.phow(to_grey(image[None] / 255)[0, 0].numpy()))
    assert torch.equal(frames.cpu(), their_frames.float())
    ours = descriptors[0].cpu()
    either = ours.any(1) | theirs.any(1)  # one that only one side zeroed counts as 0
    return torch.cosine_similarity(ours[either], theirs[either]).mean()


def test_matches_vlfeat(vlfeat, device):
    assert agreement(load_image(samples.chelsea()).pixels[:, :201, :263], vlfeat, device) > 0.9995


def test_matches_vlfeat_on_voc(vlfeat, data):
    paths = sorted((data / "voc-mini/JPEGImages").iterdir())[:6]
    assert sum(agreement(load_image(path).pixels, vlfeat, "cpu") for path in paths) / 6 > 0.999


def test_a_ramp_votes_for_its_own_angle(device):
    ramp = torch.linspace(0, 1, 40, device=device).expand(1, 1, 40, 40)
    for image, angle in ((ramp, 0), (ramp.mT, 2), (1 - ramp, 4)):
        descriptors = brgpu.DenseSIFT([4])(image)[0].view(-1, 16, 8)
        assert descriptors[:, :, angle].square().sum(1).min() > 0.999


def test_a_batch_equals_its_images_and_colour_its_channels(device):
    images, sift = torch.rand(3, 3, 40, 45, device=device), brgpu.DenseSIFT()
    torch.testing.assert_close(sift(images)[0][1], sift(images[1:2])[0][0], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        brgpu.DenseSIFT(colour=True)(images)[0][..., 128:256],
        sift(images[:, 1:2])[0],
        atol=1e-4,
        rtol=0,
    )


def test_blank_tiny_and_misshapen_images(device):
    sift = brgpu.DenseSIFT()
    assert not sift(torch.ones(1, 3, 50, 50, device=device))[0].any()
    assert [tuple(v.shape) for v in sift(torch.rand(2, 1, 8, 50, device=device))] == [
        (2, 0, 128),
        (0, 3),
    ]
    with pytest.raises(brgpu.BrgpuError, match="shape"):
        sift(torch.rand(3, 50, 50))
