import numpy as np
import pytest

from tumorboard.audit.label_errors import LabelError, find_label_errors


def test_only_a_confidently_contradicted_label_is_reported():
    labels = np.repeat([9, 0, 1], [10, 3, 2])
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.02, 0.98], [0.1, 0.9], [0.2, 0.8]])
    assert find_label_errors(np.arange(10, 15), labels, probabilities) == [
        LabelError(row=12, suggested=1, given_probability=0.02, suggested_probability=0.98)
    ]


@pytest.mark.parametrize(
    ("rare_probabilities", "expected_rows"),
    [
        pytest.param([0.01] * 10, [], id="constant-model"),
        pytest.param([1e-6] * 8 + [0.9] * 2, [], id="overconfident-model-that-misses-the-class"),
        pytest.param([0.02] * 3 + [0.9] * 7, [], id="probability-above-the-class-frequency"),
        pytest.param([1e-6] + [0.9] * 9, [990], id="contradicted-label-of-a-recognized-class"),
    ],
)
def test_label_is_not_reported_because_its_class_is_rare(rare_probabilities, expected_rows):
    labels = np.repeat([0, 1], [990, 10])
    probabilities = np.array([[1 - value, value] for value in [0.01] * 990 + rare_probabilities])
    assert [error.row for error in find_label_errors(np.arange(1000), labels, probabilities)] == expected_rows
