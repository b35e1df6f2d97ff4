"""Ranks a study's slices and sequences by their evidence for one class."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from tumorboard.fusion.attention_pooling import compute_centered_logits
from tumorboard.fusion.protocol import Fusion
from tumorboard.inference.outputs import MemberOutputs


def compute_slice_evidence(fusion: Fusion, outputs: MemberOutputs, target_index: int) -> np.ndarray:
    """Return the evidence [slice] in the `outputs` of one study. Its absolute values sum to at most 1.

    For a member that pools with attention, the terms are exactly those of its study logit. Other members
    weight all slices equally. Each member's terms are normalized, and then weighted by its share in `fusion`.
    """
    outputs = outputs.select_members(fusion.members)
    terms = compute_centered_logits(outputs.probabilities)[..., target_index]  # [slice, fold, member]
    if outputs.attention_scores is not None:
        terms = terms * softmax(np.nan_to_num(outputs.attention_scores), axis=0)
    terms = terms.mean(1)
    return terms / abs(terms).sum(0).clip(1e-12) @ np.array(fusion.rule.shares)


def compute_study_log_odds(fusion: Fusion, outputs: MemberOutputs, target_index: int) -> float:
    """Return the log-odds of the target class for the study whose slices have these `outputs`."""
    study_ids = np.zeros(len(outputs.probabilities))
    pooled = outputs.pool_slices(study_ids).probabilities
    logits = compute_centered_logits(
        fusion.fuse_folds(pooled, outputs.members, study_ids, outputs.covariate_codes)[0]
    )
    return float(logits[target_index] - np.logaddexp.reduce(np.delete(logits, target_index)))


def remove_sequence(images: np.ndarray, channel: int, sequence_names: Sequence[str]) -> np.ndarray:
    """Return `images` [slice, row, column, 3] with the mean of the other sequences in place of `channel`.

    Unlike a black channel, the result still looks like a scan. With two sequences, the third channel is their
    mean, so it is replaced too.
    """
    other_channels = [index for index in range(len(sequence_names)) if index != channel]
    replaced_channels = [index for index in range(images.shape[-1]) if index not in other_channels]
    result = images.copy()
    result[..., replaced_channels] = images[..., other_channels].mean(-1, np.float32, keepdims=True).round()
    return result
