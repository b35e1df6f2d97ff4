from pathlib import Path

import numpy as np
import pytest

from tumorboard.audit.duplicates import DUPLICATE_LINK_DTYPE
from tumorboard.audit.groups import infer_groups
from tumorboard.audit.neighbors import NEIGHBOR_LINK_DTYPE
from tumorboard.data.manifest import Manifest, ManifestEntry

PATIENT_COUNT = 100
PATIENTS = np.arange(PATIENT_COUNT * 6) // 6  # each has two scans of three slices
SCANS = np.arange(PATIENT_COUNT * 6) // 3


def infer_from_template(template):
    """Return the groups of paths that follow `template`, where the pixels link the slices of each scan."""
    entries = [
        ManifestEntry(
            Path(
                template.format(patient=patient, slice=row % 6, scan=row % 6 // 3, row=row, batch=row // 60)
            ),
            "ab"[patient % 2],
        )
        for row, patient in enumerate(PATIENTS)
    ]
    links = np.array(
        [(row, row + 1, 0.5) for row in np.flatnonzero(np.diff(SCANS) == 0)], NEIGHBOR_LINK_DTYPE
    )
    manifest = Manifest.from_entries("source", entries)
    return infer_groups(
        np.arange(len(entries)),
        manifest,
        links,
        np.empty(0, DUPLICATE_LINK_DTYPE),
        np.zeros(len(entries), bool),
    )


@pytest.mark.parametrize(
    "template",
    [
        "case_{patient:03}_{slice}.png",
        "BraTS20_Training_{patient}_t{scan}_{slice}.png",
        "images/x{patient}/{slice}.png",
        "plane{scan}/x{patient}/{slice}.png",
    ],
)
def test_paths_that_name_patients_join_their_scans(template):
    np.testing.assert_array_equal(infer_from_template(template), PATIENTS)


@pytest.mark.parametrize(
    "template",
    ["{row}.png", "plane{scan}/{row}.png", "slice{slice}{batch}_{row}.png", "batch{batch}/{row}.png"],
)
def test_other_numbers_in_paths_join_nothing(template):
    np.testing.assert_array_equal(infer_from_template(template), SCANS)
