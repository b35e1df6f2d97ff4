"""Estimates the fixed costs of a search, which do not depend on its members."""

import time
from functools import cache
from statistics import mean

# Seconds on the AVX2 machine of docs/benchmarks.md. `scale_overhead` converts them to this machine.
PROFILING_SECONDS = 7
WORKER_START_SECONDS = 8  # mostly importing torch and timm
TRAIN_START_SECONDS = 19  # Ray Train starts its controller, helper actors and worker one after another
TRAIN_START_OVERLAP_FRACTION = 0.6  # the part that precedes its worker, and so needs no free resources
TUNE_START_SECONDS = 4
REFERENCE_LOOP_SECONDS = 0.03
MIN_SLOWDOWN = 0.6  # start-up also waits for disks and polls, which a faster CPU does not shorten


def scale_overhead(reference_seconds: float) -> float:
    """Convert `reference_seconds`, measured on the reference machine, to seconds on this machine."""
    return reference_seconds * _measure_slowdown()


def estimate_finalization_seconds(image_count: int) -> float:
    """Estimate the time to save the model, score the leaderboard and stop Ray."""
    return scale_overhead(5 + 3e-4 * image_count)


def estimate_audit_seconds(image_count: int) -> float:
    """Estimate the time to find duplicates, neighbors and shortcuts among `image_count` images."""
    return scale_overhead(3 + 3e-3 * image_count + 2e-8 * image_count**2)


def forget_slowdown() -> None:
    """Measure this machine again at the next estimate, because other processes come and go."""
    _measure_slowdown.cache_clear()


@cache
def _measure_slowdown() -> float:
    """Time a pure Python loop. It predicts start-up costs, because those are mostly Python imports."""
    timings = []
    for _ in range(9):
        start_time = time.perf_counter()
        sum(len(str(number)) for number in range(200_000))
        timings.append(time.perf_counter() - start_time)
    return max(MIN_SLOWDOWN, mean(sorted(timings)[:-1]) / REFERENCE_LOOP_SECONDS)
