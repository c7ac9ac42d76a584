"""Our image networks, against those of `transformers`."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import brgpu
from brgpu.detection import tokens
from brgpu.encoding.registry import make_encoder
from brgpu.features.families import FAMILIES
from brgpu.features.hub import fetch
from brgpu.features.pretrained import Model
from brgpu.features.vision import Vision
from brgpu.images.load import load_image
from tests.helpers import save_network


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Siglip", {}),
        ("Siglip", {"hidden_size": 48}),
        ("Dinov2", {}),
        ("Dinov2", {"use_swiglu_ffn": True}),
        ("Dinov2WithRegisters", {}),
    ],
)
def test_every_family(family, options, tmp_path, device):
    folder, theirs = save_network(tmp_path, family, **options)
    ours, theirs = Vision(folder, device), getattr(theirs, "vision_model", theirs)
    for size in [(70, 70)] if family == "Siglip" else [(70, 70), (42, 126)]:
        images = torch.randint(256, (2, 3, *size), dtype=torch.uint8)
        expected = theirs(
            pixel_values=(images / 255 - torch.tensor([[[0.5]], [[0.4]], [[0.3]]])) / 0.2
        )
        grid = ours.tokens(images.to(device)).float().cpu()
        assert grid.shape[1:3] == (size[0] // 14, size[1] // 14)
        patches = expected.last_hidden_state[:, -grid.shape[1:3].numel() :]
        assert F.cosine_similarity(grid.flatten(1, 2), patches, dim=2).min() > 0.998
        pooled = ours.pooled(images.to(device)).cpu()
        assert F.cosine_similarity(pooled, expected.pooler_output).min() > 0.998


def test_a_further_family_is_one_entry(tmp_path, monkeypatch):
    vit = replace(
        FAMILIES["dinov2"],
        prefix="vit",
        norms=("layernorm_before", "layernorm_after"),
        mlp=("intermediate.dense", "output.dense"),
    )
    monkeypatch.setitem(FAMILIES, "vit", vit)
    folder, theirs = save_network(tmp_path, "ViT", intermediate_size=256)
    images = torch.randint(256, (2, 3, 70, 70), dtype=torch.uint8)
    expected = theirs((images / 255 - torch.tensor([[[0.5]], [[0.4]], [[0.3]]])) / 0.2)
    ours = make_encoder(folder, [], torch.device("cpu"))(images)
    assert F.cosine_similarity(ours, expected.last_hidden_state[:, 0]).min() > 0.998


def test_real_dinov2_tokens(data):
    from transformers import AutoModel

    folder = fetch("facebook/dinov2-small")
    images = load_image(
        data
        / "voc-mini/JPEGImages"
        / min(p.name for p in (data / "voc-mini/JPEGImages").iterdir()),
        lambda _: (224, 168),
    ).pixels[None]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = AutoModel.from_pretrained(folder)((images / 255 - mean) / std).last_hidden_state
    ours = Vision(folder, torch.device("cpu")).tokens(images).flatten(1, 2)
    assert F.cosine_similarity(ours, expected[:, 1:], dim=2).mean() > 0.995


def test_tiles_put_each_token_in_its_place(tiny_dinov2, monkeypatch):
    features = tokens.Tokens(Model.find(tiny_dinov2, torch.device("cpu")), 448)
    images = torch.randint(256, (1, 3, 14 * 23, 14 * 31), dtype=torch.uint8)
    whole = features.grid(images).float()
    monkeypatch.setattr(tokens, "_WHOLE", 400)
    monkeypatch.setattr(tokens, "_TILE", 12)
    tiled = features.grid(images).float()
    assert not torch.equal(tiled, whole)
    assert F.cosine_similarity(tiled, whole, dim=3).min() > 0.95


@pytest.mark.parametrize("size", [(1, 1), (500, 375), (20_000, 40), (30_000, 20_000)])
def test_any_shape_costs_about_the_same(tiny_dinov2, size):
    width, height = tokens.Tokens(Model.find(tiny_dinov2, torch.device("cpu")), 448).fit_size(size)
    assert 0.9 < width * height / 448**2 < 1.1


def test_missing_weights_are_named(tmp_path):
    folder, _ = save_network(tmp_path, "Dinov2")
    config = folder / "config.json"
    config.write_text(
        config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )
    with pytest.raises(brgpu.BrgpuError, match=r"lacks weights, such as encoder\.layer\.2"):
        Vision(folder, torch.device("cpu"))
