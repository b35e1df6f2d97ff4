"""Pools the slices of each study with the attention scores of a multiple-instance learning (MIL) member."""

import numpy as np
from scipy.special import softmax

from tumorboard.fusion.study_rule import split_by_case

MIN_PROBABILITY = 1e-30  # float32 probabilities may underflow to 0


def pool_with_attention(probabilities: np.ndarray, scores: np.ndarray, studies: np.ndarray) -> np.ndarray:
    """Replace each slice's `probabilities` [slice, ..., class] by those of its study.

    Fusions and the study rule then treat a MIL member like any other.

    Args:
        probabilities: The softmax of each slice's logits.
        scores: [slice, ...] attention scores. Where they are NaN, `probabilities` stay unchanged.
        studies: [slice], equal for the slices of one study.
    """
    pooled = probabilities.copy()
    for indices in split_by_case(np.arange(len(studies)), studies):
        weights = softmax(np.nan_to_num(scores[indices]), axis=0)[..., None]
        logits = (weights * compute_centered_logits(probabilities[indices])).sum(0)
        pooled[indices] = softmax(logits, axis=-1)
    return np.where(np.isnan(scores)[..., None], probabilities, pooled)


def compute_centered_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return the logits of `probabilities` [..., class] that have mean 0 over the classes."""
    logits = np.log(probabilities.clip(MIN_PROBABILITY))
    return logits - logits.mean(-1, keepdims=True)
