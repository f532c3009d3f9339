"""A small synthetic dataset that needs no download: the shape is the coarse class and its texture the fine one."""

import io
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image

from ..dataset import DatasetManifest

NAME = "demo-synthetic"
IMAGE_SIZE = 150
IMAGES_PER_CLASS = {"train": 8, "val": 2, "test": 6}

Pattern = Callable[[np.ndarray, np.ndarray], np.ndarray]
SHAPES: dict[str, Pattern] = {
    "disc": lambda x, y: x * x + y * y < 1,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.85,
    "triangle": lambda x, y: (y < 0.7) & (abs(x) < 0.6 * (y + 1.1)),
}
TEXTURES: dict[str, Pattern] = {
    "striped": lambda x, y: np.sin(x) > 0,
    "checked": lambda x, y: np.sin(x) * np.sin(y) > 0,
    "dotted": lambda x, y: np.sin(x) + np.sin(y) > 1,
}


def draw_image(shape: str, texture: str, generator: np.random.Generator) -> bytes:
    """Return a PNG of `shape` with a random position, size, angle and color, on a noisy background."""
    y, x = np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j] - generator.uniform(-0.2, 0.2, (2, 1, 1))
    shape_coordinates = (x + 1j * y) * np.exp(1j * generator.uniform(0, 2 * np.pi)) / generator.uniform(0.5, 0.75)
    background, light, dark = generator.uniform([[60], [160], [0]], [[190], [255], [90]], (3, 3))
    texture_coordinates = shape_coordinates * generator.uniform(14, 22)
    pixels = np.where(TEXTURES[texture](texture_coordinates.real, texture_coordinates.imag)[..., None], light, dark)
    pixels = np.where(SHAPES[shape](shape_coordinates.real, shape_coordinates.imag)[..., None], pixels, background)
    buffer = io.BytesIO()
    Image.fromarray(generator.normal(pixels, 12).clip(0, 255).astype(np.uint8)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def create_manifest() -> DatasetManifest:
    generator = np.random.default_rng(0)
    entries = [
        (split, draw_image(shape, texture, generator), (shape, f"{texture} {shape}"))
        for split, count in IMAGES_PER_CLASS.items()
        for shape in SHAPES
        for texture in TEXTURES
        for _ in range(count)
    ]
    return replace(DatasetManifest.from_entries(NAME, entries), is_named=True)
