import numpy as np
import pytest

from tests.fusion.synthetic import fit_fusion, generate_out_of_fold_data
from tumorboard.fusion.limits import Constraints, Latencies
from tumorboard.fusion.nested_validation import cross_validate, get_fitting_subsets


def test_recall_limit_is_met_on_held_out_rows_without_changing_probabilities():
    data = generate_out_of_fold_data(row_count=3000)
    fusions = [fit_fusion("greedy", subset) for subset in get_fitting_subsets(data)]
    unconstrained = cross_validate("greedy", "fusion", data, fusions)
    constrained = cross_validate("greedy", "fusion", data, fusions, Constraints(recall={2: 0.98}))
    assert (unconstrained.decisions[data.labels == 2] == 2).mean() < 0.98
    assert 0.98 <= (constrained.decisions[data.labels == 2] == 2).mean() < 0.995
    assert constrained.constraint_violation == 0
    np.testing.assert_array_equal(constrained.probabilities, unconstrained.probabilities)


@pytest.mark.parametrize(
    ("latency_ms", "expected"), [(60, {"a", "b", "noise"}), (53, {"a", "b"}), (20, {"noise"}), (1, {"noise"})]
)
def test_latency_limit_counts_a_shared_backbone_once(latency_ms, expected):
    latencies = Latencies({"a": {"large": 50, "a": 1}, "b": {"large": 50, "b": 1}, "noise": {"small": 5}})
    selected = Constraints(latency_ms, latencies).select_members_within_latency(generate_out_of_fold_data())
    assert set(selected.members) == expected
