import functools
import hashlib
import http.server
import shutil
import tarfile
import threading
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import scipy.io

from cfbcnn_timm import UserError
from cfbcnn_timm.data import sources
from cfbcnn_timm.data.dataset import SPLITS, LabeledDataset
from cfbcnn_timm.data.sources import downloads, fine_grained
from cfbcnn_timm.runtime.hashing import compute_hash

BIRDS = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "004.Groove_billed_Ani"]
CARS = [
    "AM General Hummer SUV 2000",
    "Acura RL Sedan 2012",
    "Acura TL Sedan 2012",
    "Ram C_V Cargo Van Minivan 2012",
    "smart fortwo Convertible 2012",
]
AIRCRAFT = [
    ("Boeing", "Boeing 737", "737-200"),
    ("Boeing", "Boeing 737", "737-300"),
    ("McDonnell Douglas", "F/A-18", "F/A-18"),
]
LABELS = {"cub": dict(zip(BIRDS, [0, 1, 3], strict=True)), "cars": dict(zip(CARS, [0, 1, 2, 173, 195], strict=True))}


def list_samples(class_names, splits=("train", "test")):
    """Return (split, class name, file contents) for two images of each class in each split. No test decodes them."""
    return [(split, name, f"{split} {name} {n}".encode()) for split in splits for name in class_names for n in range(2)]


def compute_object_id(contents):
    return hashlib.sha1(f"blob {len(contents)}\0".encode() + contents).hexdigest()


def write_file(file, contents):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(contents)


def append_line(file, line):
    with file.open("a") as output:
        output.write(f"{line}\n")


def write_class_directories(root, class_names, splits=("train", "test"), rename=str):
    for index, (split, name, contents) in enumerate(list_samples(class_names, splits)):
        write_file(root / split / rename(name) / f"{index}.jpg", contents)
    return root


def write_cub(root, class_names=BIRDS):
    for index, (split, name, contents) in enumerate(reversed(list_samples(class_names)), 1):
        write_file(root / "images" / name / f"{index}.jpg", contents)
        append_line(root / "images.txt", f"{index} {name}/{index}.jpg")
        append_line(root / "image_class_labels.txt", f"{index} {class_names.index(name) + 1}")
        append_line(root / "train_test_split.txt", f"{index} {int(split == 'train')}")
    for class_id, name in enumerate(class_names, 1):
        append_line(root / "classes.txt", f"{class_id} {name}")
    return root


def write_cars(root, *, has_devkit):
    rows = []
    for index, (split, name, contents) in enumerate(reversed(list_samples(CARS))):
        image = f"cars_{split}/{index}.jpg" if has_devkit else f"car_ims/{index}.jpg"
        write_file(root / image, contents)
        rows.append((image, f"{index}.jpg", np.uint8(CARS.index(name) + 1), np.uint8(split == "test")))
    rows = np.array(rows, [(field, object) for field in ("relative_im_path", "fname", "class", "test")])
    class_names = np.array([name.replace("_", "/") for name in CARS], object)
    if has_devkit:
        (root / "devkit").mkdir()
        scipy.io.savemat(root / "devkit" / "cars_meta.mat", {"class_names": class_names})
        scipy.io.savemat(root / "devkit" / "cars_train_annos.mat", {"annotations": rows[rows["test"] == 0]})
        scipy.io.savemat(root / "cars_test_annos_withlabels.mat", {"annotations": rows[rows["test"] == 1]})
    else:
        scipy.io.savemat(root / "cars_annos.mat", {"annotations": rows, "class_names": class_names})
    return root


def write_cars_shards(root):
    root.mkdir(exist_ok=True)
    class_names = [path[-1].replace("_", "/") for path in fine_grained.read_taxonomy("cars")]
    features = datasets.Features(image=datasets.Image(decode=False), label=datasets.ClassLabel(names=class_names))
    for split in ("train", "test"):
        samples = list_samples(CARS, [split])[::-1]
        rows = [{"image": {"bytes": contents}, "label": LABELS["cars"][name]} for _, name, contents in samples]
        datasets.Dataset.from_list(rows, features).to_parquet(root / f"{split}-00000-of-00001.parquet")
    return root


def write_aircraft(root):
    for index, (split, path, contents) in enumerate(list_samples(AIRCRAFT[::-1], SPLITS)):
        write_file(root / "images" / f"{index:07}.jpg", contents)
        for level, name in zip(("manufacturer", "family", "variant"), path, strict=True):
            append_line(root / f"images_{level}_{split}.txt", f"{index:07} {name}")
    return root


def read_dataset(data):
    return LabeledDataset.from_manifest(sources.read_manifest(data))


def assert_is_complete(data, name):
    """Assert the name, the classes, and the images of each split in order."""
    dataset = read_dataset(data)
    assert (dataset.name, dataset.is_named, dataset.errors, dataset.warnings) == (name, True, [], [])
    classes, coarse_names, upper_levels = {
        "cub": (BIRDS, ["Diomedeidae"] * 2 + ["Cuculidae"], [["Procellariiformes"] * 2 + ["Cuculiformes"]]),
        "cars": (CARS, ["AM General", "Acura", "Acura", "Ram", "smart"], []),
        "aircraft": (AIRCRAFT, ["Boeing 737"] * 2 + ["F/A-18"], [["Boeing"] * 2 + ["McDonnell Douglas"]]),
    }[name]
    assert dataset.hierarchy.fine == (["737-200", "737-300", "F/A-18"] if name == "aircraft" else classes)
    assert (dataset.hierarchy.coarse, dataset.hierarchy.upper) == (coarse_names, upper_levels)
    for split in SPLITS if name == "aircraft" else ("train", "test"):
        images = getattr(dataset, split)
        expected = sorted(
            (classes.index(class_name), compute_object_id(contents), hashlib.sha256(contents).hexdigest())
            for _, class_name, contents in list_samples(classes, [split])
        )
        assert images.labels.tolist() == [row[0] for row in expected]
        assert images.hash_contents(np.arange(len(images))) == [row[2] for row in expected]


@pytest.fixture(autouse=True)
def small_datasets(monkeypatch):
    """Describe the fixtures as the complete datasets, with no URLs. Return the descriptions by name."""
    cub, cars, aircraft = fine_grained.DATASETS
    descriptions = {"aircraft": replace(aircraft, checksums={}, image_counts=dict.fromkeys(SPLITS, 6), class_count=3)}
    for dataset in (cub, cars):
        labels = LABELS[dataset.name]
        keys = {
            split: sorted((labels[name], compute_object_id(data)) for _, name, data in list_samples(labels, [split]))
            for split in ("train", "test")
        }
        counts = dict.fromkeys(keys, 2 * len(labels))
        descriptions[dataset.name] = replace(
            dataset, checksums={}, image_counts=counts, class_count=len(labels), digest=compute_hash(keys)
        )
    monkeypatch.setattr(fine_grained, "DATASETS", tuple(descriptions.values()))
    for name, dataset in descriptions.items():
        assert sources.NAMED_DATASETS[name].args[0].name == name
        monkeypatch.setitem(sources.NAMED_DATASETS, name, functools.partial(fine_grained.read_download, dataset))
    return descriptions


@pytest.fixture
def publish_dataset(tmp_path, monkeypatch, small_datasets):
    """Yield a function that serves a dataset's files on loopback, and returns them and the request log."""
    server_directory, requests = tmp_path / "server", []
    server_directory.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

    def publish_files(name):
        if name == "cars":
            write_cars_shards(server_directory)
        else:
            write, root = {
                "cub": (write_cub, "CUB_200_2011"),
                "aircraft": (write_aircraft, "fgvc-aircraft-2013b/data"),
            }[name]
            with tarfile.open(server_directory / "archive.tgz", "w:gz") as archive:
                archive.add(write(tmp_path / "source"), root)
        files = sorted(server_directory.iterdir())
        for file in files:
            url = f"http://127.0.0.1:{server.server_port}/{file.name}"
            small_datasets[name].checksums[url] = hashlib.sha256(file.read_bytes()).hexdigest()
        return files, requests

    get_cache_path = functools.partial(downloads.cached_assets_path, assets_dir=tmp_path / "cache")
    monkeypatch.setattr(downloads, "cached_assets_path", get_cache_path)
    monkeypatch.chdir(tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=server_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield publish_files
        server.shutdown()


@pytest.mark.parametrize(("name", "expected_counts"), [("cub", [13, 37, 200]), ("cars", [49, 196])])
def test_taxonomy_is_a_tree_of_the_published_size(name, expected_counts):
    paths = fine_grained.read_taxonomy(name)
    assert [len(set(level)) for level in zip(*paths, strict=True)] == expected_counts
    assert [len({path[: n + 1] for path in paths}) for n in range(len(paths[0]))] == expected_counts


@pytest.mark.parametrize("name", ["cub", "cars", "aircraft"])
def test_download_is_cached(publish_dataset, name):
    files, requests = publish_dataset(name)
    for _ in range(2):
        assert_is_complete(name, name)
    assert requests == [f"/{file.name}" for file in files]
    next(Path("cache").rglob("*.jpg")).unlink()
    assert sources.read_manifest(name).name == f"{name}-modified"


@pytest.mark.parametrize("name", ["cub", "cars"])
def test_failed_download_caches_nothing(publish_dataset, name):
    file = publish_dataset(name)[0][-1]
    contents = file.read_bytes()
    file.unlink()
    with pytest.raises(UserError, match=rf"cannot download .*{file.name}: HTTP Error 404"):
        sources.read_manifest(name)
    file.write_bytes(contents[:-1])
    with pytest.raises(UserError, match=f"expected SHA-256 {hashlib.sha256(contents).hexdigest()}, got"):
        sources.read_manifest(name)
    assert [path for path in Path("cache").glob("*/*/*/*") if path.suffix != ".lock"] == []
    file.write_bytes(contents)
    assert_is_complete(name, name)


def test_every_cub_layout_reads_identically(tmp_path):
    assert_is_complete(write_cub(tmp_path / "original" / "CUB_200_2011"), "cub")
    assert_is_complete(tmp_path / "original", "cub")
    assert_is_complete(write_class_directories(tmp_path / "birds", BIRDS), "cub")
    shutil.rmtree(write_cub(tmp_path / "birds") / "images")
    assert sources.read_manifest(tmp_path / "birds").name == "cub"


def test_every_cars_layout_reads_identically(tmp_path, monkeypatch):
    assert_is_complete(write_cars(tmp_path / "combined", has_devkit=False), "cars")
    assert_is_complete(write_cars(tmp_path / "torchvision" / "stanford_cars", has_devkit=True).parent, "cars")
    for index, separator in enumerate("_-/"):
        root = write_class_directories(
            tmp_path / str(index), CARS, rename=lambda name, s=separator: name.replace("_", s)
        )
        assert_is_complete(root, "cars")
    assert_is_complete(write_cars_shards(tmp_path / "shards"), "cars")
    splits = {
        file.name.partition("-")[0]: datasets.Dataset.from_parquet(str(file), cache_dir=str(tmp_path / "cache"))
        for file in (tmp_path / "shards").iterdir()
    }
    monkeypatch.setattr(datasets, "load_dataset", {"someone/cars": splits}.__getitem__)
    assert_is_complete("someone/cars", "cars")


def test_every_aircraft_layout_reads_identically(tmp_path):
    root = write_aircraft(tmp_path / "fgvc-aircraft-2013b" / "data")
    for directory in (root, root.parent, tmp_path):
        assert_is_complete(directory, "aircraft")
    for index, (split, path, _) in enumerate(list_samples(AIRCRAFT[::-1], ["train", "train", "test"])):
        (root / split / path[-1]).mkdir(parents=True, exist_ok=True)
        shutil.move(root / "images" / f"{index:07}.jpg", root / split / path[-1])
    (root / "images").rmdir()
    assert_is_complete(root, "aircraft")


@pytest.mark.parametrize("edit", ["delete", "re-encode", "relabel", "add a split"])
def test_edited_copy_is_modified(tmp_path, edit):
    image = write_class_directories(tmp_path, BIRDS) / "train" / BIRDS[0] / "0.jpg"
    {
        "delete": image.unlink,
        "re-encode": lambda: image.write_bytes(b"other"),
        "relabel": lambda: shutil.move(image, tmp_path / "train" / BIRDS[1]),
        "add a split": lambda: write_class_directories(tmp_path, BIRDS, ["val"]),
    }[edit]()
    dataset = read_dataset(tmp_path)
    assert (dataset.name, dataset.is_named, dataset.errors) == ("cub-modified", False, [])


def test_missing_listed_images_are_skipped(tmp_path):
    image = write_aircraft(tmp_path) / "images" / "0000000.jpg"
    image.unlink()
    dataset = read_dataset(tmp_path)
    assert (dataset.name, dataset.is_named, len(dataset.train)) == ("aircraft-modified", False, 5)
    assert dataset.warnings == [f"skipped 1 listed images that do not exist, such as {image}"]
    shutil.rmtree(image.parent)
    with pytest.raises(UserError, match="has none of the 18 images that its annotations list"):
        sources.read_manifest(tmp_path)


def test_subset_gets_taxonomy_that_a_hierarchy_table_overrides(tmp_path):
    write_class_directories(tmp_path, BIRDS[1:], ["train"])
    for directory in (tmp_path, tmp_path / "train"):
        dataset = read_dataset(directory)
        assert (dataset.name, dataset.is_named) == ("cub-modified", False)
        assert (dataset.hierarchy.fine, dataset.hierarchy.coarse) == (BIRDS[1:], ["Diomedeidae", "Cuculidae"])
    hierarchy = dataset.hierarchy.regroup({BIRDS[1]: ("sea",), BIRDS[2]: ("land",)})
    assert (hierarchy.coarse, hierarchy.upper) == (["sea", "land"], [])


@pytest.mark.parametrize(
    "class_names",
    [
        ["Laysan_Albatross", "Sooty_Albatross"],
        [*BIRDS, "201.Dodo"],
        CARS[:4],
        [f"group {index % 2}/{name}" for index, name in enumerate(CARS)],
        ["737-200", "737-300", "A320"],
    ],
)
def test_unrelated_directory_is_unchanged_and_not_hashed(tmp_path, monkeypatch, class_names):
    monkeypatch.delattr(fine_grained, "_hash_images")
    dataset = read_dataset(write_class_directories(tmp_path / "images", class_names))
    assert (dataset.name, dataset.is_named) == ("images", False)
    assert dataset.hierarchy.paths == sorted(name.split("/") for name in class_names)


def test_other_classes_in_cub_format_keep_their_name(tmp_path):
    dataset = read_dataset(write_cub(tmp_path / "pets", ["cat", "dog"]))
    assert (dataset.name, dataset.is_named, len(dataset.test)) == ("pets", False, 4)
    assert dataset.hierarchy.paths == [["cat"], ["dog"]]


@pytest.mark.parametrize(
    ("write", "file_name", "text", "expected_message"),
    [
        (write_cub, "images.txt", None, r"cannot read .*images\.txt: No such file"),
        (write_cub, "images.txt", "1 a.jpg\n2\n", r"images\.txt line 2 must have a unique ID and a value, got '2'"),
        (write_cub, "images.txt", "1 a.jpg\n1 b.jpg\n", r"images\.txt line 2 must have a unique ID"),
        (write_cub, "train_test_split.txt", "1 0\n", r"split\.txt lacks 11 of the image IDs, such as 10"),
        (write_cub, "train_test_split.txt", "".join(f"{n + 1} 2\n" for n in range(12)), "with 0 or 1, got '2'"),
        (write_cub, "classes.txt", "1 a\n2 b\n", r"classes\.txt lacks the class ID 3"),
        (write_aircraft, "images_family_val.txt", None, r"cannot read .*images_family_val\.txt"),
        (
            write_aircraft,
            "images_family_train.txt",
            "".join(f"{n:07} {n}\n" for n in range(6)),
            "'F/A-18' is under both",
        ),
        (functools.partial(write_cars, has_devkit=False), "cars_annos.mat", "text", r"cannot read .*cars_annos\.mat"),
        (functools.partial(write_cars, has_devkit=True), "cars_test_annos_withlabels.mat", None, r"withlabels\.mat as"),
    ],
)
def test_invalid_annotation_file_is_named_in_error(tmp_path, write, file_name, text, expected_message):
    file = write(tmp_path) / file_name
    file.unlink()
    if text is not None:
        file.write_text(text)
    with pytest.raises(UserError, match=expected_message):
        sources.read_manifest(tmp_path)
