"""Images that are PIL images, arrays or tensors. They get the same preprocessing as files."""

import io
import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..runtime.errors import UserError

CHANNEL_COUNTS = (1, 2, 3, 4)


def convert_image(image: Any) -> str | bytes | Image.Image:
    """Return a source for `decode_image`, given a path, bytes, a PIL image, an array or a tensor."""
    if isinstance(image, str | os.PathLike):
        return os.fsdecode(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, torch.Tensor):
        pixels = image.detach().cpu()
        image = _convert_array((pixels.float() if pixels.is_floating_point() else pixels).numpy(), channel_axes=(0, 2))
    elif isinstance(image, np.ndarray):
        image = _convert_array(image, channel_axes=(2, 0))
    if not isinstance(image, Image.Image):
        raise UserError(
            f"an image must be a path, bytes, a PIL image, an array or a tensor, got {type(image).__name__}"
        )
    return image


def encode_image(image: Any) -> str | bytes:
    """Like `convert_image`, but pixels are encoded losslessly, so that a table can hold them."""
    image = convert_image(image)
    if not isinstance(image, Image.Image):
        return image
    buffer = io.BytesIO()
    if image.mode in ("I", "F"):  # PNG has no 32-bit modes
        image.save(buffer, "TIFF")
    else:
        converted = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV", "LAB", "RGBX") else image
        converted.save(buffer, "PNG", compress_level=1, exif=image.getexif())
    return buffer.getvalue()


def _convert_array(pixels: np.ndarray, *, channel_axes: tuple[int, int]) -> Image.Image:
    """Convert (H, W), (C, H, W) or (H, W, C) pixels. The first plausible axis in `channel_axes` has the channels."""
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels, channel_axes = pixels[..., None], (2, 0)
    axis = next((axis for axis in channel_axes if pixels.ndim == 3 and pixels.shape[axis] in CHANNEL_COUNTS), None)
    if axis is None or not pixels.size:
        raise UserError(f"an image must have shape (H, W), (C, H, W) or (H, W, C) with 1 to 4 channels, got {shape}")
    pixels = np.moveaxis(pixels, axis, 2)
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.ndim == 2):
        return Image.fromarray(pixels)
    maximum = 1 if pixels.dtype.kind in "fb" else 255
    if not 0 <= pixels.min() <= pixels.max() <= maximum:
        raise UserError(
            f"{pixels.dtype} pixels must be in [0, {maximum}], got [{pixels.min():.3g}, {pixels.max():.3g}]; "
            "remove Normalize from the transform, or convert to uint8"
        )
    return Image.fromarray((pixels * (255 / maximum)).round().astype(np.uint8))
