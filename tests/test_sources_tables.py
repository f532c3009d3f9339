"""A table gives the same result however it was saved."""

import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from test_sources import get_parents, list_samples, read_dataset, write_tree

from cfbcnn_timm import UserError
from cfbcnn_timm.data import sources
from cfbcnn_timm.data.hierarchy import Hierarchy
from cfbcnn_timm.data.sources.hierarchy_table import read_groups
from cfbcnn_timm.runtime.csv_escaping import format_csv_line

TEXT = "path,fine,coarse\na.png,Élstar,Apple\nb.png,Bosc,Pear\n"
PARENTS = {"Élstar": "Apple", "Bosc": "Pear"}


def read_parents(file, **options):
    return {fine: ancestors[-1] for fine, ancestors in read_groups(file, **options).items()}


@pytest.mark.parametrize(
    "contents",
    [
        TEXT.replace(",", "\t").encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode(),
        f'"Survey, 2026\n{TEXT}'.encode(),
        '"path";"Fine\nlabel";"coarse"\n"a.png" ; "Élstar" ;"Apple" \nb.png;Bosc;Pear'.encode(),
        'path,fine,coarse,note\na.png,Élstar,Apple,"two\nlines, quoted"\nb.png,Bosc,Pear,5" wide'.encode(),
    ],
)
def test_label_and_hierarchy_tables_read_text_variants(tmp_path, contents):
    (file := tmp_path / "t.txt").write_bytes(contents)
    assert get_parents(read_dataset(file)) == read_parents(file) == PARENTS


def test_encoding_applies_unless_there_is_a_byte_order_mark(tmp_path):
    file = tmp_path / "t.csv"
    for encoding in ("cp1252", "utf-16-le"):
        file.write_text(TEXT, encoding)
        with pytest.raises(UserError, match=r"not UTF-8 text.*--encoding"):
            read_groups(file)
        assert read_parents(file, encoding=encoding) == PARENTS
        assert sources.read_manifest(file, encoding=encoding).classes == [("Apple", "Élstar"), ("Pear", "Bosc")]
    with pytest.raises(UserError, match=r"--encoding must name .* got 'hex'"):
        read_groups(file, encoding="hex")
    file.write_text(TEXT, "utf-8-sig")
    assert read_parents(file, encoding="cp1252") == PARENTS


@pytest.mark.parametrize("last_note", ["", '"sharp"', '5"'])
def test_table_rejects_unclosed_quote(tmp_path, last_note):
    (tmp_path / "t.csv").write_text(f'Title\npath,label,note\na.png,x,\nb.png,y,"blurry\nc.png,z,{last_note}\n')
    with pytest.raises(UserError, match="line 4 has an unclosed or misplaced quote"):
        read_dataset(tmp_path / "t.csv")


def test_workbook_reads_merged_cells_from_the_one_table(tmp_path):
    workbook, file = openpyxl.Workbook(), tmp_path / "t.xlsx"
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("labels")
    for row in (["Title"], [], ["path", "fine", "coarse"], ["a.png", 10, "x"], ["b.png", 9.0], ["c.png", "8", "y"]):
        sheet.append(row)
    sheet.merge_cells("C4:C5")
    workbook.save(file)
    assert list(get_parents(read_dataset(file)).items()) == [("8", "y"), ("9", "x"), ("10", "x")]
    assert read_parents(file) == {"8": "y", "9": "x", "10": "x"}
    workbook.copy_worksheet(sheet)
    workbook.save(file)
    with pytest.raises(UserError, match="each of the worksheets"):
        read_dataset(file)
    file.write_text(TEXT)
    with pytest.raises(UserError, match="as an Excel workbook"):
        read_dataset(file)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("dtype", ["int", "float", "str", "category"])
def test_numeric_labels_sort_numerically(tmp_path, suffix, dtype):
    table = pd.DataFrame({"path": list("abc"), "label": [10, 2, 0]}).astype({"label": dtype})
    getattr(table, f"to_{suffix}")(tmp_path / f"t.{suffix}")
    dataset = read_dataset(tmp_path / f"t.{suffix}")
    assert (list(map(float, dataset.hierarchy.fine)), dataset.train.labels.tolist()) == ([0, 2, 10], [2, 1, 0])


@pytest.mark.parametrize(
    "labels",
    [("1", "1.0"), ("01", "1"), ("1.2E+03", "1200"), ("a", "a."), ("Royal Gala", "Royal_Gala"), ("a", "a\u200b")],
)
def test_table_reports_two_spellings_of_a_label(tmp_path, labels):
    (tmp_path / "t.csv").write_text("path,label\na,{}\nb,{}\n".format(*labels), "utf-8")
    (error,) = read_dataset(tmp_path / "t.csv").errors
    assert error.startswith("the classes {!r} and {!r} differ only".format(*labels))


@pytest.mark.parametrize(("label", "message"), [("#N/A", "line 4 has the spreadsheet error"), ("NaN", "missing value")])
def test_table_reports_placeholder_labels(tmp_path, label, message):
    (tmp_path / "t.csv").write_text(f"path,label\na,1\nb,2\nc,{label}\n")
    (error,) = read_dataset(tmp_path / "t.csv").errors
    assert message in error


def test_image_paths_match_other_case_and_normalization(tmp_path):
    write_tree(tmp_path, unicodedata.normalize("NFD", "café/é.png"), "b.PNG")
    (tmp_path / "t.csv").write_text("path,label\ncafé/é.png,x\nB.png,y\n", "utf-8")
    assert read_dataset(tmp_path / "t.csv").train.decode_images(np.arange(2), (2, 2)).shape == (2, 2, 2, 3)


def test_hierarchy_table_round_trips_class_names(tmp_path):
    names = ["=a", "b  c ", "007", 'd "e", f', "g;h", "e\u0301", "'i", "fine", "1_11", "11_1"]
    groups = [f"group {index}" for index in range(len(names))]
    text = "".join(map(format_csv_line, [("fine", "coarse"), *zip(names, groups, strict=True)]))
    (tmp_path / "h.csv").write_text(text.replace("007", "7"), "utf-8")  # a spreadsheet removes leading zeros
    assert Hierarchy.from_paths([(name,) for name in names]).regroup(read_groups(tmp_path / "h.csv")).coarse == groups


def test_hierarchy_table_names_the_missing_column(tmp_path):
    (tmp_path / "h.csv").write_text("class,family\na,b\n")
    with pytest.raises(UserError, match=r"no coarse column \(title it 'coarse'\)"):
        read_groups(tmp_path / "h.csv")


def test_parquet_ignores_map_and_period_columns(tmp_path):
    months = pd.period_range("2026-01", periods=2, freq="M")
    table = pa.Table.from_pandas(pd.DataFrame({"path": ["a", "b"], "label": ["x", "y"], "month": months}))
    tags = pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8()))
    pyarrow.parquet.write_table(table.append_column("tags", tags), tmp_path / "t.parquet")
    assert list_samples(read_dataset(tmp_path / "t.parquet")) == [("a", "x"), ("b", "y")]
