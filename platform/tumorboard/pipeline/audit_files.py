"""Writes the run's `audit` directory: before training, and again with the winner's errors."""

import numpy as np
import pandas as pd

from tumorboard.audit.label_errors import find_label_errors
from tumorboard.fusion.nested_validation import Candidate
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.reports.audit_findings import Finding, build_label_error_finding
from tumorboard.reports.audit_report import (
    IMAGES_FILE,
    build_image_table,
    build_label_error_table,
    encode_preview,
    write_audit_page,
)
from tumorboard.reports.audit_verdict import build_verdict
from tumorboard.runs.run import AUDIT_DIRECTORY, LABEL_ERRORS_FILE, WORST_ERRORS_FILE

MAX_WORST_ERRORS = 24


def write_initial_audit(session: SearchSession, dataset: PreparedDataset) -> None:
    """Write the audit's page and its table of images."""
    directory, format_path = session.run.directory / AUDIT_DIRECTORY, session.index.workspace.get_origin
    directory.write_table(IMAGES_FILE, build_image_table(dataset.audit, format_path))
    _write_page(session, dataset, dataset.list_findings())


def write_final_audit(
    session: SearchSession, dataset: PreparedDataset, case_rows: np.ndarray, winner: Candidate
) -> None:
    """Add the likely label errors and the worst mistakes of `winner` on the validation `case_rows`."""
    directory, format_path = session.run.directory / AUDIT_DIRECTORY, session.index.workspace.get_origin
    manifest, findings = dataset.manifest, dataset.list_findings()
    label_errors = find_label_errors(case_rows, manifest.labels, winner.probabilities)
    if label_errors:
        findings.append(build_label_error_finding(manifest, label_errors))
    directory.write_table(LABEL_ERRORS_FILE, build_label_error_table(manifest, label_errors, format_path))
    _write_page(session, dataset, findings)
    directory.write_table(WORST_ERRORS_FILE, _build_worst_error_table(dataset, case_rows, winner))


def _write_page(session: SearchSession, dataset: PreparedDataset, findings: list[Finding]) -> None:
    directory, format_path = session.run.directory / AUDIT_DIRECTORY, session.index.workspace.get_origin
    verdict = build_verdict(dataset.audit, dataset.split, by_group=dataset.record.split_by == "group")
    write_audit_page(directory, dataset.audit, verdict, findings, dataset.split, format_path)


def _build_worst_error_table(
    dataset: PreparedDataset, case_rows: np.ndarray, winner: Candidate
) -> pd.DataFrame:
    """List the mistakes that gave the true class the lowest probability, at most one from each group."""
    manifest, images = dataset.manifest, dataset.pixels.images.read()
    labels = manifest.labels[case_rows]
    errors = np.flatnonzero(winner.decisions != labels)
    errors = errors[np.argsort(winner.probabilities[errors, labels[errors]])]
    first_of_each_group = np.sort(np.unique(dataset.groups[case_rows[errors]], return_index=True)[1])
    worst = errors[first_of_each_group[:MAX_WORST_ERRORS]]
    slice_rows = [np.flatnonzero(manifest.case_ids == case_rows[index]) for index in worst]
    return pd.DataFrame(
        {
            "row": case_rows[worst],
            "label": [manifest.classes[label] for label in labels[worst]],
            "decision": [manifest.classes[label] for label in winner.decisions[worst]],
            "probability": winner.probabilities[worst, winner.decisions[worst]],
            "jpeg": [encode_preview(images[rows[len(rows) // 2]]) for rows in slice_rows],
        }
    )
