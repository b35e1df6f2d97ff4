"""The phantom training set, and deterministic CUDA kernels for tests that compare two training runs."""

import numpy as np
import pytest
import torch

from tests.scans import read_sources
from tumorboard.data import dataset
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.splits import assign_folds
from tumorboard.training.training_set import TrainingSet


@pytest.fixture(scope="session")
def training_set(phantoms, cache):
    """The phantoms at 128 pixels with their masks, in three folds of whole patients."""
    manifest = read_sources(phantoms)
    views = dataset.build_training_views(manifest, Preprocessor(128, 1, crop_to_head=True))
    content_hashes = dataset.compute_content_hashes(manifest)
    _, arrays = dataset.decode_views(manifest, content_hashes, views, cache, str, False)
    pixels = dataset.PixelArrays(arrays["pixels"], arrays["masks"])
    rows = np.arange(len(manifest.labels))
    groups = rows // 2
    folds = assign_folds(manifest.labels, groups, 3, 0)
    return TrainingSet(pixels, rows, manifest.labels, groups, folds, manifest.classes)


@pytest.fixture
def deterministic_algorithms(monkeypatch):
    """Makes CUDA kernels bitwise reproducible, as the CPU kernels are by default."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(torch.cuda.is_available(), warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
