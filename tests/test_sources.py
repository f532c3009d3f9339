import csv
import io

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cfbcnn_timm import UserError
from cfbcnn_timm.data import sources
from cfbcnn_timm.data.dataset import LabeledDataset
from cfbcnn_timm.data.hierarchy import Hierarchy
from cfbcnn_timm.data.sources.columns import ColumnNames
from cfbcnn_timm.runtime.csv_escaping import format_csv_line, unescape_cell


def write_tree(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(root / file, "PNG")
    return root


def read_dataset(data, coarse_level=None, **columns):
    return LabeledDataset.from_manifest(sources.read_manifest(data, ColumnNames(**columns)), coarse_level)


def get_parents(dataset):
    return dict(zip(dataset.hierarchy.fine, dataset.hierarchy.coarse, strict=True))


def list_samples(dataset, split="train"):
    images = getattr(dataset, split)
    names = [name for name, _ in images.get_sources(np.arange(len(images)))]
    return [
        (name.rpartition("/")[2], dataset.hierarchy.fine[label])
        for name, label in zip(names, images.labels, strict=True)
    ]


def test_directory_selects_coarse_level_with_uneven_depth(tmp_path):
    write_tree(tmp_path, "Fruit/Apple/Gala/a.png", "Fruit/Apple/Fuji/b.JPG", "Fruit/Kiwi/c.png", "Crème, fraîche/d.png")
    top_level_class = {"Crème, fraîche": "Crème, fraîche"}
    assert get_parents(read_dataset(tmp_path)) == {"Gala": "Apple", "Fuji": "Apple", "Kiwi": "Kiwi"} | top_level_class
    assert (
        get_parents(read_dataset(tmp_path, 1)) == {"Gala": "Fruit", "Fuji": "Fruit", "Kiwi": "Fruit"} | top_level_class
    )
    with pytest.raises(UserError, match="no coarse level 3"):
        read_dataset(tmp_path, 3)


def test_directory_keeps_classes_with_repeated_or_split_like_names(tmp_path):
    files = ["cat/other/a.png", "dog/other/b.png", "train/c.png", "test_tube/d.png"]
    write_tree(tmp_path, *files, ".trash/e.png", "cat/other/._a.png", "cat/notes.txt")
    dataset = read_dataset(tmp_path)
    assert list_samples(dataset) == [
        ("a.png", "cat/other"),
        ("b.png", "dog/other"),
        ("d.png", "test_tube"),
        ("c.png", "train"),
    ]
    assert dataset.warnings == ["skipped 1 files that are not images: .txt (1)"]


def test_directory_matches_classes_across_splits(tmp_path):
    train = ["Train/veg/leek/a.png", "Train/morel/b.png", "Train/cat/other/c.png"]
    write_tree(tmp_path, *train, "valid/Leek/d.png", "test/fungi/morel/e.png", "test/dog/other/f.png")
    dataset = read_dataset(tmp_path)
    assert list_samples(dataset, "val") == [("d.png", "leek")] and list_samples(dataset, "test") == [("e.png", "morel")]
    assert dataset.warnings == ["not scored: 1 test images of classes that training lacks: dog/other (1)"]
    with pytest.raises(UserError, match="also images in spare"):
        read_dataset(write_tree(tmp_path, "spare/leek/g.png"))


def test_hierarchy_rejects_too_many_classes():
    with pytest.raises(UserError, match="limit is 10,000"):
        Hierarchy.from_paths([(str(number),) for number in range(10_001)])


REFERENCE_CSV = 'path,fine,coarse\nimg/a.png,"Gala, Royal",Äpple\nimg/b.png,NA,Pear\n'


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_CSV,
        "\ufeffPath;Fine label;Coarse\r\nimg\\a.png;Gala, Royal;Äpple\r\n;;\r\n\r\nimg\\b.png;NA;Pear\r\n",
        "Photos of 2026\n\nFILE\tCategory\tLabel\tnote\nimg/a.png \tÄpple\t Gala, Royal\t\nimg/b.png\tPear\tNA\n",
        "sep=;\n;image;class;group\n;img/a.png;Gala, Royal;A\u0308pple\n;img/b.png;NA;Pear",
    ],
)
def test_table_reads_spreadsheet_dialects(tmp_path, text):
    (write_tree(tmp_path, "img/a.png", "img/b.png") / "labels.CSV").write_bytes(text.encode())
    dataset = read_dataset(tmp_path / "labels.CSV")
    assert get_parents(dataset) == {"Gala, Royal": "Äpple", "NA": "Pear"} and not dataset.errors
    assert list_samples(dataset) == [("a.png", "Gala, Royal"), ("b.png", "NA")]
    assert dataset.train.decode_images(np.arange(2), (2, 2)).shape == (2, 2, 2, 3)


def test_parquet_reads_image_paths(tmp_path):
    pd.read_csv(io.StringIO(REFERENCE_CSV), keep_default_na=False).assign(split="Train").to_parquet(
        tmp_path / "t.parquet"
    )
    dataset = read_dataset(write_tree(tmp_path, "img/a.png", "img/b.png") / "t.parquet")
    assert list_samples(dataset) == [("a.png", "Gala, Royal"), ("b.png", "NA")] and not dataset.errors
    assert dataset.train.decode_images(np.arange(2), (2, 2)).shape == (2, 2, 2, 3)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (REFERENCE_CSV.encode("cp1252"), "not UTF-8"),
        (b"path,kind\na.png,x\n", "no fine column .* among: path, kind"),
        (b"path,label,class\na.png,x,y\n", "'label' and 'class' could each be"),
        (b"path,label\na.png,Gala, Royal\n", "line 2 has more cells"),
        (b"", "empty"),
    ],
)
def test_table_rejects_ambiguous_contents(tmp_path, contents, message):
    (tmp_path / "t.csv").write_bytes(contents)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / "t.csv")


def test_table_reports_all_row_errors(tmp_path):
    rows = ["a,Gala,Apple,train", "b,Gala,Pear,train", "c,,Pear,train", "d,gala,,train", "e,Gala,,exam", "a,Gala,,test"]
    (tmp_path / "t.csv").write_text("\n".join(["path,kind,coarse,split", *rows]))
    errors = "\n".join(read_dataset(tmp_path / "t.csv", fine="kind").errors)
    for expected in (
        "under 'Apple' and 'Pear'",
        "line 4 has no label",
        "letter case",
        "'exam'",
        "listed both as train",
    ):
        assert expected in errors


@given(st.text(st.sampled_from("'=+-@a ,;\"\n\t"), min_size=1))
def test_csv_escaping_prevents_formulas_and_round_trips(text):
    ((cell, number),) = csv.reader(io.StringIO(format_csv_line([text, -1])))
    assert cell[0] not in "=+-@\t" and unescape_cell(cell) == text and number == "-1"


def create_hub_dataset(labels):
    fine, coarse = datasets.ClassLabel(names=["pug", "manx", "collie"]), datasets.ClassLabel(names=["cat", "dog"])
    features = datasets.Features(img=datasets.Image(), fine_label=fine, coarse_label=coarse)
    images = [Image.new("L", (4, 4), 10 * index) for index in range(len(labels))]
    columns = {"img": images, "fine_label": labels, "coarse_label": [int(label != 1) for label in labels]}
    return datasets.Dataset.from_dict(columns, features)


@pytest.mark.parametrize("source_kind", ["memory", "parquet", "hub"])
def test_hub_schema_keeps_class_label_order(tmp_path, monkeypatch, source_kind):
    data = datasets.DatasetDict(
        train=create_hub_dataset([1, 0, 2]), validation=create_hub_dataset([2]), test=create_hub_dataset([-1])
    )
    for split, split_dataset in data.items():
        split_dataset.to_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    monkeypatch.setattr(datasets, "load_dataset", {"someone/pets": data}.__getitem__)
    dataset = read_dataset({"memory": data, "parquet": tmp_path, "hub": "someone/pets"}[source_kind])
    assert list(get_parents(dataset).items()) == [("pug", "dog"), ("manx", "cat"), ("collie", "dog")]
    assert (dataset.train.labels.tolist(), dataset.val.labels.tolist(), len(dataset.test)) == ([1, 0, 2], [2], 0)
    assert dataset.train.decode_images(np.arange(3), (1, 1))[:, 0, 0, 0].tolist() == [0, 10, 20]


def test_parquet_reads_image_bytes(tmp_path):
    image_bytes = (write_tree(tmp_path, "a.png") / "a.png").read_bytes()
    pd.DataFrame({"image": [image_bytes] * 2, "label": [10, 9]}).to_parquet(tmp_path / "t.parquet")
    dataset = read_dataset(tmp_path / "t.parquet")
    assert dataset.hierarchy.fine == ["9", "10"] and dataset.train.decode_images(np.arange(2), (2, 2)).shape == (
        2,
        2,
        2,
        3,
    )


def test_torch_dataset_reads_class_names_and_tensors(tmp_path):
    image_folder = torchvision.datasets.ImageFolder(write_tree(tmp_path, "b/1.png", "a/2.png"))
    assert read_dataset(image_folder).hierarchy.fine == ["a", "b"]
    dataset = read_dataset([(torch.full((3, 4, 4), n / 255), torch.tensor(n), n % 2) for n in range(12)])
    assert dataset.train.labels.tolist() == list(range(12)) and dataset.hierarchy.coarse == ["0", "1"] * 6
    assert dataset.train.decode_images(np.arange(12), (1, 1))[:, 0, 0, 0].tolist() == list(range(12))
    with pytest.raises(UserError, match="Normalize"):
        read_dataset([(torch.randn(3, 4, 4), 0)])


def test_parquet_directory_reads_cifar100(shared_data):
    dataset = read_dataset(shared_data / "cifar100")
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (5000, 2000, 5000)
    assert np.bincount(dataset.hierarchy.parents).tolist() == [5] * 20
