"""Derives per-slice training labels from study labels, because a tumor is visible in only some slices."""

import numpy as np


def assign_slice_labels(
    labels: np.ndarray, case_ids: np.ndarray, shows_tumor: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the training label of each slice.

    In a study with a mask, only the slices that the mask marks keep the study's label. The other slices get
    the class in which no study has a mask, which is the healthy class. If there is not exactly one such
    class, they are assigned to all classes in rotation, so that a slice without a tumor is evidence for none.

    Args:
        labels: int [slice], the class index of each slice's study.
        case_ids: int [slice], equal for the slices of one study.
        shows_tumor: bool [slice], whether the slice has a non-empty mask.
        class_count: The number of classes.
    """
    is_in_masked_study = np.isin(case_ids, case_ids[shows_tumor])
    unmasked_classes = np.setdiff1d(np.arange(class_count), labels[is_in_masked_study])
    tumor_free_rows = np.flatnonzero(is_in_masked_study & ~shows_tumor)
    slice_labels = labels.copy()
    if len(unmasked_classes) == 1:
        slice_labels[tumor_free_rows] = unmasked_classes[0]
    else:
        slice_labels[tumor_free_rows] = np.arange(len(tumor_free_rows)) % class_count
    return slice_labels
