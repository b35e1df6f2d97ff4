"""Attributes from tables and DICOM headers, the subgroups and folds that they define, and their audit."""

import numpy as np
import pandas as pd
import pytest

import tumorboard
from tests import scans
from tumorboard.audit.confounders import find_confounders
from tumorboard.data.options import DataOptions
from tumorboard.data.subgroups import assign_subgroups
from tumorboard.errors import TumorboardError


@pytest.fixture
def write_table(tmp_path):
    """`write_table(**columns)` writes one patient and one empty file for each row, and returns the table."""

    def write_table(**columns):
        table = pd.DataFrame(columns)
        table = pd.DataFrame({"label": np.resize(["a", "b"], len(table)), **table})
        table = table.assign(path=[f"{row}.png" for row in table.index], patient=table.index + 1)
        scans.write_files(tmp_path, dict.fromkeys(table["path"], b""))
        table.to_csv(tmp_path / "labels.csv", index=False)
        return tmp_path / "labels.csv"

    return write_table


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("sex", ["F", "f ", "F", "M", "", "N/A"], ["F", "F", "F", "M", "(missing)", "(missing)"]),
        ("grade", ["2", "2.0", "3", "#DIV/0!"], ["2", "2", "3", "(missing)"]),
        ("tesla", ["1.5", "1,5", "1.50", "3"], ["1.5", "1.5", "1.5", "3"]),
        (
            "age",
            [*range(27, 40), 40, "69,5"],
            ["20 to <30"] * 3 + ["30 to <40"] * 10 + ["40 to <50", "60 to <70"],
        ),
        ("site", range(20), list(map(str, range(20)))),
    ],
)
def test_cells_become_subgroups(write_table, name, cells, expected):
    manifest = scans.read_sources(write_table(**{name.upper(): list(cells)}), subgroups=name)
    assert assign_subgroups(manifest, name).tolist() == expected
    assert manifest.notes == ()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"sex": ["F", "M"]}, {"subgroups": "sexx"}, "has no column sexx. Did you mean sex?"),
        ({"sex": ["", "NA"]}, {"subgroups": "sex"}, "the column sex of labels.csv has no values"),
        ({"sex": ["F", "=B2"]}, {"subgroups": "sex"}, "row 3: the sex is the formula"),
        ({"Sex": ["F", "M"], "SEX": ["F", "M"]}, {"subgroups": "sex"}, "more than one column sex"),
        ({"note": [f"n{row}" for row in range(101)]}, {"subgroups": "note"}, "101 different values"),
        ({"site": ["A", "a"]}, {"folds_by": "site"}, "needs 2 to 20 different values"),
    ],
)
def test_unusable_column_is_rejected(write_table, columns, options, message):
    with pytest.raises(TumorboardError, match=message):
        scans.read_sources(write_table(**columns), **options)


def test_dicom_scanner_fields_are_normalized_and_offered(tmp_path):
    scanners = [
        ("SIEMENS", "2.89362"),
        ("Siemens Healthineers", "3"),
        ("GE MEDICAL SYSTEMS", "15000"),
        ("", ""),
    ]
    for index, (manufacturer, field_strength) in enumerate(scanners):
        content = scans.encode_dicom(
            np.eye(16, dtype=np.uint16), Manufacturer=manufacturer, MagneticFieldStrength=field_strength
        )
        scans.write_files(tmp_path, {f"{'ab'[index // 2]}/{index}.dcm": content})
    assert any(
        "data.subgroups=[manufacturer, field_strength]" in note for note in scans.read_sources(tmp_path).notes
    )

    manifest = scans.read_sources(tmp_path, subgroups=["manufacturer", "field_strength"])
    assert assign_subgroups(manifest, "manufacturer").tolist() == ["Siemens", "Siemens", "GE", "(missing)"]
    assert assign_subgroups(manifest, "field_strength").tolist() == ["3 T", "3 T", "1.5 T", "(missing)"]


def test_site_that_holds_a_whole_class_is_rejected_before_any_search(write_table, tmp_path):
    table = write_table(label=["a", "b", "a"] * 6, site=["A", "B", "B"] * 6)
    with pytest.raises(TumorboardError, match=r"The site B can't be left out\..*the class b has too few"):
        tumorboard.cross_validate(table, by="site", storage=tmp_path / "runs")
    with pytest.raises(TumorboardError, match="only one of folds_by"):
        tumorboard.cross_validate(table, by="site", folds=3, storage=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_audit_scores_a_site_that_concentrates_a_rare_class(write_table):
    labels = ["rare"] * 12 + ["common"] * 108
    table = write_table(label=labels, Hospital=["A"] * 39 + ["B"] * 81, sex=["F", "M"] * 60)
    rows = np.arange(120)
    sex, site = find_confounders(scans.read_sources(table, subgroups="sex"), rows, rows, DataOptions())

    # Hospital A has every rare case and a quarter of the common ones, which are still its majority.
    assert (site.attribute, site.scores.balanced_accuracy) == ("hospital", pytest.approx((1 + 0.75) / 2))
    assert site.scores.is_far_above_chance(2)
    assert not sex.scores.is_far_above_chance(2)
