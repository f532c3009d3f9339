"""The images that a caller passes: paths, directories, bytes, PIL images, arrays and tensors."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..data.decoding import ImageSource, may_be_image, walk_files
from ..data.image_objects import convert_image
from ..runtime.errors import UserError
from ..runtime.validation import validate_path

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def _is_pixel_data(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OUT")


def iterate_images(images: Any) -> Iterator[tuple[str, ImageSource]]:
    """Return an iterator of (name, source) for one image or many. A directory or a 4-D array stands for its images."""
    is_single = isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Image.Image)
    if is_single or _is_pixel_data(images):
        images = [images]
    elif not isinstance(images, Iterable):
        raise UserError(f"images must be an image or an iterable of images, got {type(images).__name__}")
    sources = (source for image in images for source in _expand_image(image))
    return ((source if isinstance(source, str) else f"image {index}", source) for index, source in enumerate(sources))


def _expand_image(image: Any) -> Iterator[ImageSource]:
    if isinstance(image, str | os.PathLike):
        return _expand_directory(validate_path("each of images", image))
    if isinstance(image, Image.Image):
        with suppress(OSError, ValueError):  # the decoder reports it
            image.load()  # here, because the decoder's threads could share one unread image
    return map(convert_image, image if _is_pixel_data(image) and image.ndim == 4 else [image])


def find_image_files(paths: Paths, parameter: str) -> Iterator[str]:
    """Return an iterator of `paths`, with directories expanded. Errors name the argument as `parameter`."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    elif isinstance(paths, bytes) or _is_pixel_data(paths) or not isinstance(paths, Iterable):
        raise UserError(f"{parameter} must be a path or an iterable of paths, got {type(paths).__name__}")
    return (file for path in paths for file in _expand_directory(validate_path(f"each of {parameter}", path)))


def _expand_directory(path: str) -> Iterator[str]:
    """Yield the images under `path`, or `path` itself if it has none, for the decoder to read or report."""
    # Unlike `Path.is_dir` on Python 3.12, `os.path.isdir` does not raise on an inaccessible path.
    files = filter(may_be_image, walk_files(path)) if os.path.isdir(path) else iter([])  # noqa: PTH112
    yield next(files, path)
    yield from files
