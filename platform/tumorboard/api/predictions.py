"""Writes a loaded model's prediction tables and case reports."""

from __future__ import annotations  # so that inspect.signature works without the typing-only imports

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tumorboard.api.arguments import Location

if TYPE_CHECKING:
    from pydicom import Dataset

    from tumorboard.data.covariates import CovariateValues
    from tumorboard.data.sources.covariate_tables import CovariateSource
    from tumorboard.runs.loaded_model import Model


def write_predictions(
    model: Model,
    images: Location | Sequence[Location],
    out: Location,
    *,
    series: Sequence[str] | None = None,
    covariates: CovariateSource | None = None,
    quiet: bool = False,
) -> int:
    """Write the table of `tumorboard predict --out`, and return its row count. `model` is a result of `load`.

    Raises:
        TumorboardError: Some files are unreadable. The predictions of the others have been written.
    """
    from tumorboard.data.parallel import raise_read_errors
    from tumorboard.data.sources.workspace import Workspace
    from tumorboard.pipeline.batch_prediction import predict_to_table
    from tumorboard.reports.prediction_table import PredictionTable

    table = PredictionTable(out)
    errors: list[str] = []
    with Workspace() as workspace:
        sources = [images] if isinstance(images, str | os.PathLike) else images
        cases = list(model.iter_cases(sources, workspace, series, errors, covariates))
        row_count = predict_to_table(model, cases, table, errors, quiet)
    raise_read_errors(errors)
    return row_count


def report(
    model: Model,
    image: Location | bytes,
    *,
    methods: Sequence[str] = (),
    target: str | None = None,
    slice: int | None = None,
    case: str = "",
    notes: str = "",
    llm_url: str | None = None,
    llm_model: str | None = None,
    covariates: CovariateValues | None = None,
) -> bytes:
    """Return the PDF of `tumorboard report` for `image`. `model` is a result of `load`."""
    from tumorboard.data.sources.workspace import Workspace
    from tumorboard.reports.case_report import create_case_report
    from tumorboard.reports.language_model import LanguageModelEndpoint

    endpoint = LanguageModelEndpoint.from_environment(llm_url, llm_model)
    with Workspace() as workspace:
        return create_case_report(
            model,
            model.read_single_case(image, workspace, covariates),
            methods,
            slice,
            case,
            notes,
            endpoint,
            target,
        ).pdf


def create_dicom_report(
    model: Model,
    image: Location | bytes,
    *,
    methods: Sequence[str] = (),
    target: str | None = None,
    slice: int | None = None,
    case: str = "",
    notes: str = "",
    llm_url: str | None = None,
    llm_model: str | None = None,
    covariates: CovariateValues | None = None,
) -> list[Dataset]:
    """Return the result of `report` and then its overlays, as DICOM objects in the study of `image`."""
    from tumorboard.data.sources.workspace import Workspace
    from tumorboard.reports.case_report import create_case_report
    from tumorboard.reports.dicom_output import check_dicom_case, create_dicom_objects
    from tumorboard.reports.language_model import LanguageModelEndpoint

    endpoint = LanguageModelEndpoint.from_environment(llm_url, llm_model)
    with Workspace() as workspace:
        dicom_case = model.read_single_case(image, workspace, covariates)
        check_dicom_case(dicom_case)
        return create_dicom_objects(
            create_case_report(model, dicom_case, methods, slice, case, notes, endpoint, target)
        )
