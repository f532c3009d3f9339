"""Atomic writes."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from .errors import UserError

TEMPORARY_SUFFIX = ".cfbcnn-draft"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. Rename it to `path` on success, and delete it if the block raises an exception."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # from the umask, which safetensors ignores
        temporary_path.unlink()
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())  # otherwise a power failure could leave `path` with empty blocks
            temporary_path.chmod(mode)
        temporary_path.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        elif temporary_path.exists():
            temporary_path.unlink()


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding=encoding, newline="")
