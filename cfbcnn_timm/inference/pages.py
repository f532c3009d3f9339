"""Self-contained HTML pages with thumbnails."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from ..data.dataset import DatasetSplit
from ..runtime.errors import UserError
from ..runtime.files import write_text

THUMBNAIL_SIZE = (200, 200)


def validate_page_path(path: Path, command: str) -> None:
    """Reject `path` if it exists and is not a report of `command`."""
    marker = f'<!doctype html>\n<meta name="generator" content="cfbcnn {command}">'.encode()
    if path.is_dir() or (path.exists() and not path.read_bytes().startswith(marker)):
        raise UserError(f"{path} exists and is not a report of `cfbcnn {command}`; choose another path")


def write_page(path: Path, command: str, **values: Any) -> None:
    """Render the template of `command`. Bytes of a file name that are not valid Unicode become question marks."""
    validate_page_path(path, command)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    text = environment.get_template(f"{command}.html.jinja").render(command=command, **values)
    write_text(path, text.encode(errors="replace").decode())


def encode_thumbnails(images: DatasetSplit, indices: np.ndarray) -> list[str]:
    """Return a JPEG data URL for each of `indices`."""
    urls = []
    for pixels in images.decode_images(indices, THUMBNAIL_SIZE).numpy():
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=80)
        urls.append(f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}")
    return urls
