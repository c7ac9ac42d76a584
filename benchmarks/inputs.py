"""Inputs that need no download."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from brgpu.features.hub import fetch
from brgpu.features.pretrained import MODELS


def photos(folder, count, size=(500, 375)):
    """JPEG files of this size: from `$BRGPU_TEST_DATA` if it is set, else scikit-image's photos."""
    real = sorted(
        Path(os.environ.get("BRGPU_TEST_DATA", folder), "voc-mini/JPEGImages").glob("*.jpg")
    )
    rng = np.random.default_rng(0)
    paths = []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i in range(count):
        if real:
            image = Image.open(real[i % len(real)]).convert("RGB")
        else:
            from skimage import data

            samples = data.astronaut, data.coffee, data.chelsea, data.rocket
            image = Image.fromarray(samples[i % len(samples)]())
        image = image.resize(size, box=(*rng.uniform(0, 20, 2), *image.size))
        if size[0] > 1000:  # a sensor's noise, without which the file would be small and quick
            noise = rng.integers(-4, 5, (*size[::-1], 1), np.int16)
            image = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
        paths.append(str(Path(folder, f"{size[0]}-{i}.jpg")))
        image.save(paths[-1], quality=90)
    return paths


def pretrained(name, folder):
    """A model's folder: with `$BRGPU_BENCH_RANDOM`, of random weights in its shape."""
    if not os.environ.get("BRGPU_BENCH_RANDOM"):
        return str(fetch(MODELS[name]))
    import transformers as t

    folder = Path(folder, f"random-{name}")
    if name == "siglip":
        t.SiglipModel(t.SiglipConfig(text_config={"num_hidden_layers": 1})).save_pretrained(folder)
    else:
        config = t.Dinov2Config(
            hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14
        )
        t.Dinov2Model(config).save_pretrained(folder)
    t.SiglipImageProcessor().save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text("{}")
    return str(folder)


def embeddings(count, dim=768, seed=0, batch=50_000):
    """Batches of unit vectors like a network's: 1,000 clusters, variances falling as 1/rank."""
    shared = torch.Generator().manual_seed(0)  # every seed has the same clusters
    rng = np.random.default_rng(seed)
    spread = (torch.arange(dim) + 10.0) ** -0.5
    centres = torch.randn(1000, dim, generator=shared) * spread + 0.05
    order = torch.randperm(dim, generator=shared)
    centres = centres[:, order]
    spread = spread[order]
    for first in range(0, count, batch):
        rows = min(batch, count - first)
        x = torch.from_numpy(rng.random((rows, dim), np.float32)).sub_(0.5).mul_(12**0.5 * spread)
        x += centres[rng.integers(0, 1000, rows)]
        yield x.div_(x.norm(dim=1, keepdim=True))
