"""Detection of images and patient IDs that two datasets have in common."""

from dataclasses import dataclass

import numpy as np

from tumorboard.audit.duplicates import find_duplicates
from tumorboard.audit.links import find_connected_components
from tumorboard.data.manifest import Manifest, normalize_name


@dataclass(frozen=True)
class Overlap:
    """What each row of the audited dataset has in common with the dataset `other`."""

    other: Manifest
    duplicate_rows: np.ndarray  # [row], the row of a duplicate in `other`, or -1
    has_shared_patient: np.ndarray  # [row], whether the patient ID occurs in `other`


def find_overlap(
    manifest: Manifest, thumbnails: np.ndarray, other: Manifest, other_thumbnails: np.ndarray
) -> Overlap:
    """Find the rows of `manifest` that have a duplicate or a patient ID in `other`."""
    row_count, other_row_count = len(thumbnails), len(other_thumbnails)
    links = find_duplicates(np.concatenate([thumbnails, other_thumbnails]))
    groups = find_connected_components(row_count + other_row_count, links)
    other_row_by_group = np.full(groups.max() + 1, -1)
    other_row_by_group[groups[row_count:]] = np.arange(other_row_count)
    other_patients = {normalize_name(entry.patient) for entry in other.entries} - {""}
    has_shared_patient = [normalize_name(entry.patient) in other_patients for entry in manifest.entries]
    return Overlap(other, other_row_by_group[groups[:row_count]], np.array(has_shared_patient))
