"""Parse the annotation files that CUB-200-2011, Stanford Cars and FGVC-Aircraft are published with."""

from collections.abc import Sequence
from pathlib import Path

import scipy.io

from ...runtime.errors import UserError
from ..dataset import SPLITS
from ..decoding import is_image_path, walk_files
from ..hierarchy import ClassPath
from .table_files import read_text

Entry = tuple[str, Path, ClassPath]  # split, image, class path
AIRCRAFT_LEVELS = ("manufacturer", "family", "variant")


def read_cub(root: Path, encoding: str | None) -> list[Entry]:
    class_names = _read_values(root / "classes.txt", encoding)
    files = [root / name for name in ("images.txt", "image_class_labels.txt", "train_test_split.txt")]
    entries: list[Entry] = []
    for image, class_id, is_train in _join_files(files, encoding).values():
        if class_id not in class_names:
            raise UserError(f"{root / 'classes.txt'} lacks the class ID {class_id}")
        if is_train not in ("0", "1"):
            raise UserError(f"{files[2]} must mark each image with 0 or 1, got {is_train!r}")
        entries.append(("train" if is_train == "1" else "test", root / "images" / image, (class_names[class_id],)))
    return entries


def read_aircraft(root: Path, encoding: str | None) -> list[Entry]:
    """Images are found by ID, so they may be in class directories under `root` instead of in `images`."""
    image_directory = root / "images" if (root / "images").is_dir() else root
    images = {Path(file).stem: Path(file) for file in walk_files(str(image_directory)) if is_image_path(file)}
    entries = []
    class_paths: dict[str, ClassPath] = {}
    for split in SPLITS:
        files = [root / f"images_{level}_{split}.txt" for level in AIRCRAFT_LEVELS]
        for image_id, path in _join_files(files, encoding).items():
            if (first_path := class_paths.setdefault(path[-1], path)) != path:
                raise UserError(f"{root}: the variant {path[-1]!r} is under both {first_path[:-1]} and {path[:-1]}")
            entries.append((split, images.get(image_id, image_directory / f"{image_id}.jpg"), path))
    return entries


def read_cars(root: Path, encoding: str | None) -> list[Entry]:
    """Read `cars_annos.mat` with `car_ims`, or else `devkit` with `cars_train` and `cars_test`."""
    if (file := root / "cars_annos.mat").is_file():
        rows = _read_car_rows(file, file, ["relative_im_path", "test"])
        return [("test" if is_test == "1" else "train", root / image, path) for path, (image, is_test) in rows]
    files = {"train": root / "devkit" / "cars_train_annos.mat", "test": root / "cars_test_annos_withlabels.mat"}
    return [
        (split, root / f"cars_{split}" / image, path)
        for split, file in files.items()
        for path, (image,) in _read_car_rows(file, root / "devkit" / "cars_meta.mat", ["fname"])
    ]


def _read_car_rows(file: Path, names_file: Path, fields: Sequence[str]) -> list[tuple[ClassPath, list[str]]]:
    """Return the class path of each annotation in a MATLAB file, and its `fields` as text."""
    current_file = names_file
    try:
        names = scipy.io.loadmat(str(names_file), squeeze_me=True)["class_names"]
        paths = {class_id: (str(name),) for class_id, name in enumerate(names.flat, 1)}
        current_file = file
        rows = scipy.io.loadmat(str(file), squeeze_me=True)["annotations"]
        return [(paths[row["class"]], [str(row[field]) for field in fields]) for row in rows.flat]
    except Exception as error:  # the parser raises many unrelated types for a corrupt file
        cause = f"it lacks the variable or class ID {error}" if isinstance(error, KeyError) else error
        raise UserError(f"cannot read {current_file} as Stanford Cars annotations: {cause}") from error


def _read_values(file: Path, encoding: str | None) -> dict[str, str]:
    """Return the value of each ID in a file whose lines are `ID value`."""
    values = {}
    for line_number, line in enumerate(read_text(file, encoding).splitlines(), 1):
        if cells := line.strip().split(maxsplit=1):
            if len(cells) != 2 or cells[0] in values:
                raise UserError(f"{file} line {line_number} must have a unique ID and a value, got {line!r}")
            values[cells[0]] = cells[1]
    return values


def _join_files(files: Sequence[Path], encoding: str | None) -> dict[str, tuple[str, ...]]:
    """Return each ID's value in each of `files`, which must list the same IDs."""
    columns = [_read_values(file, encoding) for file in files]
    image_ids = sorted(set().union(*columns))
    for file, values in zip(files, columns, strict=True):
        if missing_ids := [image_id for image_id in image_ids if image_id not in values]:
            raise UserError(f"{file} lacks {len(missing_ids)} of the image IDs, such as {missing_ids[0]}")
    return {image_id: tuple(values[image_id] for values in columns) for image_id in image_ids}
