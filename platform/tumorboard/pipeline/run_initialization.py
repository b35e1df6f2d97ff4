"""Writes a run's first files, after all checks of the input and the time budget have passed."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from tumorboard.cluster.steps import TrainingContext
from tumorboard.data.phantoms import generate_example_png
from tumorboard.data.splits import assign_validation_folds
from tumorboard.data.subgroups import assign_subgroups
from tumorboard.errors import format_count
from tumorboard.pipeline.audit_files import write_initial_audit
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.pipeline.teacher_stage import compute_teacher_probabilities
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.plan import Plan
from tumorboard.runs.run import (
    EXAMPLE_FILE,
    PLAN_FILE,
    RUN_FILE,
    SOURCES_FILE,
    SPLIT_FILE,
    SUBGROUP_COLUMN_PREFIX,
)
from tumorboard.storage.path import S3_PREFIX
from tumorboard.training.training_set import TrainingSet


def initialize_run(session: SearchSession, dataset: PreparedDataset, plan: Plan) -> TrainingContext:
    """Draw the validation folds, store the settings, split, plan and audit, and copy reusable members."""
    config, directory, manifest, rows = (
        session.config,
        session.run.directory,
        dataset.manifest,
        dataset.split.train,
    )
    labels, groups, folds = manifest.labels[rows], dataset.groups[rows], dataset.stored_folds
    if folds is None:
        folds = assign_validation_folds(
            labels, groups, plan.planner.fold_count, config.space.holdout, config.seed
        )

    sources = [
        source if source.startswith(S3_PREFIX) else str(Path(source).expanduser().absolute())
        for source in config.sources
    ]
    directory.write_json(RUN_FILE, dataset.record.model_dump(mode="json"))
    directory.write_json(SOURCES_FILE, sources)
    directory.write_table(SPLIT_FILE, _build_split_table(dataset, folds))
    costs = plan.profiled_planner.plan_members(plan.remaining_seconds)
    _write_plan(session, plan, costs)
    write_initial_audit(session, dataset)
    if dataset.record.synthetic:
        directory.write_bytes(EXAMPLE_FILE, generate_example_png())
    if source_run := session.resume_state.source_run:
        source_run.copy_artifacts(session.run, config.space)
    _log_plan(session, plan, costs)

    studies = manifest.case_ids[rows] if manifest.by_study else None
    teacher_probabilities = compute_teacher_probabilities(session, dataset)
    data = TrainingSet(
        dataset.pixels, rows, labels, groups, folds, manifest.classes, studies, teacher_probabilities
    )
    session.executor.monitor.send_heartbeat()  # the workers need the budget's start time that it stores
    return TrainingContext(session.run, data, config.seed, plan.device_config)


def _build_split_table(dataset: PreparedDataset, folds: np.ndarray) -> pd.DataFrame:
    """Build `split.parquet`. `folds` has one value for each training row, and -1 outside a hold-out."""
    manifest, split = dataset.manifest, dataset.split
    validation_folds = pd.Series(folds, index=split.train, dtype="Int64").where(folds >= 0)
    table = pd.DataFrame(
        {
            "path": dataset.image_keys["path"],
            "hash": dataset.image_keys["hash"],
            "slice": pd.array([entry.frame for entry in manifest.entries], "Int64"),
            "label": np.array(manifest.classes)[manifest.labels],
            "patient": [entry.patient for entry in manifest.entries],
            "case": manifest.case_ids,
            "group": dataset.groups,
            "side": "left_out",
            "validation_fold": validation_folds.reindex(range(len(manifest.entries))),
        }
    )
    table.loc[split.train, "side"] = "train"
    table.loc[split.test, "side"] = "test"
    for name in dataset.record.data_options.subgroup_names:
        table[SUBGROUP_COLUMN_PREFIX + name] = assign_subgroups(manifest, name)
    return table


def _write_plan(session: SearchSession, plan: Plan, costs: Sequence[MemberCost]) -> None:
    planner = plan.profiled_planner
    content = {
        "folds": planner.fold_count,
        "workers": asdict(session.executor.workers),
        "elapsed_seconds": plan.budget.elapsed_seconds,
        "forecast": [asdict(cost) for cost in costs],
        "speeds": {
            name: asdict(planner.profiles[name]) for name in planner.members if name in planner.profiles
        },
    }
    session.run.directory.write_json(PLAN_FILE, content)


def _log_plan(session: SearchSession, plan: Plan, costs: Sequence[MemberCost]) -> None:
    planner, log_message = plan.planner, session.progress.log_message
    sizes = {**planner.finished_sizes, **{cost.member: cost.size for cost in costs}}
    members = ", ".join(f"{name} at {size} px" for name, size in sizes.items())
    validation = format_count(planner.fold_count, "fold") if planner.fold_count > 1 else "one hold-out"
    log_message(f"Plan for {session.run.name}: {validation} of {members or 'what time allows'}.")
    if planner.uses_fallback:
        log_message(
            f"To fit the time budget, {next(iter(planner.members))} uses one view and may use a fallback "
            "size. A longer --time-budget gives a better model."
        )
