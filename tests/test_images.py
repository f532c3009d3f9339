import io
import os
import struct
import warnings
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from cfbcnn_timm import UserError
from cfbcnn_timm.data.decoding import decode_image, decode_images, may_be_image, walk_files

GRAY = np.tile(np.linspace(0, 255, 32).astype(np.uint8), (32, 1))
COLOR = np.stack([GRAY, GRAY.T, np.full_like(GRAY, 90)], axis=2)


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(Image.fromarray(np.rot90(COLOR)), "JPEG", quality=98, exif=exif)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (encode_image(Image.fromarray(GRAY)), GRAY[..., None]),
        (encode_image(Image.fromarray(GRAY.astype(np.uint16) * 257)), GRAY[..., None]),
        (encode_image(Image.fromarray(GRAY.astype(np.uint16) * 257), "TIFF"), GRAY[..., None]),
        (encode_image(Image.fromarray(COLOR).convert("CMYK"), "JPEG", quality=98), COLOR),
        (encode_image(Image.fromarray(COLOR).quantize(256)), COLOR),
        (encode_image(Image.fromarray(np.dstack([COLOR * 0, GRAY]))), 255 - GRAY[..., None]),
        (encode_image(Image.new("P", (32, 32)), transparency=0), 255),
        (encode_image(Image.fromarray(COLOR), "WEBP", lossless=True), COLOR),
        (encode_rotated_jpeg(), COLOR),
    ],
    ids=["gray", "16-bit", "16-bit tiff", "cmyk", "palette", "alpha", "palette alpha", "webp", "exif"],
)
def test_decode_image_converts_each_mode_to_rgb(file, expected):
    pixels = decode_image(file, (32, 32))
    assert pixels.shape == (32, 32, 3) and np.abs(pixels.astype(int) - expected).mean() < 4


def encode_png_header(side):
    png = bytearray(encode_image(Image.new("L", (1, 1))))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (encode_image(Image.fromarray(COLOR), "JPEG")[:-60], "truncated"),
        (encode_png_header(16_000), "250 megapixels"),
        (encode_png_header(90_000), "250 megapixels"),
    ],
    ids=["empty", "postscript", "truncated", "large", "huge"],
)
def test_decode_image_names_invalid_file(file, message):
    with pytest.raises(UserError, match=f"photo.jpg: .*{message}"):
        decode_image(file, (8, 8), "photo.jpg")


@given(st.sampled_from(["PNG", "JPEG", "GIF", "TIFF", "BMP"]), st.integers(0, 200), st.integers(0, 255))
def test_decode_image_decodes_or_rejects_corrupt_file(image_format, index, value):
    file = bytearray(encode_image(Image.fromarray(COLOR), image_format))
    file[index % len(file)] = value
    try:
        assert decode_image(bytes(file), (8, 6), "x").shape == (8, 6, 3)
    except UserError as error:
        assert str(error).startswith("x: ")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_decode_image_matches_full_size_pillow_decoding(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 101, 3), dtype=np.uint8))
    file = encode_image(image, image_format, exif=exif.tobytes())
    with Image.open(io.BytesIO(file)) as reference:
        expected = ImageOps.exif_transpose(reference).resize((6, 8), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(decode_image(file, (8, 6)), expected)


def test_decode_image_rotates_heic_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encode_image(Image.fromarray(np.rot90(COLOR)), "HEIF", quality=-1, chroma=444, exif=exif.tobytes())
    np.testing.assert_allclose(decode_image(file, (32, 32)), COLOR, atol=2)


def encode_exif(*entries):
    """Return EXIF data with orientation 6, followed by (tag, type, count, value) `entries`."""
    fields = [struct.pack("<HHII", *entry) for entry in [(274, 3, 1, 6), *entries]]
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(fields)) + b"".join(fields) + bytes(4)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "rotation_count"),
    [
        (encode_exif((282, 2, 3, 0x3237)), -1),
        (encode_exif((305, 2, 5000, 9000)), -1),
        (encode_exif((34665, 4, 1, 9000)), -1),
        (encode_exif()[:-4], -1),
        (b"Exif\0\0not a TIFF header", 0),
        (b"Exif\0\0II*\0", 0),
    ],
    ids=["wrong type", "value out of bounds", "IFD out of bounds", "truncated", "invalid header", "header only"],
)
def test_decode_image_tolerates_malformed_exif(image_format, exif, rotation_count):
    image = Image.fromarray(COLOR)
    expected = np.rot90(Image.open(io.BytesIO(encode_image(image, image_format))), rotation_count)
    np.testing.assert_array_equal(decode_image(encode_image(image, image_format, exif=exif), (32, 32)), expected)


def test_decode_image_reads_png_with_oversized_metadata():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    file = encode_image(Image.fromarray(COLOR), pnginfo=text, icc_profile=bytes(3_000_000))
    np.testing.assert_array_equal(decode_image(file, (32, 32)), COLOR)


def test_decode_image_reads_200_megapixels():
    file = encode_image(Image.new("L", (16_320, 12_240), 90), "JPEG")
    np.testing.assert_array_equal(decode_image(file, (2, 2)), np.full((2, 2, 3), 90))


def test_decode_images_keeps_order_and_restores_pillow_settings(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    filters = list(warnings.filters)
    files = [encode_image(Image.new("L", (8, 8), value)) if value % 10 else b"" for value in range(100)]
    pixels, errors = decode_images([("x", file) for file in files], (1, 1))
    assert pixels[:, 0, 0, 0].tolist() == [value if value % 10 else 0 for value in range(100)]
    assert [index for index, error in enumerate(errors) if error] == list(range(0, 100, 10))
    assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, warnings.filters) == (10, 2**20, filters)


def encode_tiff(data, bit_depth, photometric=1, channel_count=1, signature=bytes(4), tags=()):
    """Return an uncompressed little-endian TIFF of 2 x 1 pixels."""
    fields = {256: 2, 257: 1, 258: bit_depth, 262: photometric, 273: 12, 277: channel_count, 279: len(data)}
    fields.update(tags)
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in sorted(fields.items()))
    header = b"II*\0" + struct.pack("<I", 12 + len(data)) + signature
    return header + data + struct.pack("<H", len(fields)) + entries + bytes(4)


def encode_16_bit_color_png(low, high):
    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"\0" + struct.pack(">6H", *[low] * 3, *[high] * 3))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, [header, data, b"IEND"]))


def encode_samples(samples, dtype, image_format="PNG", **options):
    return encode_image(Image.fromarray(np.array([samples], dtype)), image_format, **options)


HIGH_BIT_DEPTH_FILES = {
    "12-bit tiff": (encode_tiff(bytes.fromhex("100fff"), 12), [16, 255]),
    "white is zero": (encode_tiff(struct.pack("<2H", 0x1000, 0xFFFF), 16, photometric=0), [239, 0]),
    "10-bit pgm": (b"P5 2 1 1023 " + struct.pack(">2H", 64, 1023), [16, 255]),
    "12-bit ppm": (b"P6 2 1 4095 " + struct.pack(">6H", *[256] * 3, *[4095] * 3), [16, 255]),
    "color png": (encode_16_bit_color_png(0x1000, 0xFFFF), [16, 255]),
    "transparent": (encode_samples([0x1000, 7], np.uint16, transparency=7), [16, 255]),
    "black": (encode_samples([0, 0], np.uint16), [0, 0]),
    "dark 8-bit": (encode_samples([0, 3], np.uint8), [0, 3]),
}


@pytest.mark.parametrize(("file", "expected"), HIGH_BIT_DEPTH_FILES.values(), ids=HIGH_BIT_DEPTH_FILES)
def test_decode_image_scales_samples_by_declared_bit_depth(file, expected):
    assert decode_image(file, (1, 2)).tolist() == [[[value] * 3 for value in expected]]


AMBIGUOUS_FILES = {
    "8-bit data.png": (encode_samples([0, 255], np.uint16), "bit depth of the data is ambiguous"),
    "12-bit data.tif": (encode_samples([0, 4095], np.uint16, "TIFF"), "ambiguous"),
    "color.png": (encode_16_bit_color_png(0, 4095), "ambiguous"),
    "color.tif": (encode_tiff(struct.pack("<6H", *range(6)), 16, photometric=2, channel_count=3), "ambiguous"),
    "color.ppm": (b"P6 2 1 65535 " + struct.pack(">6H", *range(6)), "ambiguous"),
    "signed.tif": (encode_samples([-1000, 9000], np.int32, "TIFF"), "from -1000 to 9000"),
    "32-bit.tif": (encode_samples([0, 70000], np.int32, "TIFF"), "from 0 to 70000"),
    "float.tif": (encode_samples([0, 1], np.float32, "TIFF"), "floating-point"),
    "dng": (encode_tiff(b"ab", 8, tags={50706: 1}), "camera raw"),
    "nef": (encode_tiff(b"ab", 8, tags={254: 1}), "camera raw"),
    "cr2": (encode_tiff(b"ab", 8, signature=b"CR\x02\0"), "camera raw"),
    "photo.ARW": (encode_tiff(b"ab", 8), "camera raw"),
    "photo.cr3": (b"\0\0\0\x18ftypcrx " + bytes(20), "camera raw"),
}


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_decode_image_rejects_ambiguous_range_and_raw_file(name):
    file, message = AMBIGUOUS_FILES[name]
    with pytest.raises(UserError, match=f"^{name}: .*{message}"):
        decode_image(file, (1, 2), name)


def test_may_be_image_checks_suffix_and_header(tmp_path):
    jpeg = encode_image(Image.fromarray(COLOR), "JPEG")
    images = {"no_suffix": jpeg, "a.jpg_large": jpeg, "b.txt": jpeg, "c.CR3": b"", "d.psd": b"", "e.jpg": b"text"}
    other_files = {"README": b"text", "cars.csv": b"BMW,sedan\n" * 9, "ids.txt": b"P1 P2 P3", "empty": b""}
    for name, contents in (images | other_files).items():
        (tmp_path / name).write_bytes(contents)
    os.mkfifo(tmp_path / "pipe")
    assert {path.name for path in tmp_path.iterdir() if may_be_image(str(path))} == set(images)


def test_walk_files_follows_symlinks_without_cycles(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "x.png").touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    assert list(walk_files(str(tmp_path))) == [f"{tmp_path}/a/x.png", f"{tmp_path}/b/x.png"]
