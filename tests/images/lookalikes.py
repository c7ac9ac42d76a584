"""Drawn pictures that look alike without being copies."""

import random
import string

import numpy as np
from PIL import Image, ImageDraw


def _words(chance: random.Random, letters: int) -> str:
    return "".join(chance.choices(string.ascii_lowercase + " " * 5, k=letters))


def slide(seed: int, lines: int = 4, background: Image.Image | None = None) -> Image.Image:
    """A title and some bullet points, always on the same template."""
    chance = random.Random(seed)
    image = background.resize((640, 360)) if background else Image.new("RGB", (640, 360), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 640, 60), "navy")
    draw.ellipse((570, 300, 620, 350), "orange")
    draw.text((30, 12), _words(chance, chance.randint(12, 30)), "white", font_size=28)
    for line in range(lines):
        text = "- " + _words(chance, chance.randint(25, 50))
        draw.text((50, 95 + 45 * line), text, "black", font_size=20)
    return image


def page(seed: int) -> Image.Image:
    """A page full of text, whose lines are all about as long."""
    chance = random.Random(seed)
    image = Image.new("RGB", (420, 594), "white")
    draw = ImageDraw.Draw(image)
    for top in range(50, 540, 14):
        draw.text((45, top), _words(chance, 80), "black", font_size=10)
    draw.rectangle((375, 0, 420, 594), "white")
    return image


def screenshot(seed: int) -> Image.Image:
    """A mail program that shows another message each time."""
    chance = random.Random(seed)
    image = Image.new("RGB", (640, 400), (245, 245, 245))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 150, 400), (40, 44, 52))
    draw.rectangle((0, 0, 640, 36), (30, 100, 200))
    for row in range(10):
        draw.text((14, 55 + 30 * row), f"Folder {row}", "white", font_size=13)
    for row in range(8):
        draw.text(
            (175, 70 + 20 * row), _words(chance, chance.randint(45, 65)), "black", font_size=12
        )
    return image


def on_white(product: Image.Image) -> Image.Image:
    image = Image.new("RGB", (400, 400), "white")
    image.paste(product.resize((140, 180)), (130, 110))
    return image


def camera_frame(scene: Image.Image, seed: int, animal: float = 0) -> Image.Image:
    """`scene` with sensor noise, and a brown animal whose length is that share of the width."""
    chance = np.random.default_rng(seed)
    image = scene.copy()
    if animal:
        x, y = chance.uniform(0.2, 0.7, 2) * image.size
        length = animal * image.width
        ImageDraw.Draw(image).ellipse((x, y, x + length, y + 0.6 * length), (90, 65, 40))
    noisy = np.asarray(image) + chance.normal(0, 3, (image.height, image.width, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
