"""Datasets that are passed as Python objects."""

import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from test_sources import read_dataset, write_tree
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder

from cfbcnn_timm import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def list_labels(dataset, split="train"):
    return [dataset.hierarchy.fine[label] for label in getattr(dataset, split).labels]


def test_wrapped_datasets_keep_class_names(tmp_path):
    birds = ImageFolder(write_tree(tmp_path / "a", "auk/0.png", "gull/0.png", "tern/0.png"))
    terns = ImageFolder(write_tree(tmp_path / "b", "tern/0.png"))
    dataset = read_dataset({"val": terns, "train": Wrapper(Subset(ConcatDataset([birds, terns]), [2, 3, 0, 1]))})
    assert dataset.hierarchy.fine == ["auk", "gull", "tern"]
    assert (list_labels(dataset), list_labels(dataset, "val")) == (["tern", "tern", "auk", "gull"], ["tern"])


def test_renumbered_labels_require_new_class_names(tmp_path):
    data = ImageFolder(write_tree(tmp_path, "auk/0.png", "gull/0.png"), target_transform=lambda label: 1 - label)
    with pytest.raises(UserError, match=r"item 0: label 1 differs from targets\[0\] = 0"):
        read_dataset(data)
    wrapper = Wrapper(data)
    wrapper.classes = np.array(["gull", "auk"])
    assert list_labels(read_dataset(wrapper)) == ["auk", "gull"]


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS.transpose(2, 0, 1), PIXELS),
        (PIXELS / 255, PIXELS),
        (PIXELS.astype(np.int64), PIXELS),
        (PIXELS[..., 0], PIXELS[..., [0, 0, 0]]),
        (PIXELS[..., :1], PIXELS[..., [0, 0, 0]]),
    ],
)
def test_image_layouts_decode_to_the_same_pixels(convert, pixels, expected):
    images = read_dataset([(convert(pixels), convert([0]))]).train
    np.testing.assert_array_equal(images.decode_images(np.arange(1), (6, 5))[0], expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "got NoneType"),
        ("", "empty path"),
        ([], "no labeled training images"),
        ({}, "no train, val or test split"),
        ({"train": "images"}, "got str"),
        ({0: [(IMAGE, 0)]}, "unknown split 0"),
        (DataLoader([(IMAGE, 0)]), "got DataLoader"),
        (pd.DataFrame({"path": ["a"]}), "item 0: KeyError"),
        ([IMAGE], "item 0: expected .* got Image"),
        ([{"image": IMAGE, "label": 0}], "got dict"),
        ([(IMAGE, 0, 0, 0)], "got 4 values"),
        ([(None, 0)], "an image must be .* got NoneType"),
        ([(IMAGE, torch.eye(2)[0])], r"got shape \(2,\)"),
        ([(IMAGE, None)], "item 0 has no label"),
        ([(torch.zeros(2, 3, 8, 8), 0)], r"got \(2, 3, 8, 8\)"),
        ([(torch.zeros(8, 8, 8), 0)], r"got \(8, 8, 8\)"),
        ([(torch.full((8, 8), 300), 0)], r"must be in \[0, 255\]"),
        (datasets.Dataset.from_dict({"image": [1], "label": [0]}), "column 'image' must have images"),
        (datasets.Dataset.from_dict({"path": ["a"], "label": [[0, 1]]}), "column 'label' must have one value"),
        (datasets.Dataset.from_dict({"path": [], "label": []}), "column 'path' must have images"),
        (datasets.Dataset.from_dict({"path": ["a"], "label": [0]}).to_iterable_dataset(), "got IterableDataset"),
    ],
)
def test_invalid_data_raises_user_error(data, message):
    with pytest.raises(UserError, match=message):
        read_dataset(data)


def test_zipped_dataset_reads_archive_members(tmp_path):
    IMAGE.save(tmp_path / "0.png")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "0.png", "cat/0.png")
    columns = {"image": [f"zip://cat/0.png::{tmp_path / 'a.zip'}"], "label": ["cat"]}
    data = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    np.testing.assert_array_equal(read_dataset(data).train.decode_images(np.arange(1), (6, 5))[0], PIXELS)
    (tmp_path / "a.zip").unlink()
    with pytest.raises(UserError, match=r"cannot read cat/0\.png from the archive"):
        read_dataset(data)


def test_only_named_datasets_set_is_named(tmp_path):
    assert read_dataset("demo").is_named
    assert not read_dataset(write_tree(tmp_path / "grocery", "a/0.png", "b/0.png")).is_named
