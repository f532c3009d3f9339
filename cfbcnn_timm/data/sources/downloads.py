"""Download, verify and extract the files of named datasets, and cache the result."""

import hashlib
import shutil
import tarfile
import urllib.request
import zlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError

from filelock import FileLock
from huggingface_hub import cached_assets_path
from tqdm import tqdm

from ...runtime.errors import UserError
from ...runtime.files import write_atomically

DOWNLOAD_TIMEOUT_SECONDS = 60


def populate_cache(name: str, version: str, populate: Callable[[Path], Path]) -> Path:
    """Return a dataset's directory in the Hugging Face assets cache. If it is absent, one process creates it.

    Args:
        name: The dataset's name.
        version: A file name that identifies the contents.
        populate: Writes into a staging directory, and returns the subdirectory to keep.
    """
    directory = cached_assets_path("cfbcnn-timm", name) / version
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with write_atomically(directory) as temporary_path, TemporaryDirectory(dir=directory.parent) as staging:
                shutil.move(populate(Path(staging)), temporary_path)
    return directory


def download_file(url: str, output_directory: Path, expected_sha256: str | None = None) -> Path:
    """Download `url` into `output_directory` and return the file. A failure or a checksum mismatch is a `UserError`."""
    # torchvision's download_url has no timeout, and retries a failed HTTPS request over HTTP.
    file = output_directory / url.rpartition("/")[2]
    request = urllib.request.Request(url, headers={"User-Agent": "cfbcnn-timm"})
    try:
        with (
            urllib.request.urlopen(request, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response,
            tqdm.wrapattr(response, "read", total=response.length, desc=file.name, disable=None) as stream,
            file.open("wb") as output,
        ):
            shutil.copyfileobj(stream, output)
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError):
            error.close()
        raise UserError(f"cannot download {url}: {error}") from error
    if expected_sha256:
        with file.open("rb") as contents:
            actual_sha256 = hashlib.file_digest(contents, "sha256").hexdigest()
        if actual_sha256 != expected_sha256:
            raise UserError(f"{url} is truncated or changed: expected SHA-256 {expected_sha256}, got {actual_sha256}")
    return file


def extract_archive(file: Path, output_directory: Path) -> None:
    try:
        shutil.unpack_archive(file, output_directory, "gztar", filter="data")
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"cannot extract {file.name}: {error}") from error
