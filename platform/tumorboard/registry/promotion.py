"""Promotes a leaderboard row: copies its model and points an alias at the copy."""

import secrets
from collections.abc import Callable

from tumorboard import migrations
from tumorboard.errors import TumorboardError, format_list
from tumorboard.explain.default_method import EXPLANATION_SCORES_FILE
from tumorboard.inference import MODEL_FILE
from tumorboard.metrics.majority_baseline import list_baseline_warnings
from tumorboard.registry.model_reference import select_row
from tumorboard.reports.model_card import CARD_FILE, build_card, read_stored_card, write_card
from tumorboard.runs.aliases import Alias, AliasEvent, get_utc_time
from tumorboard.runs.leaderboard import Row, read_rows
from tumorboard.runs.run import ModelLocation, Run, validate_name
from tumorboard.runs.source_run import find_source_run
from tumorboard.storage.path import StoragePath


def open_alias(storage: StoragePath, name: str) -> Alias:
    """Return the alias `name`, which need not exist yet. Raise TumorboardError if the name is unusable."""
    validate_name(name, "an alias")
    if (storage / name).list_names():
        raise TumorboardError(f"{name} is a run or another directory in {storage}. Choose another --alias.")
    return Alias(storage, name)


def promote_row(
    run: Run,
    row_name: str | None,
    alias: Alias,
    force: bool,
    log_message: Callable[[str], None] = lambda _: None,
) -> AliasEvent:
    """Point `alias` at a copy of a row's model, by default the winner's, and return the new event.

    The alias changes last, and only after the copy has loaded. `force` overrides failed checks, which the
    event then records. `log_message` receives the lines that compare the row with the replaced model.
    """
    rows = read_rows(run)
    row = _select_row(run, row_name)
    summary, regressions = _compare_with_alias(run, row, alias)
    failed_checks = _list_failed_checks(run, alias) + list_baseline_warnings(row.validation) + regressions
    if failed_checks and not force:
        rejection = f"{row.label} was not promoted:{format_list(failed_checks)}"
        raise TumorboardError("\n".join([rejection, *summary, "--force promotes it anyway."]))
    for line in [*summary, *(f"--force overrides this check: {check}" for check in failed_checks)]:
        log_message(line)
    copy_name = f"{run.name}-{secrets.token_hex(4)}"
    try:
        model_name = _copy_model(run, rows, row, alias.models_directory / copy_name)
    except BaseException:
        alias.models_directory.remove(copy_name)
        raise
    event = AliasEvent(
        action="promote",
        time=get_utc_time(),
        model=model_name,
        row=row.name,
        folder=copy_name,
        forced=tuple(failed_checks),
    )
    return alias.append_event(event)


def _select_row(run: Run, name: str | None) -> Row:
    row = select_row(run, name)
    if row.kind == "baseline":
        raise TumorboardError(f"{row.name} is a baseline, not a model. Choose another --row.")
    if not row.winner:
        migrations.require_row_model(run.name, run.get_row_directory(row.name), MODEL_FILE)
    return row


def _list_failed_checks(run: Run, alias: Alias) -> list[str]:
    """Return a sentence for each reason why a model of `run` should not replace the alias's model."""
    record = run.read_record()
    failed_checks = []
    current_classes = record.classes
    if current_event := alias.read_current_event():
        current_directory = alias.models_directory / current_event.folder
        if current_directory.exists(MODEL_FILE):
            current_classes = current_directory.read_json(MODEL_FILE)["classes"]
        else:
            failed_checks.append(f"The model of {alias.name} is missing, so its classes cannot be compared.")
    if record.synthetic:
        failed_checks.append("It was trained on synthetic data.")
    if record.split_by == "image":
        failed_checks.append("Its split is by image, so duplicates and patients leak into its test set.")
    if set(current_classes) != set(record.classes):
        failed_checks.append(
            f"Its classes are {', '.join(record.classes)}, "
            f"and those of {alias.name} are {', '.join(current_classes)}."
        )
    return failed_checks


def _compare_with_alias(run: Run, row: Row, alias: Alias) -> tuple[list[str], list[str]]:
    """Return the lines with the scores of `row` and of the alias's model, and the failed checks."""
    # This imports pandas and SciPy, which a rollback does not need.
    from tumorboard.registry.model_comparison import ScoredModel, compare_models

    event = alias.read_current_event()
    if event is None or not (alias.models_directory / event.folder).exists(MODEL_FILE):
        return [], []
    location = ModelLocation(alias.models_directory / event.folder, alias.storage, alias=alias)
    try:
        card = read_stored_card(location)
    except ValueError:  # --force must be able to replace a damaged model
        card = None
    if card is None:
        return [], [f"{CARD_FILE} of {alias.name} is missing or damaged, so its scores cannot be compared."]
    # The candidate may be outside the alias's storage, and so may the run of the current model.
    current_run = find_source_run(location) or find_source_run(ModelLocation(location.directory, run.storage))
    summary, regression = compare_models(
        ScoredModel(row, run.read_record().data_fingerprint, run),
        ScoredModel(card.row, card.data_fingerprint, current_run),
    )
    return summary, [regression] if regression else []


def _copy_model(run: Run, rows: list[Row], row: Row, target_directory: StoragePath) -> str:
    """Write the row's complete model and card to `target_directory`, load it, and return its name."""
    # These import torch, which a rollback or a rejected promotion does not need.
    from tumorboard.inference.ensemble import Ensemble
    from tumorboard.inference.model_directory import read_model, save_model

    info, fusion = read_model(run.model_directory if row.winner else run.get_row_directory(row.name))
    save_model(target_directory, info, fusion, run.model_directory if row.winner else run.directory)
    if row.winner and run.model_directory.exists(EXPLANATION_SCORES_FILE):
        run.model_directory.copy_to(target_directory, EXPLANATION_SCORES_FILE)
    write_card(target_directory, build_card(run, rows, row, info.name))
    Ensemble.load(target_directory, run.cache_directory)
    return info.name
