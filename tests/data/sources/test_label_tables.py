import io
import re
from contextlib import suppress
from datetime import date

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corruption import BYTE_EDITS, corrupt_bytes
from tests.scans import read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data.sources.id_columns import may_hold_patient_ids
from tumorboard.data.sources.spreadsheets import iter_candidate_tables
from tumorboard.data.sources.workspace import Workspace

REFERENCE = """\
path,label,patient,fold
images/1.png,glioma,007,1
images/2.png,glioma,007,1
images/3.png,none,08,2
"""
EQUIVALENT_TABLES = {
    "reference": REFERENCE,
    "semicolons": REFERENCE.replace(",", ";"),
    "tabs": REFERENCE.replace(",", "\t"),
    "byte order mark": "\ufeff" + REFERENCE,
    "windows": REFERENCE.replace("\n", "\r\n").replace("/", "\\"),
    "header case": REFERENCE.replace("path,label,patient,fold", "Path,LABEL,Patient ID,Fold"),
    "title": "Scans of 2026, by patient\n\n" + REFERENCE,
    "empty rows": REFERENCE.replace("\n", "\n,,,\n\n"),
    "spaces": REFERENCE.replace(",", " , "),
    "label case": REFERENCE.replace("2.png,glioma", "2.png,Glioma"),
    "label unicode form": REFERENCE.replace("2.png,glioma", "2.png,\uff47lioma\u200b."),
    "float folds": REFERENCE.replace(",1\n", ",1.0\n"),
    "trailing separators": REFERENCE.replace("\n", ",,\n"),
    "synonyms": REFERENCE.replace("path,label,patient", "File Name,Diagnosis,participant_id"),
    "paths without a directory": REFERENCE.replace("images/", ""),
    "paths without a suffix": REFERENCE.replace(".png", ""),
    "padded IDs": REFERENCE.replace(".png", "").replace("images/", "00"),
    "duplicate row": REFERENCE + "./images/1.png,Glioma,007,1\n",
    "unclosed quote": REFERENCE.replace("1.png,", '1.png,"'),
    "unopened quote": REFERENCE.replace("1.png,glioma", '1.png,glioma"'),
    "quotes in two rows": REFERENCE.replace("fold", "fold,note").replace(",1\n", ',1,"a\n', 1)[:-1] + ',5"',
    "multi-line cell": REFERENCE.replace("fold", "fold,note").replace(",1\n", ',1,"a\nb, c, d, e, f"\n'),
    "protected zeros": REFERENCE.replace("007", '="007"'),
    "repeated header": REFERENCE.replace("images/3", "path,label,patient,fold\nimages/3"),
    "repeated header in another case": REFERENCE.replace("images/3", "Path,Label,Patient,Fold\nimages/3"),
}
CUSTOM_HEADER_TABLE = REFERENCE.replace("path,label,patient", "Slice File,Finding,Chart")
CUSTOM_COLUMNS = {"path": "slice_file", "label": "finding", "patient": "Chart"}


@pytest.fixture
def table_directory(tmp_path):
    """A directory with the images of `REFERENCE`. They can be empty, because no test decodes them."""
    return write_files(tmp_path, {f"images/{number}.png": b"" for number in (1, 2, 3)})


@pytest.fixture
def read_csv(table_directory):
    def write_and_read_csv(text, encoding="utf-8", **options):
        (table_directory / "labels.csv").write_bytes(text.encode(encoding))
        return read_sources(table_directory / "labels.csv", **options)

    return write_and_read_csv


@pytest.fixture
def workbook():
    """`REFERENCE` on a second sheet, with a title, an empty column, a number format and merged cells."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this workbook"])
    sheet = workbook.create_sheet("scans")
    sheet.append(["Scans"])
    sheet.append([])
    sheet.append([None, "Path", "Label", "Patient", "Fold"])
    sheet.append([None, "images\\1.png", "glioma", 7, 1])
    sheet.append([None, "images/2.png", "glioma ", "007", 1.0])
    sheet.append([None, "images/3.png", "none", "08", "2"])
    sheet["D4"].number_format = "000"
    sheet.merge_cells("D4:D5")
    return workbook


def assert_matches_reference(manifest):
    assert manifest.classes == ("glioma", "none")
    assert manifest.labels.tolist() == [0, 0, 1]
    rows = [(entry.path.name, entry.patient, entry.fold) for entry in manifest.entries]
    assert rows == [("1.png", "007", 1), ("2.png", "007", 1), ("3.png", "08", 2)]


@pytest.mark.parametrize("variant", EQUIVALENT_TABLES)
def test_formatting_does_not_change_the_manifest(read_csv, variant):
    assert_matches_reference(read_csv(EQUIVALENT_TABLES[variant]))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (REFERENCE.replace("2.png", "9.png"), "labels.csv, row 3: images/9.png does not exist"),
        (REFERENCE.replace("none", ""), "row 4: the label is empty"),
        (REFERENCE.replace(",2\n", ",two\n"), "row 4: the fold is 'two'"),
        (REFERENCE.replace("none", "none, at all"), "row 4: it has more cells"),
        (REFERENCE.replace("label", "finding"), "no header row with the columns path and label"),
        (REFERENCE.replace("fold", "subject"), "more than one patient column"),
        ("path,label,split\nimages/1.png,a,exam\n", "the split is 'exam'"),
        ("path,label\n", "no rows"),
    ],
    ids=["path", "label", "fold", "extra cell", "header", "duplicate column", "split", "no rows"],
)
def test_invalid_table_is_rejected_with_the_cause(read_csv, text, expected_message):
    with pytest.raises(TumorboardError, match=expected_message):
        read_csv(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_that_excel_writes_give_the_same_text(read_csv, encoding):
    manifest = read_csv("# µ\n" + REFERENCE.replace("none", "méningiome"), encoding=encoding)
    assert manifest.classes == ("glioma", "méningiome")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_byte_order_mark_is_rejected(read_csv, encoding):
    with pytest.raises(TumorboardError, match="Save it as UTF-8"):
        read_csv(REFERENCE, encoding=encoding)


@pytest.mark.parametrize("label", ["#N/A", "NULL", "nan", "n/a", "#VALUE!", "-"])
def test_missing_label_is_rejected_unless_it_is_mapped(read_csv, label):
    text = REFERENCE.replace("none", label)
    with pytest.raises(TumorboardError, match=f"row 4: the label is '{label}'.*data.classes.{label}=null"):
        read_csv(text)
    assert read_csv(text, classes={label: None}).classes == ("glioma",)


@pytest.mark.parametrize(("first", "second"), [("1", "1.00"), ("1", "01"), ("1.5", "1.50")])
def test_equal_numbers_are_one_class(read_csv, first, second):
    manifest = read_csv(f"path,label\nimages/1.png,{first}\nimages/2.png,{second}\nimages/3.png,10")
    assert manifest.labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("cells", "expected_ids"),
    [
        ("1000 1000.00 1000,0", "1000 1000 1000"),
        ("1001 1,001 1.001E+03", "1001 1001 1001"),
        ("1.000 1 2.000", "1 1 2"),
        ("1.000 1.001 1.10", "1.000 1.001 1.10"),
        ("12E3 MAR-01 2019-01-123", "12E3 MAR-01 2019-01-123"),
    ],
)
def test_patient_ids_are_equal_only_if_they_spell_one_integer(read_csv, cells, expected_ids):
    rows = [f"images/{number}.png;a;{cell}" for number, cell in enumerate(cells.split(), 1)]
    entries = read_csv("\n".join(["path;label;patient", *rows])).entries
    assert [entry.patient for entry in entries] == expected_ids.split()


@pytest.mark.parametrize(
    "patient", ["1.23457E+11", "#REF!", "####", "3-Jan", "Mar-01", "01/02/2024", "=A1", "123456789012345000"]
)
def test_damaged_patient_id_is_rejected(read_csv, patient):
    with pytest.raises(TumorboardError, match=f"row 4: the patient ID .*{re.escape(patient)}"):
        read_csv(REFERENCE.replace("08", patient))


@pytest.mark.parametrize(("value", "cause"), [("=A1", "no stored value"), (date(2024, 3, 1), "a date")])
def test_damaged_patient_id_in_a_workbook_is_rejected(table_directory, workbook, value, cause):
    workbook["scans"]["D6"] = value
    workbook.save(table_directory / "labels.xlsx")
    with pytest.raises(TumorboardError, match=f"row 6: the patient ID .*{cause}"):
        read_sources(table_directory / "labels.xlsx")


def test_path_with_two_patients_is_rejected(read_csv):
    with pytest.raises(TumorboardError, match="row 5: it has the path of row 2, but another patient"):
        read_csv(REFERENCE + "images/1.png,glioma,09,1\n")


@pytest.mark.parametrize("name", ["participant_id", "patient_no", "Subject Number", "PatID", "MRN"])
def test_usual_patient_column_names_are_recognized(read_csv, name):
    assert_matches_reference(read_csv(REFERENCE.replace("patient", name)))


def write_table_with_column(directory, name, cells):
    """Write a table of eight images with the extra column `name`, and return its path."""
    rows = [f"{row}.png,{'ab'[row % 2]},{cell}" for row, cell in enumerate(cells)]
    files = {f"{row}.png": b"" for row in range(8)}
    write_files(directory, files | {"labels.csv": "\n".join([f"path,label,{name}", *rows]).encode()})
    return directory / "labels.csv"


@pytest.mark.parametrize(
    ("name", "prefix"), [("case_id", ""), ("StudyUID", "1.2."), ("who", "P0"), ("x", "500"), ("RID", "")]
)
def test_unmapped_id_column_is_rejected_until_the_setting_decides(tmp_path, name, prefix):
    table = write_table_with_column(tmp_path, name, [f"{prefix}{row % 4}" for row in range(8)])
    with pytest.raises(TumorboardError, match=f"data.columns.patient={name}.*data.columns.patient=none"):
        read_sources(table)
    assert len({entry.patient for entry in read_sources(table, columns={"patient": name}).entries}) == 4
    assert {entry.patient for entry in read_sources(table, columns={"patient": "none"}).entries} == {""}


@pytest.mark.parametrize(
    ("name", "cells"), [("record_id", "12345678"), ("slice_no", "12341234"), ("score", "12341234")]
)
def test_unique_ids_and_other_numbers_are_ignored(tmp_path, name, cells):
    assert read_sources(write_table_with_column(tmp_path, name, cells)).notes == (
        f"Ignored columns: {name}.",
    )


@pytest.mark.parametrize(("group_count", "expected"), [(4, False), (8, True)])
def test_group_column_looks_like_an_id_only_with_many_values(group_count, expected):
    assert may_hold_patient_ids("group", [str(row % group_count) for row in range(16)]) == expected


def test_macro_enabled_workbook_is_read(table_directory, workbook):
    workbook.save(table_directory / "labels.xlsm")
    assert_matches_reference(read_sources(table_directory / "labels.xlsm"))


def test_xls_workbook_is_rejected_with_advice(tmp_path):
    write_files(tmp_path, {"labels.xls": bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504)})
    with pytest.raises(TumorboardError, match=r"Excel 97-2003.*Save it as \.xlsx"):
        read_sources(tmp_path / "labels.xls")


def test_ignored_columns_are_listed_in_a_note(read_csv):
    assert read_csv(REFERENCE.replace("fold", "scanner")).notes == ("Ignored columns: scanner.",)


def test_skip_unreadable_drops_and_reports_a_missing_file(read_csv):
    manifest = read_csv(REFERENCE.replace("2.png", "9.png"), skip_unreadable=True)
    assert len(manifest.entries) == 2
    assert "row 3: images/9.png does not exist" in manifest.read_errors[0]


def test_custom_column_names_can_be_mapped(read_csv):
    assert_matches_reference(read_csv(CUSTOM_HEADER_TABLE, columns=CUSTOM_COLUMNS))


def test_error_for_unmapped_columns_shows_the_setting_and_the_header(read_csv):
    with pytest.raises(TumorboardError, match=r"data\.columns\.path=NAME.*Slice File, Finding"):
        read_csv(CUSTOM_HEADER_TABLE)


def test_error_for_a_mistyped_column_suggests_the_closest_one(read_csv):
    with pytest.raises(TumorboardError, match=r"no column Chatr\. Did you mean Chart"):
        read_csv(CUSTOM_HEADER_TABLE, columns=CUSTOM_COLUMNS | {"patient": "Chatr"})


def test_parquet_keeps_leading_zeros_and_accepts_float_folds(table_directory):
    table = pd.read_csv(io.StringIO(REFERENCE), dtype={"patient": str, "fold": float})
    table.to_parquet(table_directory / "labels.parquet")
    assert_matches_reference(read_sources(table_directory / "labels.parquet"))


def test_workbook_is_read_as_it_is_displayed(table_directory, workbook):
    workbook.save(table_directory / "labels.xlsx")
    assert_matches_reference(read_sources(table_directory / "labels.xlsx"))


def test_workbook_with_two_label_sheets_is_rejected(table_directory, workbook):
    workbook.copy_worksheet(workbook["scans"])
    workbook.save(table_directory / "labels.xlsx")
    with pytest.raises(TumorboardError, match="2 sheets with path and label"):
        read_sources(table_directory / "labels.xlsx")


@settings(max_examples=150)
@given(edits=BYTE_EDITS, length_fraction=st.sampled_from([1, 1, 0.9]))
def test_corrupt_csv_is_read_or_raises_a_tumorboard_error(tmp_path_factory, edits, length_fraction):
    path = tmp_path_factory.mktemp("fuzz") / "labels.csv"
    path.write_bytes(corrupt_bytes(b"path,label\na/1.png,a\n", edits, length_fraction))
    with suppress(TumorboardError), Workspace() as workspace:
        list(iter_candidate_tables(path, workspace))
        read_sources(path)
    assert list(path.parent.iterdir()) == [path]
