import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tumorboard.explain.shapley import compute_shapley_values


@given(st.integers(0, 1000), st.integers(1, 5))
def test_exact_values_equal_the_mean_over_all_permutations(seed, player_count):
    values_by_bitmask = np.random.default_rng(seed).random(2**player_count)
    permutations = list(itertools.permutations(range(player_count)))
    expected = np.zeros(player_count)
    for permutation in permutations:
        bitmasks = np.cumsum([0, *(2**player for player in permutation)])
        expected[list(permutation)] += np.diff(values_by_bitmask[bitmasks]) / len(permutations)

    def evaluate_coalitions(coalitions):
        return values_by_bitmask[coalitions @ 2 ** np.arange(player_count)]

    assert compute_shapley_values(evaluate_coalitions, player_count) == pytest.approx(expected)


def test_sampled_values_of_a_sum_equal_its_terms():
    terms = np.arange(20.0)
    assert compute_shapley_values(lambda coalitions: coalitions @ terms, len(terms)) == pytest.approx(terms)
