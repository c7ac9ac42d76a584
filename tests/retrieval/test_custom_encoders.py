"""Indexing with a user's own module or `Encoder`."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

import brgpu
from brgpu.app.cli import main
from brgpu.encoding.identity import same_encoder
from brgpu.storage.bundle import Bundle
from tests.helpers import torchrun


def network(seed=0, activation=nn.ReLU):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), activation(), nn.Dropout()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(72, 24))


def encoder_of(module, **options):
    return brgpu.TorchEncoder(module, 32, **options)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def thumbnail(images):
    return F.adaptive_avg_pool2d(images, 2).flatten(1)


@pytest.fixture
def built(photos, tmp_path):
    return brgpu.Index.build(photos, tmp_path / "index", encoder=encoder_of(network()))


def test_vectors_are_the_modules_in_eval_mode_and_the_module_is_untouched(tmp_path, device):
    module = network()
    module(torch.rand(2, 3, 32, 32)).sum().backward()
    before = copy.deepcopy(module.state_dict())
    gradients = [p.grad.clone() for p in module.parameters()]
    image = Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "a.png")
    encoder = encoder_of(module)
    index = brgpu.Index.build(tmp_path / "a.png", tmp_path / "i", encoder=encoder, device=device)

    assert all(part.training for part in module.modules())
    assert all(p.requires_grad and p.device.type == "cpu" for p in module.parameters())
    torch.testing.assert_close(module.state_dict(), before)
    torch.testing.assert_close([p.grad for p in module.parameters()], gradients)
    expected = F.normalize(module.eval()(to_tensor(image)[None]))
    torch.testing.assert_close(index.vectors(0).cpu(), expected, atol=2e-3, rtol=0)
    nn.init.zeros_(module[0].weight)  # training goes on
    reopened = brgpu.Index.open(index.path, encoder=encoder, device="cpu")
    torch.testing.assert_close(reopened.vectors(image), expected)


def test_an_equal_module_reopens_adds_and_shares_a_pool(built, unseen, tmp_path):
    index = brgpu.Index.open(built.path, encoder=encoder_of(network()))
    assert isinstance(index.encoder, brgpu.TorchEncoder)
    assert index.add(unseen.images[:2]).added == 2
    pool = brgpu.Index.build(unseen.images[2:], tmp_path / "pool", encoder=encoder_of(network()))
    concept = index.learn(positives=Image.open(unseen.images[0]), pool=pool.path)
    assert index.search(concept)[0].path == str(unseen.images[0])


def slightly_retrained():
    module = network()
    module[-1].bias.data[0] += 1e-4
    return module


@pytest.mark.parametrize(
    "other",
    [
        lambda: encoder_of(network(seed=1)),
        lambda: encoder_of(slightly_retrained()),
        lambda: encoder_of(network(activation=nn.GELU)),
        lambda: encoder_of(nn.Sequential(Apply(lambda x: x.flip(1)), network())),
        lambda: brgpu.TorchEncoder(network(), 33),
    ],
)
def test_other_weights_or_behaviour_are_refused_naming_both(built, photos, other, tmp_path):
    other = other()
    elsewhere = brgpu.Index.build(photos, tmp_path / "other", encoder=other)
    for attempt in (
        lambda: brgpu.Index.open(built.path, encoder=other),
        lambda: brgpu.Index.build(photos, built.path, encoder=other),
        lambda: built.search(elsewhere.learn(positives=0)),
        lambda: built.learn(positives=0, pool=elsewhere),
    ):
        with pytest.raises(brgpu.BrgpuError) as error:
            attempt()
        assert other.identity in str(error.value)
        assert built.encoder_identity in str(error.value)


def test_another_devices_rounding_is_the_same_encoder(built, photos, tmp_path):
    rounding = encoder_of(nn.Sequential(network(), Apply(lambda x: x.bfloat16())))
    assert rounding.identity != built.encoder_identity
    assert brgpu.Index.open(built.path, encoder=rounding).encoder.identity == rounding.identity
    other = brgpu.Index.build(photos, tmp_path / "other", encoder=rounding)
    assert built.search(other.learn(positives=2, pool=built))[0].id == 2


def test_the_fingerprint_never_changes():
    """Indexes store it."""
    assert same_encoder(
        encoder_of(Apply(thumbnail)).identity, "Apply [d20abfa390393285-6f4a318b0a3497c89e9f65fb]"
    )


def test_without_its_encoder_an_index_does_all_that_needs_none(built, photos, unseen, capsys):
    index = brgpu.Index.open(built.path)
    hits = index.search(index.learn(positives=3))
    assert hits == built.search(built.learn(positives=3))
    assert index.search(hits[1])[0].id == hits[1].id
    assert index.search(index.refine(index.learn(positives=hits[0]), wrong=hits[1]))[0].id == 3
    assert index.info()["items"] == 6
    (photos / "a.jpg").unlink()
    assert brgpu.Index.build(photos, index.path, prune=True).report.pruned == 1
    for attempt in (
        lambda: index.search("cat"),
        lambda: index.search(Image.new("RGB", (9, 9))),
        lambda: index.add(unseen.images[0]),
        lambda: brgpu.Index.build(photos, photos.parent / "new", encoder=index.encoder),
    ):
        with pytest.raises(brgpu.BrgpuError, match=r"^[^\n]*Sequential[^\n]*encoder= to Index.op"):
            attempt()
    assert not (photos.parent / "new").exists()
    assert built.add(unseen.images[0]).added == 1  # the failure has left no mark on the file
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["info", str(index.path), "--json"])
    assert json.loads(capsys.readouterr().out)["encoder"] == built.encoder_identity


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: x, r"the shape \(4, 3, 32, 32\), not a tensor of shape \(4, D\)"),
        (lambda x: thumbnail(x).T, r"the shape \(12, 4\)"),
        (lambda x: thumbnail(x).squeeze(), r"the shape \(12,\), not a tensor of shape \(1, 12\)"),
        (lambda x: {"features": x}, "gave a dict"),
        (lambda x: (thumbnail(x) - 2).log(), "NaN or infinite"),
        (lambda x: torch.randn(len(x), 64), "two different vectors"),
    ],
)
def test_a_faulty_module_is_named_before_an_index_is_made(photos, tmp_path, function, fault):
    with pytest.raises(brgpu.BrgpuError, match=f"Apply encoder.*{fault}|Apply encoder {fault}"):
        brgpu.Index.build(photos, tmp_path / "index", encoder=encoder_of(Apply(function)))
    assert not (tmp_path / "index").exists()


def test_nan_for_one_photo_is_never_stored(photos, tmp_path):
    encoder = encoder_of(Apply(lambda x: thumbnail(x) / x.amax((1, 2, 3))[:, None]))
    index = brgpu.Index.build(photos, tmp_path / "index", encoder=encoder)
    Image.new("RGB", (40, 40)).save(photos / "black.png")
    with pytest.raises(brgpu.BrgpuError, match="NaN"):
        index.add(photos)
    assert len(index) == 6


def test_a_bare_module_is_told_to_be_wrapped(photos, tmp_path):
    with pytest.raises(brgpu.BrgpuError, match=r"Wrap a torch module in brgpu\.TorchEncoder"):
        brgpu.Index.build(photos, tmp_path / "index", encoder=network())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_modules_in_16_bits_or_with_weight_norm():
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    expected = encoder_of(network())(images)
    normed = network()
    nn.utils.weight_norm(normed[-1])
    for module in (network().bfloat16(), normed):
        torch.testing.assert_close(encoder_of(module)(images), expected, atol=0.02, rtol=0)


def test_a_text_function_reads_words(tmp_path):
    for name in ("red", "lime", "blue"):
        Image.new("RGB", (40, 30), name).save(tmp_path / f"{name}.png")
    words = {"red": torch.tensor([9.0, 0, 0]), "blue": torch.tensor([[0, 0, 9.0]]), "no": None}
    module = Apply(lambda x: x.mean((2, 3)))
    mute = brgpu.Index.build(tmp_path, tmp_path / "index", encoder=encoder_of(module))
    with pytest.raises(brgpu.BrgpuError, match="text= function"):
        mute.search("red")
    index = brgpu.Index.open(mute.path, encoder=encoder_of(module, text=words.get))
    assert index.reads_text
    for name in ("red", "blue"):
        assert index.search(name)[0].path == str(tmp_path / f"{name}.png")
    with pytest.raises(brgpu.BrgpuError, match=r"the words 'no'.*gave a NoneType"):
        index.search("no")


class Projected(brgpu.Encoder):
    def __init__(self, seed=0, bundle=None):
        super().__init__(bundle)
        self.planes = torch.randn(12, 7, generator=torch.Generator().manual_seed(seed))

    def fit_size(self, size):
        return size[0] // 8, size[1] // 8

    def encode(self, images):
        return thumbnail(images.float()) @ self.planes


@pytest.mark.parametrize("bundle", [None, Bundle({"name": "bow", "dim": 7})])
def test_a_subclass_comes_back_as_itself(photos, tmp_path, bundle, device):
    path = brgpu.Index.build(
        photos, tmp_path / "i", encoder=Projected(0, bundle), device=device
    ).path
    index = brgpu.Index.open(path, encoder=Projected(0, bundle), device=device)
    assert type(index.encoder) is Projected
    assert not index.reads_text
    vector = index.vectors(Image.open(photos / "c.jpg"))[0]
    assert vector @ index.vectors(2)[0] == pytest.approx(1, abs=2e-3)
    with pytest.raises(brgpu.BrgpuError, match="The index holds"):
        brgpu.Index.open(path, encoder=Projected(1, bundle))
    with pytest.raises(brgpu.BrgpuError, match="encoder= to"):
        brgpu.Index.open(path).vectors(Image.open(photos / "c.jpg"))


TWO_RANKS = """
import os, sys, torch, brgpu
from tests.retrieval.test_custom_encoders import encoder_of, network

photos, out = sys.argv[1:]
try:
    unlike = encoder_of(network(seed=int(os.environ["RANK"])))
    brgpu.Index.build(photos, out, encoder=unlike, distributed=True)
except brgpu.BrgpuError as error:
    assert "different encoders" in str(error)
else:
    sys.exit("Different modules were accepted.")
index = brgpu.Index.build(photos, out, encoder=encoder_of(network()), distributed=True)
assert isinstance(index.encoder, brgpu.TorchEncoder)
"""


def test_two_processes_each_run_the_module_and_must_agree(built, photos, tmp_path):
    (tmp_path / "build.py").write_text(TWO_RANKS)
    done = torchrun(tmp_path / "build.py", photos, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    vectors = brgpu.Index.open(tmp_path / "two").vectors(range(6))
    torch.testing.assert_close(vectors, built.vectors(range(6)), atol=1e-3, rtol=0)
