"""Logs a finished run to MLflow. It reads only summaries, never a table with a row for each image."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from tumorboard.cluster.process_state import override_environment
from tumorboard.errors import TumorboardError
from tumorboard.export.extras import check_extras, import_mlflow
from tumorboard.metrics.scores import METRIC_LABELS
from tumorboard.runs.leaderboard import Row, SearchResult
from tumorboard.runs.run import LEADERBOARD_FILE
from tumorboard.storage.cache import compute_digest

logger = logging.getLogger(__name__)

DEFAULT_EXPERIMENT = "tumorboard"
KEY_TAG = "tumorboard.key"  # identifies a run's results, so that repeating its command logs them only once
# With MLflow's defaults, a request to an unreachable server is retried for minutes.
DEFAULT_CLIENT_SETTINGS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
MAX_KEY_LENGTH = 250
TRIAL_STATUSES = {"COMPLETE": "FINISHED", "PRUNED": "KILLED"}  # by Optuna's state; any other has failed


def check_mlflow_setup() -> None:
    """Raise TumorboardError unless MLflow is installed and has an address. It contacts no server."""
    check_extras("--mlflow", "mlflow")
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise TumorboardError("--mlflow needs the server's address. Set MLFLOW_TRACKING_URI.")


def log_search(result: SearchResult) -> None:
    """Log `result` to MLFLOW_TRACKING_URI. A failure gives a warning, because the run is already stored."""
    settings = {name: os.environ.get(name, value) for name, value in DEFAULT_CLIENT_SETTINGS.items()}
    try:
        with override_environment(settings | {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}):
            _log_run(import_mlflow().MlflowClient(os.environ["MLFLOW_TRACKING_URI"]), result)
    except Exception as error:  # each tracking and artifact store raises its own exception types
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        logger.warning(
            "The run is saved, but was not logged to MLflow: %s. To log it without training again, repeat "
            "the command with --name %s.",
            re.sub(r"(?<=://)\S*@", "", cause),  # the address may contain a password
            result.name,
        )


def _log_run(client: Any, result: SearchResult) -> None:
    from tumorboard.reports.leaderboard_page import render_leaderboard_page
    from tumorboard.reports.model_card import CARD_MARKDOWN_FILE, read_card, render_card_markdown
    from tumorboard.runs.comparison import flatten_mapping
    from tumorboard.runs.ranking import build_rankings
    from tumorboard.runs.run import ModelLocation

    run, experiment_id = result.run, _get_experiment_id(client)
    record = run.read_record()
    key = compute_digest(run.name, run.directory.read_json(LEADERBOARD_FILE))
    earlier_runs = client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{key}'", max_results=50_000)
    if any(item.info.status == "FINISHED" and _is_parent(item) for item in earlier_runs):
        return
    for item in earlier_runs:  # an attempt that was interrupted, and its child runs
        client.delete_run(item.info.run_id)

    tags = {
        KEY_TAG: key,
        "tumorboard.winner": result.winner.name,
        "tumorboard.data_fingerprint": record.data_fingerprint,
    } | {f"version.{name}": version for name, version in record.versions.items()}
    run_id = client.create_run(experiment_id, tags=tags, run_name=run.name).info.run_id
    _log_values(client, run_id, dict(flatten_mapping(record.settings)), _collect_metrics(result.winner))
    page = render_leaderboard_page(build_rankings([run]), with_scans=False)
    client.log_text(run_id, page, "leaderboard.html")
    card = read_card(ModelLocation(run.model_directory, run.storage, run))
    client.log_text(run_id, render_card_markdown(run.model_directory, card), CARD_MARKDOWN_FILE)
    _log_trials(client, result, experiment_id, {KEY_TAG: key, "mlflow.parentRunId": run_id})
    client.set_terminated(run_id)


def _log_trials(client: Any, result: SearchResult, experiment_id: str, tags: Mapping[str, str]) -> None:
    """Log each trial of a member or a fusion as a child run with `tags`."""
    from tumorboard.runs.insights import iter_studies

    for study in iter_studies(result.run):
        for trial in study.trials:
            run_id = client.create_run(
                experiment_id,
                tags={**tags, "tumorboard.study": study.study_name},
                run_name=f"{study.study_name}-{trial.number}",
            ).info.run_id
            _log_values(client, run_id, trial.params, {} if trial.value is None else {"loss": trial.value})
            client.set_terminated(run_id, TRIAL_STATUSES.get(trial.state.name, "FAILED"))


def _get_experiment_id(client: Any) -> str:
    if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return experiment_id
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
    experiment = client.get_experiment_by_name(name)
    return experiment.experiment_id if experiment else client.create_experiment(name)


def _is_parent(mlflow_run: Any) -> bool:
    return "mlflow.parentRunId" not in mlflow_run.data.tags


def _collect_metrics(row: Row) -> dict[str, float]:
    """Return the overall scores of `row`, its recall for each class and its costs."""
    metrics = row.model_dump(include={"latency_ms", "size_mb", "training_seconds"})
    for subset, scores in {"validation": row.validation, "test": row.test}.items():
        if scores:
            metrics |= {f"{subset}.{name}": getattr(scores, name) for name in METRIC_LABELS}
            metrics |= {f"{subset}.recall.{name}": item.recall for name, item in scores.by_class.items()}
    return {name: value for name, value in metrics.items() if value is not None}


def _log_values(
    client: Any, run_id: str, parameters: Mapping[str, Any], metrics: Mapping[str, float]
) -> None:
    from mlflow.entities import Metric, Param
    from mlflow.utils.time import get_current_time_millis

    timestamp = get_current_time_millis()
    client.log_batch(
        run_id,
        metrics=[Metric(_escape_key(name), value, timestamp, step=0) for name, value in metrics.items()],
        params=[Param(_escape_key(name), str(value)) for name, value in parameters.items()],
    )


def _escape_key(key: str) -> str:
    """Replace each character that MLflow rejects, as a class name may contain, by its code point."""
    escaped = re.sub(r"[^\w. -]", lambda match: f"_{ord(match[0]):x}_", key)
    if len(escaped) <= MAX_KEY_LENGTH:
        return escaped
    digest = compute_digest(key)
    return escaped[: MAX_KEY_LENGTH - len(digest)] + digest
