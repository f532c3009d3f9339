"""Runs the commands and the code of docs/tutorial.md as they are written."""

import re
import shlex

import numpy as np
import pytest
from conftest import ROOT, write_images
from PIL import Image

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm.data.decoding import decode_image


def test_tutorial_runs_as_written(tmp_path, monkeypatch, capfd, device):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", 4)
    write_images(tmp_path / "new-photos", 1, seed=1)
    text = (ROOT / "docs" / "tutorial.md").read_text()
    commands = [
        shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", text, re.S) for line in block.splitlines()
    ]
    assert [arguments[1] for arguments in commands] == ["train", "predict", "evaluate", "explain", "export"]
    for arguments in commands:
        main(arguments[1:])
    capfd.readouterr()
    snippet = {}
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], snippet)
    file, fine, coarse, confidence = capfd.readouterr().out.split()
    expected = next(cfbcnn_timm.predict("model", file, precision="fp32"))
    assert (fine, coarse) == (expected.fine, expected.coarse)
    assert float(confidence) == pytest.approx(expected.confidence, abs=1e-3)
    assert (tmp_path / "model" / "report.html").exists() and len(list(tmp_path.glob("explanations/*.png"))) == 4

    samples = np.random.default_rng(0).integers(0, 256, (500, 700, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(samples[..., :3]).save("rotated.jpg", exif=exif)
    Image.fromarray(samples).save("transparent.png")
    Image.fromarray(samples[..., 0].astype(np.uint16) * 257).save("16-bit.png")
    for path in ("rotated.jpg", "transparent.png", "16-bit.png"):
        actual = snippet["load_pixels"](path)
        np.testing.assert_array_equal(actual, decode_image(path, (snippet["height"], snippet["width"])))
