"""Download and read the Grocery Store Dataset (Klasson, Zhang and Kjellström, 2019)."""

import hashlib
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...runtime.errors import UserError
from ..dataset import SPLITS, DatasetManifest
from ..decoding import is_image_path
from ..hierarchy import parse_integer
from .columns import ColumnNames
from .downloads import download_file, extract_archive, populate_cache
from .rows import normalize_label
from .table_files import load_table, read_text

NAME = "grocery"
COMMIT = "fc80ba90f803d79d0383df52c5a4ac5de99ff6fc"
URL = f"https://github.com/marcusklasson/GroceryStoreDataset/archive/{COMMIT}.tar.gz"
DIGEST = "0555a1097124b5385f71c2e16294db4a7498846530da49452c06e378112428c2"


@dataclass(frozen=True)
class ClassColumns(ColumnNames):
    fine: str = "Class Name (str)"
    coarse: str = "Coarse Class Name (str)"
    class_id: str = "Class ID (int)"


def is_grocery_directory(directory: Path) -> bool:
    return all((directory / file).is_file() for file in ("classes.csv", *(f"{split}.txt" for split in SPLITS)))


def _read_entries(directory: Path, encoding: str | None) -> list[tuple[str, str, int]]:
    """Return (split, image, fine ID) from the list files, because directory names differ between splits."""
    entries = []
    for split in SPLITS:
        file = directory / f"{split}.txt"
        is_title = True  # until the first line that names an image
        lines = read_text(file, encoding).rstrip().splitlines()
        for line_number, line in enumerate(lines, 1):
            cells = [cell.strip().strip('"').strip() for cell in re.split("[,;\t|]", line)]
            is_title = is_title and not any(map(is_image_path, cells))
            if len(cells) >= 3 and not is_title and (fine_id := parse_integer(cells[1])) is not None:
                entries.append((split, cells[0].replace("\\", "/"), fine_id))
            elif any(cells) and not is_title:
                raise UserError(f"{file} line {line_number} is not 'path, fine id, coarse id'")
        if is_title and lines:
            raise UserError(f"{file} has no line of the form 'path, fine id, coarse id'")
    return entries


def _read_classes(directory: Path, encoding: str | None) -> dict[int, tuple[str, str]]:
    """Return the (coarse name, fine name) of each fine ID."""
    classes: dict[int, tuple[str, str]] = {}
    find_indices = partial(ClassColumns().find_indices, roles=("fine", "coarse", "class_id"))
    table = load_table(directory / "classes.csv", find_indices, encoding)
    for location, row in table.select_rows(find_indices(table.header)):
        class_id = parse_integer(row["class_id"])
        if class_id is None or class_id in classes:
            raise UserError(f"{location}: the class ID must be a unique integer, got {row['class_id']!r}")
        classes[class_id] = (normalize_label(row["coarse"]), normalize_label(row["fine"]))
    return classes


def hash_contents(directory: Path, encoding: str | None = None) -> str:
    """Hash every image and label. GitHub does not guarantee stable bytes for the archive itself."""
    hasher = hashlib.sha256(repr(sorted(_read_classes(directory, encoding).items())).encode())
    for entry in _read_entries(directory, encoding):
        image = directory / entry[1]
        hasher.update(repr(entry).encode() + hashlib.sha256(image.read_bytes() if image.is_file() else b"").digest())
    return hasher.hexdigest()


def read_directory(directory: Path, encoding: str | None = None) -> DatasetManifest:
    """Read a copy of the dataset. Its name is `grocery` if it matches `DIGEST`, and `grocery-modified` otherwise."""
    classes, entries = _read_classes(directory, encoding), _read_entries(directory, encoding)
    if unknown_ids := sorted({fine for *_, fine in entries} - classes.keys()):
        raise UserError(f"{directory / 'classes.csv'} lacks the class ids {unknown_ids}")
    # The top directory (Fruit, Packages or Vegetables) is a third level.
    top_names = {fine: Path(image).parts[1:2] for _, image, fine in entries}
    paths = {fine: (*top_names[fine], *classes[fine]) for fine in sorted(top_names)}
    name = NAME if hash_contents(directory, encoding) == DIGEST else f"{NAME}-modified"
    samples = [(split, str(directory / image), paths[fine]) for split, image, fine in entries]
    manifest = DatasetManifest.from_entries(name, samples)
    manifest.classes = list(dict.fromkeys(paths.values()))
    manifest.is_named = name == NAME
    return manifest


def download() -> Path:
    """Return the dataset's directory in the cache, downloading it if it is absent."""
    return populate_cache(NAME, COMMIT, _download_and_verify)


def _download_and_verify(staging_directory: Path) -> Path:
    extract_archive(download_file(URL, staging_directory), staging_directory)
    extracted = next(staging_directory.glob("*/dataset"), None)
    if extracted is None or not is_grocery_directory(extracted) or hash_contents(extracted) != DIGEST:
        raise UserError(f"{URL} does not contain the published Grocery data: its digest differs")
    return extracted
