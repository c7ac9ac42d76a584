"""SigLIP and DINOv2, with their real weights."""

import json
import socket
from pathlib import Path

import pytest
import torch
from PIL import Image

import brgpu
from brgpu.encoding.registry import make_encoder
from brgpu.features.hub import fetch
from brgpu.features.pretrained import MODELS


@pytest.fixture(scope="module")
def siglip(data, scenes, tmp_path_factory):
    return brgpu.Index.build(scenes.images[:15], tmp_path_factory.mktemp("siglip"), device="cpu")


@pytest.mark.parametrize("name", ["siglip", "siglip2"])
def test_vectors_are_those_of_transformers(data, scenes, name, tmp_path):
    from transformers import AutoModel, AutoProcessor

    siglip = brgpu.Index.build(scenes.images[:1], tmp_path, encoder=name, device="cpu")
    model, processor = (
        kind.from_pretrained(fetch(MODELS[name])) for kind in (AutoModel, AutoProcessor)
    )
    with torch.no_grad():
        theirs = model(
            **processor(
                text=["a cup", "a much longer text about a cat"],
                images=Image.open(scenes.images[0]),
                padding="max_length",
                return_tensors="pt",
            )
        )
    assert siglip.vectors(0)[0] @ theirs.image_embeds[0] > 0.996  # in 8 bits, on some CPUs
    assert siglip.encoder.encode_text("a cup") @ theirs.text_embeds[0] > 0.9999


def test_words_find_things_offline_in_any_case(siglip, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
    index = brgpu.Index.open(siglip.path, device="cpu")
    for word in ("cat", "astronaut", "cup"):
        assert word in Path(index.search(word)[0]).name
    assert index.search("  CAT ") == index.search("cat")
    assert "vision" not in vars(index.encoder.model)


def test_a_long_text_is_cut_with_a_notice(siglip, caplog):
    assert siglip.search("cat " * 100) == siglip.search("cat " * 200)
    assert "cut to its first 64 tokens" in caplog.text


def test_words_examples_and_marks_mix(siglip, unseen):
    concept = siglip.learn(
        "animal",
        [
            brgpu.Crop(i, b[0])
            for i, b, n in zip(unseen.images, unseen.boxes, unseen.labels, strict=True)
            if n == ["cat"]
        ][:2],
    )
    first = siglip.search(concept)[0]
    assert "cat" in Path(first).name
    assert siglip.search(siglip.refine(concept, wrong=first))[0].id != first.id


def test_a_model_folder_is_the_same_encoder_until_it_changes(data, photos, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for file in fetch(MODELS["dinov2"]).iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    named, local = (
        brgpu.Index.build(photos, tmp_path / str(i), encoder=e)
        for i, e in enumerate(("dinov2", folder))
    )
    assert Path(local.search(named.learn(positives=photos / "c.jpg"))[0]).name == "c.jpg"
    with pytest.raises(brgpu.BrgpuError, match="cannot read words"):
        local.search("cat")
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0, 0, 0]}))
    with pytest.raises(brgpu.BrgpuError, match="its mean changed"):
        brgpu.Index.open(local.path).learn(positives=torch.rand(3, 9, 9))


def test_the_first_use_announces_the_download(tmp_path, monkeypatch, caplog):
    hub = pytest.importorskip("huggingface_hub")

    def download(model, dry_run=False, **_):
        if not dry_run:
            raise OSError("offline")
        return [type("File", (), {"file_size": 813e6, "will_download": True})]

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(brgpu.BrgpuError, match=r"Cannot download.*offline.*bow"):
        make_encoder("some/model", [], torch.device("cpu"))
    assert "some/model from huggingface.co, once: 813 MB" in caplog.text
