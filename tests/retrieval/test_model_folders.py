"""Models in folders: image-text models that `transformers` runs, and folders that move."""

import json
import shutil
from string import ascii_lowercase

import pytest
import torch
from PIL import Image

import brgpu
from brgpu.features.image_text import loading_size
from tests.helpers import save_network


def save_clip(folder, seed=0):
    import transformers

    torch.manual_seed(seed)
    letters = [*ascii_lowercase, *(f"{letter}</w>" for letter in ascii_lowercase)]
    vocabulary = {
        token: i for i, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])
    }
    sizes = {"hidden_size": 32, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "max_position_embeddings": 16}
    config = transformers.CLIPConfig(
        vision_config=sizes | {"image_size": 48, "patch_size": 8},
        text_config=sizes | text,
        projection_dim=20,
    )
    model = transformers.CLIPModel(config).eval()
    processor = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=48),
        transformers.CLIPTokenizer(vocab=vocabulary, merges=[]),
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_clip_gives_the_vectors_of_transformers_and_reopens_by_itself(photos, tmp_path, device):
    model, processor = save_clip(tmp_path / "clip")
    images = [Image.open(path) for path in sorted(photos.iterdir())]
    images.append(images[0].resize((90, 400)))
    with torch.no_grad():
        inputs = processor(text=["a cat", "cup"], images=images, padding=True, return_tensors="pt")
        theirs = model(**inputs)
    brgpu.Index.build(photos, tmp_path / "index", encoder=tmp_path / "clip", device=device)

    index = brgpu.Index.open(tmp_path / "index", device=device)
    ours = torch.cat([index.vectors(range(6)), index.vectors(images[6])]).cpu()
    similarities = ours @ theirs.image_embeds.T
    assert similarities.diagonal().min() > 0.999
    assert similarities.argmax(1).tolist() == list(range(7))
    for text, expected in zip(["a cat", "cup"], theirs.text_embeds, strict=True):
        assert index.encoder.text_vector(text).cpu() @ expected > 0.9999
    assert index.reads_text
    assert index.search("cat " * 50) == index.search("cat " * 99)


@pytest.mark.parametrize(
    ("wanted", "size", "expected"),
    [
        ({"shortest_edge": 224}, (500, 375), (298, 224)),
        (224, (375, 500), (224, 298)),
        ({"shortest_edge": 224}, (30_000, 1), (16 * 224, 224)),
        ({"height": 384, "width": 256}, (500, 375), (256, 384)),
        (None, (4000, 3000), (1024, 768)),
    ],
)
def test_images_are_loaded_at_the_processors_size(wanted, size, expected):
    assert loading_size({"size": wanted}, size) == expected


@pytest.mark.parametrize("save", [save_clip, lambda folder: save_network(folder, "Dinov2")])
def test_a_model_folder_can_move(save, photos, unseen, tmp_path):
    save(tmp_path / "old")
    path = brgpu.Index.build(photos, tmp_path / "index", encoder=tmp_path / "old").path
    query = Image.open(unseen.images[0])
    expected = brgpu.Index.open(path).vectors(query)
    new = shutil.move(tmp_path / "old", tmp_path / "new")

    assert brgpu.Index.open(path).info()["items"] == 6
    with pytest.raises(brgpu.BrgpuError, match=r"no model folder .*old\. Give its new place"):
        brgpu.Index.open(path).vectors(query)
    assert torch.equal(brgpu.Index.open(path, encoder=new).vectors(query), expected)
    assert brgpu.Index.build(unseen.images[1], path, encoder=new).report.added == 1
    assert torch.equal(brgpu.Index.open(path).vectors(query), expected)


def test_other_weights_or_settings_are_refused(photos, tmp_path):
    save_clip(tmp_path / "clip")
    save_clip(tmp_path / "other", seed=1)
    path = brgpu.Index.build(photos, tmp_path / "index", encoder=tmp_path / "clip").path
    with pytest.raises(brgpu.BrgpuError, match=r"holds clip \[\w+\] vectors, not clip \[\w+\]"):
        brgpu.Index.open(path, encoder=tmp_path / "other")
    config = tmp_path / "clip/config.json"
    edit_json(config, transformers_version="9.0")
    brgpu.Index.open(path).search("cat")
    edit_json(config, projection_dim=21)
    with pytest.raises(brgpu.BrgpuError, match="its config changed"):
        brgpu.Index.open(path).search("cat")


@pytest.mark.parametrize("family", ["clip", "own", "resnet"])
def test_a_models_own_code_is_never_run(family, photos, tmp_path):
    folder = tmp_path / "model"
    save_clip(folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    edit_json(folder / "config.json", model_type=family, auto_map=code)
    if family == "clip":
        brgpu.Index.build(photos, tmp_path / "index", encoder=folder).search("cat")
    else:
        with pytest.raises(brgpu.BrgpuError, match=f"a {family} model.*TorchEncoder"):
            brgpu.Index.build(photos, tmp_path / "index", encoder=folder)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_not_read(photos, tmp_path):
    save_clip(tmp_path / "clip")
    (tmp_path / "clip/model.safetensors").rename(tmp_path / "clip/pytorch_model.bin")
    with pytest.raises(brgpu.BrgpuError, match="lacks its safetensors weights"):
        brgpu.Index.build(photos, tmp_path / "index", encoder=tmp_path / "clip")
