"""The transformer's two ops, against float64."""

import pytest
import torch
import torch.nn.functional as F

from brgpu.kernels.attention import attention
from brgpu.kernels.linear import Linear


def error(ours, exact):
    return float(((ours.cpu().double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 128, 64), (247, 384, 192), (7, 50, 9)])
@pytest.mark.parametrize("extras", ["", "norm gelu", "onto"])
def test_linear(device, rows, inputs, outputs, extras):
    x, weight = 3 * torch.randn(2, rows, inputs) + 1, torch.randn(outputs, inputs) / inputs**0.5
    bias, scale, shift = torch.randn(outputs), torch.rand(inputs) + 0.5, torch.randn(inputs)
    onto, exact = torch.randn(2, rows, outputs), x.double()
    if "norm" in extras:
        exact = exact - exact.mean(2, keepdim=True)
        exact = exact / (exact.square().mean(2, keepdim=True) + 1e-6).sqrt() * scale + shift
    exact = exact @ weight.double().T + bias
    if "gelu" in extras:
        exact = exact * (1 + (exact / 2**0.5).erf()) / 2
    exact = exact + onto if "onto" in extras else exact
    norm = (scale.to(device), shift.to(device), 1e-6) if "norm" in extras else None
    layer = Linear(weight.to(device), bias.to(device), norm, "none" if "gelu" in extras else None)
    assert error(layer(x.to(device), onto.to(device) if "onto" in extras else None), exact) < 0.03


def test_an_outlier_or_a_constant_row_spoils_nothing_else():
    x, weight = torch.randn(3, 1024), torch.randn(64, 1024)
    x[0, 5], x[1], weight[:, :128] = 500, 7, 0
    layer = Linear(weight, torch.zeros(64))
    assert error(layer(x), x.double() @ weight.double().T) < 0.03
    torch.testing.assert_close(layer(x[2:]), layer(x)[2:], rtol=0.01, atol=0.01)


@pytest.mark.parametrize(("tokens", "depth"), [(1, 64), (65, 64), (198, 64), (9, 24)])
@pytest.mark.parametrize("sharpness", [1, 4])
def test_attention(device, tokens, depth, sharpness):
    qkv = torch.randn(2, tokens, 3, 3, depth)
    qkv[:, :, 0] *= sharpness
    q, k, v = qkv.double().permute(2, 0, 3, 1, 4)
    exact = (F.softmax(q @ k.mT / depth**0.5, 3) @ v).transpose(1, 2).flatten(2)
    assert error(attention(qkv.to(device)), exact) < 0.03
