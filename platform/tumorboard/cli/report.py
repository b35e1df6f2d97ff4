"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tumorboard.cli.model_loading import load_model
from tumorboard.cli.options import (
    CovariatesOption,
    MethodsOption,
    ModelArgument,
    SliceOption,
    StorageOption,
    TargetOption,
    parse_covariates,
)
from tumorboard.cli.predict import format_prediction


def write_report(
    model_name: ModelArgument,
    path: Annotated[str, Argument(metavar="PATH", help="One image, volume or DICOM series.")],
    output_path: Annotated[Path, Option("--out", metavar="FILE.pdf", help="The file to write.")] = Path(
        "report.pdf"
    ),
    dicom_directory: Annotated[
        Path | None,
        Option(
            "--dicom", metavar="DIR", help="Also write the report and its overlays as DICOM files to DIR."
        ),
    ] = None,
    methods: MethodsOption = None,
    target: TargetOption = None,
    slice_index: SliceOption = None,
    covariate_assignments: CovariatesOption = None,
    case_id: Annotated[str, Option("--case", metavar="TEXT", help="Your identifier for the case.")] = "",
    notes: Annotated[str, Option(metavar="TEXT", help="Text to print in the report's notes section.")] = "",
    llm_url: Annotated[
        str | None,
        Option(metavar="URL", help="An OpenAI-compatible endpoint that writes the report's text."),
    ] = None,
    llm_model: Annotated[
        str | None, Option(metavar="NAME", help="The language model to use at that endpoint.")
    ] = None,
    storage_location: StorageOption = None,
) -> None:
    """Write a PDF report of one case."""
    from tumorboard.data.sources.workspace import Workspace

    covariates = parse_covariates(covariate_assignments)
    with Workspace() as workspace:
        workspace.materialize_source(path)  # Rejects a missing path before the slow model loading.
        model = load_model(model_name, storage_location)

        from tumorboard.reports import dicom_output
        from tumorboard.reports.case_report import create_case_report
        from tumorboard.reports.language_model import LanguageModelEndpoint

        endpoint = LanguageModelEndpoint.from_environment(llm_url, llm_model)
        case = model.read_single_case(path, workspace, covariates)
        if dicom_directory:
            dicom_output.check_dicom_case(case)
            dicom_directory.mkdir(parents=True, exist_ok=True)
        report = create_case_report(model, case, methods or [], slice_index, case_id, notes, endpoint, target)
        dicom_objects = dicom_output.create_dicom_objects(report) if dicom_directory else []
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_bytes(report.pdf)
    print(format_prediction(report.prediction))
    print(f"Wrote {output_path}. {report.text_source}")
    if dicom_directory:
        for filename, content in dicom_output.encode_dicom_files(dicom_objects).items():
            (dicom_directory / filename).write_bytes(content)
            print(f"Wrote {dicom_directory / filename}.")
