"""Find image files and decode them. Training and prediction both use `decode_image`."""

import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
import pillow_heif
import torch
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError
from timm.data.transforms_factory import transforms_imagenet_eval

from ..runtime.errors import UserError
from ..runtime.validation import RESIZE_MODES

MAX_PIXEL_COUNT = 250_000_000
MAX_METADATA_BYTES = 2**28
MAX_DIRECTORY_DEPTH = 32
MAX_CROP_ASPECT_RATIO = 100  # the whole image is resized before it is cropped
LARGE_PIXEL_COUNT = 64_000_000
MIN_16_BIT_PEAK = 2**12  # below it, an image is nearly black on the 16-bit scale
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw", ".nef"}
    | {".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
)
# JPEG XL and raw files count as images, so that they are reported as unreadable instead of skipped.
IMAGE_SUFFIXES = RAW_SUFFIXES.union(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif"},
    {".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jxl"},
)
# In a labeled dataset, files of these types are usually annotations or sources, so `is_image_path` excludes them.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".dcm", ".dds", ".eps", ".exr", ".fits", ".hdr", ".ico", ".j2k", ".jp2", ".jpf", ".jxr", ".pcx", ".psd", ".qoi"}
    | {".raw", ".svg", ".tga", ".xcf"}
)
RAW_FILE_ERROR = "a camera raw file or its thumbnail; convert it to JPEG, PNG or TIFF"
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

type ImageSource = str | bytes | Image.Image

pillow_heif.register_heif_opener()


class PillowSettings:
    """Raises Pillow's size limits and ignores its warnings about files, while any thread is inside the context.

    Both are process-wide, so the first thread to enter sets them and the last to exit restores them.
    """

    def __init__(self) -> None:
        self.lock, self.entry_count, self.exit_stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if self.entry_count == 0:
                self.exit_stack.enter_context(warnings.catch_warnings())
                for category in (UserWarning, Image.DecompressionBombWarning):
                    warnings.filterwarnings("ignore", category=category, module=r"PIL\.")
                for module, name, limit in (
                    (Image, "MAX_IMAGE_PIXELS", MAX_PIXEL_COUNT),
                    (PngImagePlugin, "MAX_TEXT_CHUNK", MAX_METADATA_BYTES),
                    (PngImagePlugin, "MAX_TEXT_MEMORY", MAX_METADATA_BYTES),
                ):
                    self.exit_stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, limit)
            self.entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self.lock:
            self.entry_count -= 1
            if self.entry_count == 0:
                self.exit_stack.close()


_pillow_settings = PillowSettings()
_large_image_semaphore = threading.Semaphore(2)  # a decoded 200-megapixel image takes 0.8 GB


def is_image_path(path: str) -> bool:
    return Path(path).suffix.lower() in IMAGE_SUFFIXES


def may_be_image(path: str) -> bool:
    """Return whether `path` has the suffix of any image format, the header of a supported one, or cannot be read."""
    if is_image_path(path) or Path(path).suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:
        return True
    try:
        if not Path(path).is_file():  # opening a named pipe would block
            return False
        with _pillow_settings, Image.open(path, formats=IMAGE_FORMATS):
            return True
    except Exception as error:  # text that starts like a BMP or PPM header fails in those parsers
        return isinstance(error, PermissionError | Image.DecompressionBombError)


def walk_files(directory: str, _ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the visible files under `directory`, sorted by name and prefixed with it. Symlinks are followed."""
    real_path = Path(directory).resolve()
    if real_path in _ancestors:
        return
    if len(_ancestors) > MAX_DIRECTORY_DEPTH:
        raise UserError(f"{directory} is more than {MAX_DIRECTORY_DEPTH} directories deep")
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"cannot list {directory}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from walk_files(entry.path, (*_ancestors, real_path))
        else:
            yield entry.path


def decode_image(source: ImageSource, size: tuple[int, int], name: str = "", resize_mode: str = "squash") -> np.ndarray:
    """Decode a path, bytes or a PIL image to upright uint8 RGB (height, width, 3), resized to `size` by `resize_mode`.

    The image is decoded at full size: `Image.draft` changes probabilities by over 0.01, even at 8 times `size`.
    """
    name = name or (source if isinstance(source, str) else "image bytes")
    has_raw_suffix = Path(name).suffix.lower() in RAW_SUFFIXES
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with (
            _pillow_settings,
            nullcontext(file) if isinstance(file, Image.Image) else Image.open(file, formats=IMAGE_FORMATS) as image,
        ):
            pixel_count = image.width * image.height
            if pixel_count > MAX_PIXEL_COUNT:
                raise Image.DecompressionBombError
            is_tiff_file = isinstance(image, TiffImagePlugin.TiffImageFile) and image is not source
            if is_tiff_file and (has_raw_suffix or _is_raw_tiff(cast(TiffImagePlugin.TiffImageFile, image))):
                raise UserError(RAW_FILE_ERROR)
            with _large_image_semaphore if pixel_count > LARGE_PIXEL_COUNT else nullcontext():
                rgb_image = _convert_to_rgb(_load_8_bit_image(image))
                if (transpose := _get_orientation_transpose(image)) is not None:
                    rgb_image = rgb_image.transpose(transpose)
                return _resize_image(rgb_image, size, resize_mode)
    except UserError as error:
        cause = str(error)
    except Image.DecompressionBombError:
        cause = f"more than {MAX_PIXEL_COUNT // 10**6} megapixels"
    except UnidentifiedImageError:
        cause = RAW_FILE_ERROR if has_raw_suffix else f"not an image in a supported format ({', '.join(IMAGE_FORMATS)})"
    except FileNotFoundError:
        cause = "no such file"
    except IsADirectoryError:
        cause = "a directory with no images"
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers fail on corrupt files in many ways
        cause = f"unreadable image ({getattr(error, 'strerror', None) or error})"
    raise UserError(f"{name}: {cause}")


def decode_images(
    sources: Sequence[tuple[str, ImageSource]], size: tuple[int, int], resize_mode: str = "squash"
) -> tuple[torch.Tensor, list[str]]:
    """Decode (name, source) pairs in threads.

    Returns uint8 pixels (image count, height, width, 3) and each image's error message, which is empty on success.
    """
    pixels = np.zeros((len(sources), *size, 3), dtype=np.uint8)

    def decode_into_batch(index: int) -> str:
        name, source = sources[index]
        try:
            pixels[index] = decode_image(source, size, name, resize_mode)
        except UserError as error:
            return str(error)
        return ""

    with _pillow_settings, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.from_numpy(pixels), list(pool.map(decode_into_batch, range(len(sources))))


def _resize_image(image: Image.Image, size: tuple[int, int], resize_mode: str) -> np.ndarray:
    if resize_mode == "squash":
        return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))
    if max(image.size) > MAX_CROP_ASPECT_RATIO * min(image.size):
        raise UserError(f"its aspect ratio exceeds {MAX_CROP_ASPECT_RATIO}, the limit of resize_mode='crop'")
    return _create_transform(tuple(size), resize_mode)(image).permute(1, 2, 0).contiguous().numpy()


@cache
def _create_transform(size: tuple[int, ...], resize_mode: str) -> Callable[[Image.Image], torch.Tensor]:
    return transforms_imagenet_eval(size, interpolation="bicubic", normalize=False, **RESIZE_MODES[resize_mode])


def _is_raw_tiff(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Most raw formats are TIFF files whose first image, the one that Pillow reads, is a thumbnail."""
    assert image.fp is not None
    image.fp.seek(8)
    is_canon_raw = image.fp.read(3) == b"CR\x02"
    is_reduced_resolution = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1
    return bool(is_canon_raw or is_reduced_resolution or ExifTags.Base.DNGVersion in image.tag_v2)


def _load_8_bit_image(image: Image.Image) -> Image.Image:
    """Load `image` and keep the high 8 bits of each sample, or raise `UserError` if their range is ambiguous."""
    # Pillow reduces 16-bit color to 8 bits itself, so only the decoder's arguments show the original depth.
    depth_marker = {"PNG": ";16", "TIFF": ";16", "PPM": "65535"}.get(image.format or "")
    is_16_bit_color = depth_marker and any(depth_marker in str(tile.args) for tile in getattr(image, "tile", ()))
    image.load()
    if image.mode == "F":
        raise UserError("floating-point samples have no fixed range; save the image with 8 or 16 bits")
    if not image.mode.startswith("I"):
        if is_16_bit_color:
            _validate_16_bit_peak(int(np.asarray(image.convert("RGB")).max()) << 8 | 0xFF)
        return image

    samples = np.asarray(image)
    if samples.min() < 0 or samples.max() >= 2**16:
        raise UserError(f"samples from {samples.min()} to {samples.max()} exceed the 16-bit range; rescale the image")
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.BitsPerSample) == (12,):
        samples = samples << 4
    else:
        _validate_16_bit_peak(int(samples.max()))
    gray = (samples >> 8).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero, which Pillow applies only up to 8 bits
        gray = 255 - gray
    if "transparency" in image.info:
        gray[samples == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _validate_16_bit_peak(peak: int) -> None:
    if 0 < peak < MIN_16_BIT_PEAK:
        raise UserError(
            f"all 16-bit samples are below {MIN_16_BIT_PEAK}, so the bit depth of the data is ambiguous; "
            "rescale it to the range 0 to 65535, or save it with 8 bits"
        )


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _get_orientation_transpose(image: Image.Image) -> Image.Transpose | None:
    """Read only the orientation tag. `ImageOps.exif_transpose` rewrites all tags, and fails on a malformed one."""
    try:
        return ORIENTATION_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers ignore EXIF data that they cannot parse
        return None
