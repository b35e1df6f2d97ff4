from types import SimpleNamespace

import numpy as np
import pytest

from tests.scans import read_sources
from tumorboard.audit.duplicates import find_duplicates
from tumorboard.audit.groups import merge_neighbor_groups
from tumorboard.audit.links import find_connected_components
from tumorboard.audit.neighbors import CONFIDENT_MARGIN, NEIGHBOR_LINK_DTYPE, find_neighbors
from tumorboard.audit.thumbnails import create_thumbnail
from tumorboard.data.decoder import decode_image
from tumorboard.data.parallel import map_in_threads
from tumorboard.data.phantoms import generate_phantom


@pytest.fixture(scope="module")
def figshare(shared_data):
    """The groups inferred from figshare's pixels alone, and the true patient of each row."""
    manifest = read_sources(shared_data / "figshare/labels-families.csv")
    entries = manifest.entries
    thumbnails = np.stack(map_in_threads(lambda entry: create_thumbnail(decode_image(entry.path)), entries))
    duplicate_groups = find_connected_components(len(entries), find_duplicates(thumbnails))
    links = find_neighbors(thumbnails, duplicate_groups)
    no_rows = np.zeros(len(entries), bool)
    return SimpleNamespace(
        patients=np.unique([entry.patient for entry in entries], return_inverse=True)[1],
        duplicate_groups=duplicate_groups,
        groups=merge_neighbor_groups(
            duplicate_groups, links, manifest.labels, is_known=no_rows, is_test=no_rows
        ),
    )


def test_duplicate_groups_rarely_span_patients(figshare):
    groups = figshare.duplicate_groups
    assert np.mean([len(set(figshare.patients[groups == group])) > 1 for group in groups]) < 0.005


def test_inferred_groups_stay_small(figshare):
    assert np.bincount(figshare.groups).max() <= 0.03 * len(figshare.groups)


def test_consecutive_slices_of_a_patient_are_rarely_divided(figshare):
    is_same_patient = np.diff(figshare.patients) == 0
    assert is_same_patient.sum() > 2000
    assert (np.diff(figshare.groups) != 0)[is_same_patient].mean() < 0.025


@pytest.mark.parametrize("image_count", [20, 100])
def test_images_of_different_patients_get_no_confident_link(image_count):
    images = [generate_phantom("glioma", patient)[0][..., None] for patient in range(image_count)]
    links = find_neighbors(np.stack(list(map(create_thumbnail, images))), np.arange(image_count))
    assert (links["margin"] < CONFIDENT_MARGIN).all()


def merge_chain(is_patient_known):
    """Group 60 rows. Row 0 is a test row, 0-1-2-3 is a chain of confident links, and 0-4 is uncertain."""
    links = np.array([(0, 1, 0.5), (1, 2, 0.4), (2, 3, 0.3), (0, 4, 0.1)], NEIGHBOR_LINK_DTYPE)
    rows = np.arange(60)
    is_known = np.full(60, is_patient_known)
    return merge_neighbor_groups(rows, links, np.zeros(60, int), is_known, is_test=rows == 0)


def test_only_a_direct_confident_link_merges_a_training_row_with_a_test_row():
    assert merge_chain(is_patient_known=False)[:5].tolist() == [0, 0, 1, 1, 2]


def test_links_between_known_patients_are_ignored():
    assert len(set(merge_chain(is_patient_known=True))) == 60
