"""Loads labeled scans as the background that SHAP compares an image with."""

import os

import numpy as np

from tumorboard.data.cases import Case, CaseSlice, preprocess_cases
from tumorboard.data.options import DataOptions
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.sequences.layout import ANY_SEQUENCES, SequenceLayout
from tumorboard.data.sources.workspace import Workspace

MAX_IMAGES_PER_CLASS = 25


def load_balanced_background(
    source: str | os.PathLike[str], preprocessor: Preprocessor, layout: SequenceLayout = ANY_SEQUENCES
) -> np.ndarray:
    """Sample equally many images of each class from `source`, as uint8 [image, size, size, channel]."""
    from tumorboard.data.sources.manifest_reader import read_manifest

    with Workspace() as workspace:
        # Nothing is split here, so a column that looks like an unmapped patient ID does no harm.
        manifest = read_manifest([source], DataOptions(split_by="image"), workspace, layout=layout)
        rng = np.random.default_rng(0)
        images_per_class = min(MAX_IMAGES_PER_CLASS, np.bincount(manifest.labels).min())
        rows_by_class = [
            rng.permutation(np.flatnonzero(manifest.labels == label))[:images_per_class]
            for label in range(len(manifest.classes))
        ]
        entries = [manifest.entries[row] for row in np.concatenate(rows_by_class)]
        cases = [
            Case(None, [CaseSlice(entry.source, workspace.get_origin(entry.path), entry.frame or 0, 0)])
            for entry in entries
        ]
        return np.stack(preprocess_cases(cases, preprocessor))
