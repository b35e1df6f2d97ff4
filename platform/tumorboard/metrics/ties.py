"""The test of which leaderboard rows are statistically tied with the leader, the row with the lowest loss.

It is a wild bootstrap over groups. If two models are equally good, the loss difference of a group is equally
likely to have either sign. So each resample draws random signs, shared by all rows. To correct for multiple
comparisons, each row is compared with the maximum statistic of each resample (Westfall and Young). Because
the leader was selected as the best row, each resample also selects its best row.
"""

import numpy as np

from tumorboard.settings import Settings

RESAMPLE_COUNT = 999
RESAMPLE_BATCH_COUNT = 8  # bounds the memory use
SIGNIFICANCE_LEVEL = 0.05
MAX_BLOCKS = 256  # more groups are merged into this many blocks, which remain independent of each other


class LossDifference(Settings):
    """A row's validation loss compared with the leader's. The fields are stored under these names."""

    loss: float  # the row's loss minus the leader's, in the objective; positive is worse
    interval: tuple[float, float]  # 95%, simultaneous for all rows
    p_value: float
    tied: bool  # whether the difference is not significant


def sum_losses_by_block(losses: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Sum `losses` [case] into at most `MAX_BLOCKS` blocks, each made of whole `groups` [case]."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    return np.bincount(group_indices % MAX_BLOCKS, losses)


def compare_with_leader(losses: np.ndarray) -> list[LossDifference]:
    """Compare each row of `losses` [row, block] with row 0, the leader. A row sums to its model's loss."""
    total_differences = (losses - losses[0]).sum(1)
    differences = (losses - losses[0]).astype(np.float32)
    variances = (differences**2).sum(1) + np.float32(1e-14)  # smaller differences are rounding errors
    standard_errors = np.sqrt(variances)
    rng = np.random.default_rng(0)
    signs = rng.choice(np.array([-1, 1], np.float32), (RESAMPLE_COUNT, differences.shape[1]))
    batches = np.array_split(signs, RESAMPLE_BATCH_COUNT)
    max_statistics = np.sort(
        np.concatenate([_compute_max_statistics(batch, differences, variances) for batch in batches])
    )
    # The factor makes a resample that equals the observed statistic count despite float32 rounding.
    smaller_counts = np.searchsorted(max_statistics, 0.9999 * abs(total_differences) / standard_errors)
    p_values = (1 + RESAMPLE_COUNT - smaller_counts) / (1 + RESAMPLE_COUNT)
    margins = max_statistics[-round(SIGNIFICANCE_LEVEL * (1 + RESAMPLE_COUNT))] * standard_errors
    return [
        LossDifference(
            loss=difference,
            interval=(difference - margin, difference + margin),
            p_value=p_value,
            tied=p_value > SIGNIFICANCE_LEVEL,
        )
        for difference, margin, p_value in zip(
            total_differences.tolist(), margins.tolist(), p_values.tolist(), strict=True
        )
    ]


def _compute_max_statistics(signs: np.ndarray, differences: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return for each resample the largest statistic of any row against the leader or the resample's best.

    `signs` is [resample, block], `differences` is [row, block] and `variances` is [row].
    """
    sums = signs @ differences.T
    leader_statistics = sums / np.sqrt(variances)
    best_rows = leader_statistics.argmin(1)
    variance_sums = variances + variances[best_rows, None]
    # The lower bound guards against cancellation when a row is nearly equal to the best.
    pair_variances = np.maximum(
        variance_sums - 2 * differences[best_rows] @ differences.T, 1e-4 * variance_sums
    )
    best_statistics = (sums - sums[np.arange(len(best_rows)), best_rows, None]) / np.sqrt(pair_variances)
    return np.maximum(abs(leader_statistics).max(1), abs(best_statistics).max(1))
