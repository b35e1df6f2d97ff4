"""The audit's verdict, for splits with a planted leak of each kind."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tumorboard.data.manifest import ManifestEntry
from tumorboard.data.splits import Split
from tumorboard.reports.audit_verdict import build_verdict

PATIENTS = ("P1", "P1", "P2", "P2", "P3", "P3")
GROUPS = np.array([0, 0, 1, 1, 2, 2])


def build_split_verdict(train, test, given_test=(), patients=PATIENTS, by_group=True):
    entries = [ManifestEntry(Path(f"{row}.png"), "a", patient) for row, patient in enumerate(patients)]
    audit = SimpleNamespace(
        manifest=SimpleNamespace(entries=entries), groups=GROUPS, is_test=np.isin(np.arange(6), given_test)
    )
    return build_verdict(audit, Split(np.array(train, int), np.array(test, int)), by_group)


def test_split_by_patient_has_no_leak():
    verdict = build_split_verdict([0, 1, 2, 3], [4, 5])
    assert (verdict.severity, verdict.title) == ("ok", "No leak was found")
    assert verdict.split_text == (
        "The split is by patient. It has 4 images in 2 groups for training and validation and 2 images in "
        "1 group for testing. The test set was drawn at random within each class."
    )


def test_patient_on_both_sides_is_a_leak():
    verdict = build_split_verdict([0, 1, 2, 4], [3, 5], by_group=False)
    assert verdict.severity == "error"
    assert "2 training images" in verdict.leakage_text
    assert "by image" in verdict.split_text


def test_corrected_leak_of_the_given_split_is_reported():
    verdict = build_split_verdict([0, 1, 2, 3], [5], given_test=[5])
    assert verdict.title == "The given split leaks, and a search corrects it"
    assert "excludes 1 image. The test set was given" in verdict.split_text


@pytest.mark.parametrize(
    ("last_patient", "expected"),
    [("", "missing for 2 images"), ("P01", "divides 1 set of similar patient IDs")],
)
def test_unreliable_patient_ids_make_a_leak_possible(last_patient, expected):
    verdict = build_split_verdict([0, 1, 2, 3], [4, 5], patients=[*PATIENTS[:4], last_patient, last_patient])
    assert verdict.title == "No leak was found, but a leak is possible"
    assert expected in verdict.leakage_text


def test_data_without_a_test_set_is_not_called_split():
    verdict = build_split_verdict(range(6), [])
    assert verdict.title == "No test set is given, so nothing leaks"
    assert "not split yet" in verdict.split_text
