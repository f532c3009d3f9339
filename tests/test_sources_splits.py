"""Splits and classes are read as the user meant them, or the error names the option that settles the ambiguity."""

import json

import datasets
import pandas as pd
import pytest
from test_sources import get_parents, list_samples, read_dataset, write_tree

from cfbcnn_timm import UserError
from cfbcnn_timm.data.sources.split_names import parse_split_name
from cfbcnn_timm.runtime.errors import raise_validation_errors

ANIMALS = {"train": [("0.png", "cat"), ("1.png", "dog")], "val": [], "test": [("2.png", "cat"), ("3.png", "dog")]}


def list_splits(dataset):
    assert dataset.errors == []
    return {split: list_samples(dataset, split) for split in ("train", "val", "test")}


def count_images(dataset):
    return [len(samples) for samples in list_splits(dataset).values()]


def write_table(directory, suffix=".csv", **columns):
    table = pd.DataFrame({"path": [f"{index}.png" for index in range(4)], "label": ["cat", "dog"] * 2} | columns)
    file = directory / f"labels{suffix}"
    {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}[suffix](file, index=False)
    return file


def test_parse_split_name_accepts_only_qualifiers():
    names = ["Training_set", "val2017", "PublicTest", "is_training_image", "test_tube", "invalid", "contest", ""]
    assert list(map(parse_split_name, names)) == ["train", "val", "test", "train", None, None, None, None]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    "columns",
    [
        {"partition": ["train", "train", "test", "test"]},
        {"Usage": ["Training", "Training", "PublicTest", "PrivateTest"]},
        {"dataset": ["cars_train", "cars_train", "cars_test", "cars_test"]},
        {"group": ["TRAIN", "train", "Test", "test"]},
        {"is_training_image": [1, 1, 0, 0]},
        {"is_test": [False, False, True, True]},
        {"test": [None, None, "x", "x"]},
        {"is_train": [1, 1, 0, 0], "is_val": [0, 0, 0, 0], "is_test": [0, 0, 1, 1]},
        {"path": ["d/train/0.png", "d/train/1.png", "d/test/2.png", "d/test/3.png"]},
    ],
    ids="-".join,
)
def test_table_detects_split_column(tmp_path, suffix, columns):
    dataset = read_dataset(write_table(tmp_path, suffix, **columns))
    assert list_splits(dataset) == ANIMALS and dataset.hierarchy.paths == [["cat"], ["dog"]]


@pytest.mark.parametrize(
    ("columns", "expected_counts"),
    [
        ({"is_valid": [False, False, False, True]}, [3, 1, 0]),
        ({"status": ["valid"] * 4, "category": ["train", "bus", "train", ""]}, [4, 0, 0]),
        ({"background": ["train", "bus", "car", "bus"], "fold": [0, 1, 0, 1], "val": [1, 2, 3, 4]}, [4, 0, 0]),
        (
            {"path": ["train/0.png", "valid/1.png", "train/2.png", "valid/3.png"], "label": ["train", "valid"] * 2},
            [4, 0, 0],
        ),
        ({"label": ["cat", "dog", None, None], "split": ["train", "train", "test", "test"]}, [2, 0, 0]),
    ],
)
def test_table_assigns_expected_split_sizes(tmp_path, columns, expected_counts):
    assert count_images(read_dataset(write_table(tmp_path, **columns))) == expected_counts


@pytest.mark.parametrize(
    "columns",
    [
        {"a": ["train", "train", "test", "test"], "b": ["train", "test", "train", "test"]},
        {"usage": ["train", "train", "test", "spare"]},
        {"usage": ["", "", "test", "test"]},
        {"usage": ["learn", "learn", "test", "test"]},
        {"usage": ["train", "train", "train", "tset"]},
        {"is_valid": [True, True, True, False]},
        {"usage": ["train", "", "", ""]},
        {"partition": [0, 0, 1, 2]},
        {"is_test": ["FALSCH", "FALSCH", "WAHR", "WAHR"]},
        {"is_test": ["0", "0", "", "1"]},
        {"is_train": [1, 1, 1, 0], "is_test": [0, 0, 1, 1]},
    ],
)
def test_table_names_split_column_option_when_ambiguous(tmp_path, columns):
    file = write_table(tmp_path, **columns)
    with pytest.raises(UserError, match="--split-column"):
        raise_validation_errors(read_dataset(file).errors)
    assert count_images(read_dataset(file, split="none")) == [4, 0, 0]


def test_table_uses_requested_split_column(tmp_path):
    file = write_table(tmp_path, split=["train", "test", "train", "test"], second=["train", "train", "test", "test"])
    assert list_splits(read_dataset(file, split="Second")) == ANIMALS


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("images/train/{}", "images/test/{}"),
        ("training_set/{}", "test_set/{}"),
        ("{}/train", "{}/test"),
        ("images/{}/Train", "images/{}/Test"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train/train/{}", "test/{}"),
    ],
)
def test_directory_detects_split_layouts(tmp_path, train, test):
    for template, samples in ((train, ANIMALS["train"]), (test, ANIMALS["test"])):
        write_tree(tmp_path, *(f"{template.format(label)}/{name}" for name, label in samples))
    dataset = read_dataset(tmp_path)
    assert list_splits(dataset) == ANIMALS and dataset.hierarchy.paths == [["cat"], ["dog"]]


@pytest.mark.parametrize(
    ("directories", "expected_counts", "expected_classes"),
    [
        ("cat/train cat/test dog/train", [2, 0, 1], ["cat", "dog"]),
        ("train/train/a train/train/b train/val/a test/b", [2, 1, 1], ["a", "b"]),
        ("train/train train/bus test/train", [2, 0, 1], ["bus", "train"]),
        ("train/steam train/diesel bus/city bus/coach", [4, 0, 0], ["city", "coach", "diesel", "steam"]),
        ("valid invalid", [2, 0, 0], ["invalid", "valid"]),
        ("10 9 0", [3, 0, 0], ["0", "9", "10"]),
        ("train/Royal_Gala train/07 val/royalgala val/7", [2, 2, 0], ["07", "Royal_Gala"]),
    ],
)
def test_directory_separates_splits_from_classes(tmp_path, directories, expected_counts, expected_classes):
    dataset = read_dataset(write_tree(tmp_path, *(f"{name}/0.png" for name in directories.split())))
    assert (count_images(dataset), dataset.hierarchy.fine) == (expected_counts, expected_classes)


@pytest.mark.parametrize("test_directory", ["test", "test/test"])
def test_directory_skips_unlabeled_test_split(tmp_path, test_directory):
    dataset = read_dataset(write_tree(tmp_path, "train/cat/0.png", "train/dog/1.png", f"{test_directory}/2.png"))
    assert list_splits(dataset) == ANIMALS | {"test": []}
    assert dataset.warnings == ["skipped the test split, which has no labels"]


@pytest.mark.parametrize(
    "directories",
    [
        "cat dog test",
        "cat dog test/cat",
        "train/cat train/dog samples",
        "train/a train/b new/a new/b",
        "a/train a/test b",
    ],
)
def test_directory_rejects_mixed_splits_and_classes(tmp_path, directories):
    write_tree(tmp_path, *(f"{name}/0.png" for name in directories.split()))
    with pytest.raises(UserError, match=r"and also images in .* --split-column none"):
        read_dataset(tmp_path)
    assert len(read_dataset(tmp_path, split="none").train) == len(directories.split())


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["cat", "cat/thumbnails", "dog"], "cat contains both images and the subdirectory thumbnails"),
        (["cat", "Cat", "dog"], "'Cat' and 'cat' differ only"),
        (["a b/x", "a  b/y"], "'a  b' and 'a b' differ only"),
        (["cat", "dog", "fox/images"], "fox/images is deeper than 2 of the 3 classes"),
        (["train/cat", "train/dog", "test/cat", "test"], "not in a class directory"),
    ],
)
def test_directory_reports_stray_directories(tmp_path, directories, message):
    assert message in read_dataset(write_tree(tmp_path, *(f"{name}/0.png" for name in directories))).errors[0]


def test_coarse_level_resolves_ambiguous_depth(tmp_path):
    directories = ["fruit/apple", "fruit/pear", "veg/leek", "veg/kale/new", "veg/kale/old"]
    write_tree(tmp_path, *(f"{name}/0.png" for name in directories))
    (error,) = read_dataset(tmp_path).errors
    dataset = read_dataset(tmp_path, 1)
    assert "--coarse-level" in error and dataset.errors == []
    assert dataset.hierarchy.coarse == ["fruit", "fruit", "veg", "veg", "veg"]


@pytest.mark.parametrize("file_name", ["metadata.csv", "metadata.jsonl"])
def test_image_folder_reads_metadata(tmp_path, file_name):
    for split in ("train", "test"):
        write_tree(tmp_path / split, *(name for name, _ in ANIMALS[split]))
        records = [{"file_name": name, "label": label} for name, label in ANIMALS[split]]
        text = pd.DataFrame(records).to_csv() if file_name.endswith("csv") else "\n".join(map(json.dumps, records))
        (tmp_path / split / file_name).write_text(text)
    dataset = read_dataset(tmp_path)
    assert (list_splits(dataset), dataset.warnings) == (ANIMALS, [])
    assert dataset.test.decode_images([0, 1], (2, 2)).shape == (2, 2, 2, 3)
    assert list_samples(read_dataset(tmp_path / "test")) == ANIMALS["test"]


def test_image_folder_names_fine_column_option_for_unknown_column(tmp_path):
    write_tree(tmp_path, "images/0.png", "images/1.png", "images/2.png")
    (tmp_path / "metadata.csv").write_text("file_name,breed\nimages/0.png,cat\nimages/1.png,dog\n")
    with pytest.raises(UserError, match="--fine-column"):
        read_dataset(tmp_path)
    dataset = read_dataset(tmp_path, fine="breed")
    assert list_samples(dataset) == ANIMALS["train"]
    assert dataset.warnings == ["skipped 1 images that have no label in metadata.csv"]


@pytest.mark.parametrize("column", ["caption", "label"])
def test_class_directories_apply_when_metadata_adds_no_labels(tmp_path, column):
    write_tree(tmp_path, "pet/cat/0.png", "wild/fox/1.png")
    (tmp_path / "metadata.csv").write_text(f"file_name,{column}\npet/cat/0.png,1\nwild/fox/1.png,0\n")
    assert get_parents(read_dataset(tmp_path)) == {"cat": "pet", "fox": "wild"}


def test_dataset_dict_accepts_split_keys_and_unlabeled_test_split():
    train = datasets.Dataset.from_dict({"path": ["0.png", "1.png"], "label": ["cat", "dog"]})
    dataset = read_dataset({datasets.Split.TRAIN: train, datasets.Split.TEST: train.remove_columns("label")})
    assert list_splits(dataset) == ANIMALS | {"test": []}
    assert dataset.warnings == ["skipped the test split, which has no labels"]
