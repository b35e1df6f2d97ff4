"""The `predict` command."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tumorboard.cli.model_loading import load_model
from tumorboard.cli.options import (
    CovariatesOption,
    ImagesArgument,
    ModelArgument,
    StorageOption,
    parse_covariates,
)
from tumorboard.errors import TumorboardError, format_count

if TYPE_CHECKING:
    from tumorboard.inference.predictions import Prediction


def predict_images(
    model_name: ModelArgument,
    paths: ImagesArgument,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per line.")] = False,
    series: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="The DICOM series to read, or SEQUENCE=TEXT. Default: as in training."),
    ] = None,
    covariate_assignments: CovariatesOption = None,
    covariate_table: Annotated[
        str | None, Option(metavar="FILE", help="A table with each scan's path and covariates.")
    ] = None,
    output_location: Annotated[
        str | None,
        Option("--out", metavar="FILE", help="Write a .csv or .parquet table instead of printing."),
    ] = None,
    storage_location: StorageOption = None,
) -> None:
    """Classify images, volumes or DICOM studies."""
    from tumorboard.data.parallel import raise_read_errors
    from tumorboard.data.sources.workspace import Workspace
    from tumorboard.reports.prediction_table import PredictionTable

    if as_json and output_location is not None:
        raise TumorboardError("Give only one of --json and --out.")
    if covariate_assignments and covariate_table:
        raise TumorboardError("Give only one of --covariate and --covariate-table.")
    covariates = covariate_table or parse_covariates(covariate_assignments)
    table = None if output_location is None else PredictionTable(output_location)
    errors: list[str] = []
    with Workspace() as workspace:
        available_paths = []
        for path in paths:
            try:
                workspace.materialize_source(path)
                available_paths.append(path)
            except (TumorboardError, OSError) as error:
                errors.append(str(error))
        if available_paths:  # Otherwise the slow model loading would only delay the error.
            model = load_model(model_name, storage_location)
            cases = model.iter_cases(available_paths, workspace, series, errors, covariates)
            if table:
                from tumorboard.pipeline.batch_prediction import predict_to_table

                if row_count := predict_to_table(model, list(cases), table, errors):
                    print(f"Wrote {format_count(row_count, 'row')} to {output_location}.", file=sys.stderr)
            else:
                for result in model.classify_cases(cases, errors):
                    for prediction, subject in result.list_predictions():
                        print(
                            prediction.model_dump_json()
                            if as_json
                            else format_prediction(prediction, subject)
                        )
    raise_read_errors(errors)


def format_prediction(prediction: Prediction, subject: str = "") -> str:
    """Format `prediction` as one line. `subject` names a part of a volume, such as `slice 3` or `study`."""
    line = f"{prediction.path}  {subject}" if subject else f"{prediction.path}"
    line += f"  {prediction.label}  {prediction.probabilities[prediction.label]:.1%}"
    if decision := prediction.describe_decision():
        line += f"  ({decision})"
    if prediction.missing_sequences:
        line += f"  without {', '.join(prediction.missing_sequences)}"
    if prediction.needs_review:
        line += f"  needs review: {', '.join(prediction.review_reasons)}"
    return line
