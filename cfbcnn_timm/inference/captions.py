"""Draw text in any script as an image."""

import unicodedata
from functools import cache
from pathlib import Path

import matplotlib
from anyascii import anyascii
from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont, features

FONT_SIZE, LINE_HEIGHT, PADDING = 16, 20, 4
DEFAULT_FONT_PATH = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def render_caption(text: str, width: int) -> Image.Image:
    """Return `text` in black on white, wrapped to `width` pixels."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    font_path = select_font(frozenset(text))
    missing_characters = _find_missing_characters(font_path, frozenset(text))
    font = ImageFont.truetype(font_path, FONT_SIZE)
    lines = [""]
    for character in "".join(_transliterate(c) if c in missing_characters else c for c in text):
        lines[-1] += character
        if font.getlength(lines[-1]) > width - 2 * PADDING:
            head, _, tail = lines[-1].rpartition(" ")
            lines[-1:] = [head, tail] if head else [lines[-1][:-1], character]
    caption = Image.new("RGB", (width, len(lines) * LINE_HEIGHT + 2 * PADDING), "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(caption).text((PADDING, PADDING + index * LINE_HEIGHT), line, "black", font)
    return caption


def select_font(characters: frozenset[str]) -> str:
    """Return the path of DejaVu Sans if it has all `characters`, or else of the installed font that has the most."""
    if not _find_missing_characters(DEFAULT_FONT_PATH, characters):
        return DEFAULT_FONT_PATH
    return _search_system_fonts(characters - frozenset("0123456789"))  # the confidence would defeat the cache


@cache
def _search_system_fonts(characters: frozenset[str]) -> str:
    paths = [DEFAULT_FONT_PATH, *sorted(font_manager.findSystemFonts())]
    return min(paths, key=lambda path: len(_find_missing_characters(path, characters)))


def _find_missing_characters(font_path: str, characters: frozenset[str]) -> frozenset[str]:
    try:
        font = ft2font.FT2Font(font_path)
    except (OSError, RuntimeError):  # a corrupt or unreadable font file
        return characters
    if not font.scalable or "lastresort" in font.postscript_name.lower():  # its glyphs are placeholders
        return characters
    # Without Raqm, Pillow would draw right-to-left scripts in reverse.
    unsupported_directions = () if features.check_feature("raqm") else ("R", "AL")
    return frozenset(
        character
        for character in characters
        if not font.get_char_index(ord(character)) or unicodedata.bidirectional(character) in unsupported_directions
    )


def _transliterate(character: str) -> str:
    text = anyascii(character)
    return text if text and text.isprintable() else ascii(character)[1:-1]
