"""Int8 quantization of state dicts."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tumorboard.models.quantization import dequantize_state_dict, is_within_tolerance, quantize_state_dict


@given(seed=st.integers(0, 2**32 - 1), max_scale=st.floats(1e-6, 1e3))
def test_quantization_error_is_at_most_half_a_step_per_channel_and_does_not_accumulate(seed, max_scale):
    weight = torch.randn(64, 16, 3, 3, generator=torch.Generator().manual_seed(seed))
    weight *= torch.linspace(0, max_scale, 64)[:, None, None, None]  # the first output channel is all zeros
    state = {"conv.weight": weight, "conv.bias": weight[:, 0, 0, 0], "depthwise.weight": weight[:, :1]}

    quantized = quantize_state_dict(state)
    restored = dequantize_state_dict(quantized)

    assert [key for key, tensor in quantized.items() if tensor.dtype == torch.int8] == ["conv.weight"]
    assert restored.keys() == state.keys()
    max_error = weight.abs().amax((1, 2, 3), keepdim=True) / 253
    assert ((restored["conv.weight"] - weight).abs() <= max_error).all()
    assert torch.equal(quantize_state_dict(restored)["conv.weight"], quantized["conv.weight"])


def test_tolerance_allows_one_percent_of_changed_predictions():
    expected = np.tile([0.501, 0.499], (200, 1))
    assert is_within_tolerance(expected, np.concatenate([expected[:2, ::-1], expected[2:]]))
    assert not is_within_tolerance(expected, np.concatenate([expected[:3, ::-1], expected[3:]]))


def test_tolerance_rejects_shifted_probabilities_with_unchanged_predictions():
    expected = np.tile([0.501, 0.499], (200, 1))
    assert not is_within_tolerance(expected, expected + np.array([0.02, -0.02]))
