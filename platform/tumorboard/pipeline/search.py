"""One search, from the user's images to a leaderboard and a saved model."""

from tumorboard.data.sources.workspace import Workspace
from tumorboard.pipeline.covariate_stage import fit_covariate_fusion
from tumorboard.pipeline.dataset_index import index_dataset
from tumorboard.pipeline.fusion_stage import tune_fusions
from tumorboard.pipeline.planning_stage import create_plan
from tumorboard.pipeline.prediction_stage import predict_test_images
from tumorboard.pipeline.prepared_dataset import prepare_dataset
from tumorboard.pipeline.results_stage import save_winner, score_test_set
from tumorboard.pipeline.run_initialization import initialize_run
from tumorboard.pipeline.search_config import SearchConfig
from tumorboard.pipeline.search_session import SearchSession, open_search_session
from tumorboard.pipeline.teacher_stage import measure_teacher_latency
from tumorboard.pipeline.training_stage import train_members
from tumorboard.pipeline.warm_up import warm_up_workers
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.reports.progress import ProgressDisplay


def run_search(config: SearchConfig, start_time: float, quiet: bool) -> None:
    """Run or resume the search of `config`. Its time budget counts from `start_time`."""
    budget = TimeBudget(start_time, config.space.time_budget)
    progress = ProgressDisplay(budget.total_seconds, lambda: budget.elapsed_seconds, quiet)
    progress.accuracy_caveat = " (image-level split)" if config.space.data.split_by == "image" else ""
    with progress.show_bars(), Workspace() as workspace:
        index = index_dataset(config, workspace, budget, progress)
        if index is None:  # the run has already finished
            return
        with open_search_session(config, index, budget, progress) as session:
            if session is not None:
                _run_stages(session)


def _run_stages(session: SearchSession) -> None:
    early_profiles = warm_up_workers(session)  # the workers load backbones while the next stage decodes
    dataset = prepare_dataset(session)  # decode, audit and split
    teacher_latency_ms = measure_teacher_latency(session, dataset)  # only `distill` has a teacher
    plan = create_plan(session, dataset, early_profiles, teacher_latency_ms)
    context = initialize_run(session, dataset, plan)

    out_of_fold = train_members(session, dataset, context, plan)  # Ray actors, Ray Tune and Ray Train
    test_outputs, latencies = predict_test_images(session, dataset, out_of_fold.members)  # reads no label
    candidates = tune_fusions(session, dataset, out_of_fold, latencies)  # Ray Tune
    covariate_results = fit_covariate_fusion(session, dataset, context.data, out_of_fold, latencies)
    candidates += covariate_results.candidates

    selection = save_winner(session, dataset, context.data, out_of_fold, candidates)  # by validation scores
    score_test_set(
        session, dataset, selection, test_outputs, latencies, teacher_latency_ms, covariate_results
    )
