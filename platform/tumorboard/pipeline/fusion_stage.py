"""Gives the fusion search the time and the CPUs that are left after training."""

import math
from functools import partial

from tumorboard.fusion.limits import Constraints, Latencies
from tumorboard.fusion.nested_validation import Candidate
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.planning.overheads import TUNE_START_SECONDS, estimate_finalization_seconds, scale_overhead
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.tuning.fusion_tuning import MAX_CONCURRENT_FUSION_TRIALS, search_fusions


def build_constraints(session: SearchSession, dataset: PreparedDataset, latencies: Latencies) -> Constraints:
    """Resolve the space's limits with the members' `latencies` and the classes of `dataset`."""
    limits = session.space.limits
    recall_limits = limits.get_recall_by_class_index(dataset.manifest.classes)
    return Constraints(limits.latency_ms or math.inf, latencies, recall_limits)


def tune_fusions(
    session: SearchSession, dataset: PreparedDataset, out_of_fold: OutOfFoldData, latencies: Latencies
) -> list[Candidate]:
    """Return the leaderboard's candidates: each member alone, and each fusion with tuned parameters."""
    space, executor, workers = session.space, session.executor, session.executor.workers
    executor.release_workers()
    seconds = session.budget.remaining_seconds - estimate_finalization_seconds(len(dataset.groups))
    if seconds <= scale_overhead(TUNE_START_SECONDS):
        seconds = 0
        if any(space.get_fusion_trial_counts().values()):
            session.progress.log_message(
                "No time is left to tune the fusions, so they use their initial parameters."
            )
    free_cpus = max(workers.count * workers.cpus - 1, workers.count)  # Optuna needs one on the driver
    return search_fusions(
        out_of_fold,
        space,
        build_constraints(session, dataset, latencies),
        session.run.directory,
        seed=session.config.seed,
        max_seconds=seconds,
        concurrency=space.resources.concurrent_trials or min(free_cpus, MAX_CONCURRENT_FUSION_TRIALS),
        report_progress=partial(session.progress.set_stage_counts, "tuning fusions", "round"),
        check_health=partial(executor.check_health, WorkerSpec(1, 1, 0, 0)),
        get_time=lambda: session.budget.elapsed_seconds,
    )
