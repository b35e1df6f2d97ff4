"""The `explain` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tumorboard.cli.model_loading import load_model
from tumorboard.cli.options import (
    CovariatesOption,
    ImagesArgument,
    MethodsOption,
    ModelArgument,
    SliceOption,
    StorageOption,
    TargetOption,
    parse_covariates,
)
from tumorboard.explain import DEFAULT_TOP_COUNT


def explain_images(
    model_name: ModelArgument,
    paths: ImagesArgument,
    methods: MethodsOption = None,
    target: TargetOption = None,
    slice_number: SliceOption = None,
    top_count: Annotated[
        int, Option("--top", metavar="N", min=0, help="The number of slices to map in a whole study.")
    ] = DEFAULT_TOP_COUNT,
    sample_count: Annotated[
        int | None,
        Option(
            "--samples", metavar="N", help="The number of samples to draw. Default: depends on the method."
        ),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the methods that draw samples.")] = 0,
    background: Annotated[
        str | None, Option(metavar="PATH", help="Labeled scans to use as SHAP's background data.")
    ] = None,
    covariate_assignments: CovariatesOption = None,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The directory for STEM.METHOD.png and STEM.METHOD.npy.")
    ] = Path("explanations"),
    storage_location: StorageOption = None,
) -> None:
    """Write maps of the evidence for each prediction."""
    from tumorboard.cli.explanation_files import find_input_images, write_explanations
    from tumorboard.cli.study_explanation_files import find_input_studies, write_study_explanations
    from tumorboard.data.parallel import raise_read_errors
    from tumorboard.data.sources.workspace import Workspace

    covariates = parse_covariates(covariate_assignments)
    errors: list[str] = []
    with Workspace() as workspace:
        for path in paths:  # A missing path is reported before the slow model loading.
            workspace.materialize_source(path)
        model = load_model(model_name, storage_location)
        options = model.build_explanation_options(target, sample_count, seed, background, covariates)
        if model.ensemble.fusion.study_rule and slice_number is None:
            studies, paths = find_input_studies(model, paths, workspace, errors)
            write_study_explanations(
                model, studies, methods or [], options, top_count, output_directory, errors
            )
        if paths:
            input_images = find_input_images(paths, slice_number, workspace, model.ensemble.info, errors)
            write_explanations(model, input_images, methods or [], options, output_directory, errors)
    raise_read_errors(errors)
