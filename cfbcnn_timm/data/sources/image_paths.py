"""Resolve the image paths in a table to files."""

import os
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path


def resolve_image_paths(directory: Path, cells: Sequence[str]) -> list[str]:
    """Return the path of each cell relative to `directory`.

    A path that does not exist resolves to the one file whose name differs only in letter case or Unicode
    normalization, as it does on macOS and Windows. A missing file is reported when it is decoded.
    """

    @cache
    def list_entries(parent: Path) -> dict[str, list[Path]]:
        entries: dict[str, list[Path]] = {}
        for entry in parent.glob("*"):
            entries.setdefault(_fold_name(entry.name), []).append(entry)
        return entries

    def resolve_path(path: Path) -> Path:
        if os.path.lexists(path) or path == path.parent:
            return path
        parent = resolve_path(path.parent)
        matches = list_entries(parent).get(_fold_name(path.name), []) if os.path.lexists(parent) else []
        return matches[0] if len(matches) == 1 else parent / path.name

    return [str(resolve_path(directory / cell.replace("\\", "/"))) for cell in cells]


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
