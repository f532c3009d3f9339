import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_ridge import solve_least_squares

import cfbcnn_timm
from cfbcnn_cli import main
from cfbcnn_timm import UserError
from cfbcnn_timm.inference.audit_report import format_audit
from cfbcnn_timm.training.leave_one_out import RIDGE_PENALTIES, compute_residuals, score_labels, score_outliers


@given(st.integers(6, 20), st.integers(2, 30))
def test_leave_one_out_scores_match_refitting(row_count, width):
    x, labels = np.random.default_rng(width).normal(1, 1, (row_count, width)), np.arange(row_count) % 3
    actual = np.eye(3)[labels] - next(compute_residuals(torch.tensor(x).float(), labels)).numpy()
    for index in range(row_count):
        rest = np.delete(x, index, 0)
        penalty = RIDGE_PENALTIES[0] * x.var(0).sum() / rest.var(0).sum()
        weight = solve_least_squares(rest, np.delete(labels, index), np.ones(row_count - 1), penalty)
        np.testing.assert_allclose(actual[index], np.r_[x[index], 1] @ weight, atol=5e-3)


@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 0, 1, 1, 1, 2]])
def test_only_image_of_a_class_is_not_flagged(labels):
    features, labels = torch.nn.functional.normalize(torch.randn(len(labels), 8)), np.array(labels)
    suggestions, scores = score_labels(features, labels)
    assert (suggestions[-1], scores[-1], score_outliers(features, labels)[-1]) == (2, 0, 0)


def test_audit_finds_planted_errors(device, tmp_path, capfd):
    root = write_images(tmp_path / "images", 16, shapes=["disc"], textures=["striped", "dotted", "checked"]) / "disc"
    mislabeled = (root / "dotted" / "0-3.png").rename(root / "striped" / "=<b>wrong.png")
    with Image.open(root / "checked" / "0-1.png") as image:
        image.save(root / "checked" / "copy.jpg", quality=95)
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(root / "checked" / "noise.png")
    options = ["--model", "bcnn_resnet18", "--image-size", "96", "--report", str(tmp_path / "report.html")]
    main(["audit", str(root), "--format", "csv", *options])
    output = capfd.readouterr()
    table = pd.read_csv(io.StringIO(output.out), keep_default_na=False)
    assert list(table.columns[:4]) == ["path", "label", "suggested_label", "score"] and len(table) == 50
    assert table.iloc[0, :3].tolist() == [str(mislabeled), "striped", "dotted"] and table.issues[0] == "label"
    rows = table.set_index(table.path.str.removeprefix(f"{root}/"))
    assert rows.duplicate_of["checked/copy.jpg"] == str(root / "checked" / "0-1.png")
    assert rows.outlier_score.idxmax() == "checked/noise.png" and "outlier" in rows.issues["checked/noise.png"]
    page = (tmp_path / "report.html").read_text()
    assert "=&lt;b&gt;wrong.png" in page and page.count("<h2>") == 3 and output.err.startswith("50 images;")
    assert len(json.loads("".join(format_audit(table, "json")))) == 50
    assert len(list(format_audit(table, "table"))) == 1 + (table.issues != "").sum()


def test_audit_keeps_other_files_and_lists_data_errors(image_directory, tmp_path):
    (tmp_path / "notes.html").write_text("keep")
    with pytest.raises(UserError, match="is not a report of `cfbcnn audit`"):
        cfbcnn_timm.audit(image_directory, report=tmp_path / "notes.html")
    (write_images(tmp_path / "images", 1) / "disc" / "dotted" / "cut.png").write_text("text")
    with pytest.raises(UserError, match=r"cut\.png: not an image"):
        cfbcnn_timm.audit(tmp_path / "images")
