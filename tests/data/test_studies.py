import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tumorboard.data.studies import select_slice_indices


@given(slice_count=st.integers(1, 400), max_slices=st.integers(2, 64))
def test_selected_slices_are_distinct_and_evenly_spaced(slice_count, max_slices):
    indices = select_slice_indices(slice_count, max_slices)
    assert len(set(indices)) == min(slice_count, max_slices)
    assert np.diff([-1, *indices, slice_count]).max() <= math.ceil(slice_count / max_slices) + 1
