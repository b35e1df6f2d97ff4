import numpy as np

from tumorboard.data.slice_labels import assign_slice_labels


def test_slices_outside_the_mask_get_the_healthy_class():
    labels = np.repeat([0, 2, 1], 4)
    case_ids = np.repeat([0, 1, 2], 4)
    shows_tumor = np.isin(np.arange(12), [1, 6])  # class 1 has no mask, so it is the healthy class
    slice_labels = assign_slice_labels(labels, case_ids, shows_tumor, class_count=3)
    assert slice_labels.tolist() == [1, 0, 1, 1, 1, 1, 2, 1, 1, 1, 1, 1]


def test_slices_outside_the_mask_are_divided_evenly_if_there_is_no_healthy_class():
    labels = case_ids = np.repeat([0, 1], 4)
    shows_tumor = np.isin(np.arange(8), [1, 6])
    slice_labels = assign_slice_labels(labels, case_ids, shows_tumor, class_count=2)
    assert slice_labels[shows_tumor].tolist() == [0, 1]
    assert np.bincount(slice_labels[~shows_tumor]).tolist() == [3, 3]
