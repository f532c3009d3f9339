from pathlib import Path

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont

from cfbcnn_timm.inference import captions
from cfbcnn_timm.inference.captions import DEFAULT_FONT_PATH, render_caption


@pytest.fixture(autouse=True)
def system_font_paths(monkeypatch):
    paths = []
    monkeypatch.setattr(captions.font_manager, "findSystemFonts", lambda: paths)
    yield paths
    captions._search_system_fonts.cache_clear()


def draw_lines(lines, width, font_path=DEFAULT_FONT_PATH):
    image = Image.new("RGB", (width, 20 * len(lines) + 8), "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((4, 4 + 20 * index), line, "black", ImageFont.truetype(font_path, 16))
    return image


@pytest.mark.parametrize(
    ("text", "expected_lines"),
    [
        ("Mo\u0308we", ["Möwe"]),
        ("Чайка", ["Чайка"]),
        ("海鸥, 90%", ["HaiOu, 90%"]),
        ("a\nb\x1b", ["a b\\x1b"]),
        ("Black footed Albatross", ["Black footed", "Albatross"]),
        ("0" * 25, ["0" * 12, "0" * 12, "0"]),
    ],
)
def test_render_caption_draws_every_character(text, expected_lines):
    np.testing.assert_array_equal(render_caption(text, 134), draw_lines(expected_lines, 134))


def test_render_caption_uses_installed_font_for_missing_glyphs(system_font_paths, tmp_path):
    serif_path = Path(DEFAULT_FONT_PATH).with_name("DejaVuSerif.ttf")
    with TTFont(serif_path) as font:
        for table in font["cmap"].tables:
            if table.isUnicode():
                table.cmap[ord("鸥")] = "Q"
        font.save(tmp_path / "valid.ttf")
    (tmp_path / "corrupt.ttf").write_text("not a font")
    system_font_paths += map(str, tmp_path.iterdir())
    np.testing.assert_array_equal(render_caption("鸥", 50), draw_lines(["Q"], 50, serif_path))


def test_render_caption_transliterates_right_to_left_text_without_raqm(monkeypatch):
    monkeypatch.setattr(captions.features, "check_feature", lambda name: False)
    np.testing.assert_array_equal(render_caption("نورس", 99), draw_lines(["nwrs"], 99))
