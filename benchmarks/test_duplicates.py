"""The duplicate search: its recall on edited Grocery photos, and its time at two dataset sizes."""

import io
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from plain import list_items

from cfbcnn_timm.data.dataset import DatasetSplit, create_image_table
from cfbcnn_timm.data.duplicates import group_duplicates
from cfbcnn_timm.data.relations import ImageRelations

generator = random.Random(0)


def crop_image(image, min_side):
    side = generator.uniform(min_side, 0.97)
    left, top = (generator.uniform(0, 1 - side) for _ in range(2))
    return image.crop(tuple(np.array([left, top, left + side, top + side]) * (image.size * 2)))


def recolor_image(image):
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(generator.uniform(0.7, 1.3))
    return image


EDITS = {
    "mirror": ImageOps.mirror,
    "half_size": lambda image: image.reduce(2),
    "recolor": recolor_image,
    "crop_to_80": lambda image: crop_image(image, 0.8),
    "crop_to_60": lambda image: crop_image(image, 0.6),
    "rotate_15": lambda image: image.rotate(generator.uniform(-15, 15), Image.Resampling.BILINEAR),
    "combined": lambda image: recolor_image(ImageOps.mirror(crop_image(image, 0.75))).reduce(2),
}


def test_recall(benchmark, report_metrics, grocery_directory):
    """Each edit is applied to 100 training photos, and saved as a JPEG of quality 60."""
    train, test = (list_items(grocery_directory, name) for name in ("train", "test"))
    originals = np.random.default_rng(0).permutation(len(train))[: 100 * len(EDITS)].reshape(len(EDITS), -1)
    items = [(str(path), label) for path, label in train + test]
    for edit, indices in zip(EDITS.values(), originals, strict=True):
        for path, label in (train[index] for index in indices):
            edit(Image.open(path)).save(buffer := io.BytesIO(), "JPEG", quality=60)
            items.append((buffer.getvalue(), label))
    sources, labels = zip(*items, strict=True)
    split = DatasetSplit(create_image_table(sources), np.array(labels))
    groups = benchmark.pedantic(ImageRelations.from_split, (split,)).duplicate_groups
    recalls = (groups[-originals.size :].reshape(originals.shape) == groups[originals]).mean(1)
    flagged_count = np.isin(groups[len(train) : len(train) + len(test)], groups[: len(train)]).sum()
    report_metrics(**dict(zip(EDITS, 100 * recalls, strict=True)), flagged_test_images=flagged_count)
    assert recalls.mean() > 0.85 and flagged_count <= 5


@pytest.mark.parametrize("image_count", [5_000, 50_000])
def test_scaling(benchmark, report_metrics, image_count):
    """Random textures with a natural spectrum. One image in 50 is a mirrored crop of another."""
    torch.manual_seed(0)
    batches = [
        sum(F.interpolate(torch.rand(1000, 1, side, side), 64, mode="bicubic") / side**0.5 for side in (3, 6, 12, 24))
        for _ in range(image_count // 1000)
    ]
    images, count = torch.cat(batches), image_count // 50
    images[-count:] = F.interpolate(images[:count, :, 6:60, 2:56].flip(3), 64, mode="bilinear")
    thumbnails, indices = (160 * images[:, 0]).clamp(0, 255).byte(), np.arange(image_count)
    start_time = time.perf_counter()
    groups = benchmark.pedantic(group_duplicates, (thumbnails, indices, indices % 10))
    recall = np.mean(groups[-count:] == groups[:count])
    report_metrics(images=image_count, seconds=time.perf_counter() - start_time, recall=100 * recall)
    assert recall > 0.9 and len(set(groups[:-count])) == image_count - count
