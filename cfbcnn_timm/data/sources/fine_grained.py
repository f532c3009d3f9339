"""CUB-200-2011, Stanford Cars and FGVC-Aircraft: download them, recognize copies, and apply their taxonomies."""

import csv
import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path

import datasets
import pyarrow.parquet
from huggingface_hub import hf_hub_url

from ...runtime.errors import UserError
from ...runtime.hashing import compute_hash
from ..dataset import SPLITS, DatasetManifest
from ..hierarchy import ClassPath
from . import annotations
from .columns import ColumnNames
from .directory import read_directory
from .downloads import download_file, extract_archive, populate_cache

CARS_REPOSITORY = "tanganke/stanford_cars"
CARS_REVISION = "9abf6cf7d6dfa7b95152a0d6e791ea9435b47a40"
CARS_CHECKSUMS = {
    "train-00000-of-00002.parquet": "b35f21fdeda40973f3b3e1d17bd7a0d2baf8ef249777fc0a0ea7c33c63fa718e",
    "train-00001-of-00002.parquet": "b8fc512aac709672c09f17a1b5ee7ae47585894ca52be753cd4e3af726fdef77",
    "test-00000-of-00002.parquet": "ddb15e6a44573203cc1be170be2f05d1e34b22532d37579a6d53cfd05c21485a",
    "test-00001-of-00002.parquet": "22c54046e4beaeb01d4a6daa72a39c5af50feda6850dbf2b0f784cabf865ccaa",
}


@dataclass(frozen=True, kw_only=True)
class FineGrainedDataset:
    name: str
    checksums: Mapping[str, str]  # the SHA-256 of each URL to download
    unpack: Callable[[Path, Path], None] = extract_archive  # from a downloaded file into a directory
    marker_files: tuple[str, ...]  # any of these identifies the directory of the annotations
    subdirectories: tuple[str, ...]  # where that directory may be, besides the given path
    read_annotations: Callable[[Path, str | None], list[annotations.Entry]]
    image_counts: Mapping[str, int]
    class_count: int
    digest: str | None = None  # of the images, labels and splits; see `_identify_manifest`
    # The number of matching class names that identifies a copy. None if the taxonomy is in the annotations.
    min_class_count: int | None = None


def _unpack_cars_shard(file: Path, output_directory: Path) -> None:
    """Write a Parquet shard's images to class directories, so that they are not held in memory."""
    split, class_paths = file.name.partition("-")[0], read_taxonomy("cars")
    with pyarrow.parquet.ParquetFile(file) as shard:
        rows = (row for batch in shard.iter_batches(batch_size=64) for row in batch.to_pylist())
        for index, row in enumerate(rows):
            directory = output_directory / split / class_paths[row["label"]][-1]
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{file.stem}-{index}.jpg").write_bytes(row["image"]["bytes"])


DATASETS = (
    FineGrainedDataset(
        name="cub",
        checksums={
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz": (
                "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081"
            )
        },
        marker_files=("image_class_labels.txt",),
        subdirectories=("CUB_200_2011",),
        read_annotations=annotations.read_cub,
        image_counts={"train": 5994, "test": 5794},
        class_count=200,
        digest="e62caa76221a620aad36",
        min_class_count=2,  # the names include the class number
    ),
    FineGrainedDataset(
        name="cars",
        checksums={
            hf_hub_url(CARS_REPOSITORY, f"data/{name}", repo_type="dataset", revision=CARS_REVISION): checksum
            for name, checksum in CARS_CHECKSUMS.items()
        },
        unpack=_unpack_cars_shard,
        marker_files=("cars_annos.mat", "devkit/cars_meta.mat"),
        subdirectories=("stanford_cars",),
        read_annotations=annotations.read_cars,
        image_counts={"train": 8144, "test": 8041},
        class_count=196,
        digest="86b69877a9e93c94fba4",
        min_class_count=5,  # a few names of the form "make model body year" may match by coincidence
    ),
    FineGrainedDataset(
        name="aircraft",
        checksums={
            "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz": (
                "e4e323d410e29f0370c81eabdcbb0e2b813acea1de22891b70b58ff41bfc9834"
            )
        },
        marker_files=("images_variant_train.txt",),
        subdirectories=("data", "fgvc-aircraft-2013b/data"),
        read_annotations=annotations.read_aircraft,
        image_counts={"train": 3334, "val": 3333, "test": 3333},
        class_count=100,
    ),
)


@cache
def read_taxonomy(name: str) -> tuple[ClassPath, ...]:
    """Return the class paths of `cub` or `cars`, in the official order."""
    lines = (files(__package__) / "taxonomies" / f"{name}.csv").read_text(encoding="utf-8").splitlines()
    return tuple(map(tuple, csv.reader(lines[1:])))


def read_download(dataset: FineGrainedDataset) -> DatasetManifest:
    """Read `dataset` from the cache, downloading it if it is absent."""

    def download_files(staging_directory: Path) -> Path:
        for url, checksum in dataset.checksums.items():
            file = download_file(url, staging_directory, checksum)
            dataset.unpack(file, staging_directory / dataset.name)
            file.unlink()
        return staging_directory / dataset.name

    directory = populate_cache(dataset.name, compute_hash(*dataset.checksums.values()), download_files)
    manifest = _read_annotated_images(dataset, directory, None) or read_directory(directory, ColumnNames(), None)
    # The checksums have verified the contents.
    return _identify_manifest(replace(dataset, digest=None), manifest) or manifest


def read_original_layout(directory: Path, encoding: str | None) -> DatasetManifest | None:
    """Read `directory` if it has the annotation files of one of `DATASETS`, and else return None."""
    for dataset in DATASETS:
        if manifest := _read_annotated_images(dataset, directory, encoding):
            return _identify_manifest(dataset, manifest) or manifest
    return None


def recognize_copy(manifest: DatasetManifest) -> DatasetManifest:
    """Return `manifest` with a name and a taxonomy if its class names are those of CUB or Cars, and else unchanged."""
    for dataset in DATASETS:
        if dataset.min_class_count and (copy := _identify_manifest(dataset, manifest, dataset.min_class_count)):
            return copy
    return manifest


def _read_annotated_images(
    dataset: FineGrainedDataset, directory: Path, encoding: str | None
) -> DatasetManifest | None:
    roots = (directory / name for name in (".", *dataset.subdirectories))
    root = next((root for root in roots if any((root / name).is_file() for name in dataset.marker_files)), None)
    if root is None:
        return None
    entries = dataset.read_annotations(root, encoding)
    missing_images = {image for _, image, _ in entries if not image.is_file()}
    samples = [(split, str(image), path) for split, image, path in entries if image not in missing_images]
    example = f", such as {min(missing_images)}" if missing_images else ""
    if not samples and (directory / "train").is_dir():  # the images were moved to class directories
        return None
    if not samples:
        raise UserError(f"{root} has none of the {len(entries)} images that its annotations list{example}")
    manifest = DatasetManifest.from_entries(directory.resolve().name, samples)
    if missing_images:
        manifest.warnings.append(f"skipped {len(missing_images)} listed images that do not exist{example}")
    return manifest


def _identify_manifest(
    dataset: FineGrainedDataset, manifest: DatasetManifest, min_class_count: int = 1
) -> DatasetManifest | None:
    """Return `manifest` as a copy of `dataset`, or None if it has any other class or fewer than `min_class_count`.

    Images are sorted by class and content hash, because file names and list order differ between layouts.
    """
    source_paths = {path for _, paths in manifest.splits.values() for path in paths}
    if dataset.min_class_count is None:
        classes = sorted(source_paths)
        labels = {path: label for label, path in enumerate(classes)}
    else:
        classes = list(read_taxonomy(dataset.name))
        labels = _match_classes(source_paths, classes)
    class_count = len(set(labels.values()))
    if len(labels) < len(source_paths) or class_count < min_class_count:
        return None
    splits, sort_keys = {}, {}
    for split in filter(manifest.splits.__contains__, SPLITS):
        images, paths = manifest.splits[split]
        keys = list(zip((labels[path] for path in paths), _hash_images(images), strict=True))
        indices = sorted(range(len(keys)), key=keys.__getitem__)
        sort_keys[split] = [keys[index] for index in indices]
        splits[split] = (images.select(indices, keep_in_memory=True), [classes[label] for label, _ in sort_keys[split]])
    is_named = (
        {split: len(keys) for split, keys in sort_keys.items()} == dataset.image_counts
        and class_count == dataset.class_count
        and dataset.digest in (None, compute_hash(sort_keys))
    )
    name = dataset.name if is_named else f"{dataset.name}-modified"
    return replace(manifest, name=name, splits=splits, classes=classes, is_named=is_named, depth_error=None)


def _match_classes(source_paths: set[ClassPath], classes: list[ClassPath]) -> dict[ClassPath, int]:
    """Return the index in `classes` of each source path that is a class's name, in any case and punctuation."""

    def fold_name(name: str) -> str:
        return re.sub(r"[\W_]", "", name).casefold()

    if all(len(path) > 1 for path in source_paths):  # the source has its own hierarchy
        return {}
    labels = {fold_name(path[-1]): label for label, path in enumerate(classes)}
    # The slash in "Ram C/V" makes two directories of one name.
    return {path: labels[key] for path in source_paths if (key := fold_name("/".join(path))) in labels}


def _hash_images(images: datasets.Dataset) -> list[str]:
    """Return each file's Git object ID, so that a digest can be computed from the tree of a mirror in Git."""
    object_ids = []
    for batch in images.iter(batch_size=64):
        for cell in batch["image"]:
            contents = b""
            with suppress(OSError, TypeError, ValueError):  # decoding reports a missing or unreadable image
                contents = cell["bytes"] or Path(cell["path"]).read_bytes()
            object_ids.append(hashlib.sha1(b"blob %d\0" % len(contents) + contents, usedforsecurity=False).hexdigest())
    return object_ids
