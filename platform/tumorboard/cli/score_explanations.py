"""The `score-explanations` command."""

import sys
from typing import Annotated

from typer import Option

from tumorboard.cli.options import JsonOption, MethodsOption, ModelArgument, StorageOption


def score_explanations(
    model_name: ModelArgument,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="The run's data, if it has moved or now has masks. Repeatable."),
    ] = None,
    methods: MethodsOption = None,
    image_count: Annotated[
        int,
        Option(
            "--images",
            metavar="N",
            min=1,
            help="The number of images to score each method on. Fast methods get 8 times as many.",
        ),
    ] = 24,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """Score a model's explanation methods and choose its default."""
    from tumorboard.reports.progress import ProgressDisplay
    from tumorboard.reports.score_tables import format_table
    from tumorboard.runs.run import locate_model
    from tumorboard.storage.path import open_storage

    location = locate_model(open_storage(storage_location), model_name)

    # This imports torch, so it follows the validation of the model's name.
    from tumorboard.registry import explanation_scoring

    progress = ProgressDisplay.without_budget()
    with progress.show_bars():
        scores, gallery_path = explanation_scoring.score_explanations(
            location, data or [], methods or [], image_count, progress.set_stage
        )
    if as_json:
        print(scores.model_dump_json(indent=1))
    else:
        rows = [method_scores.format_cells() for method_scores in scores.methods]
        print(*format_table([scores.HEADINGS], rows), sep="\n")
        print(f"The default is {scores.default}: {scores.reason}")
    print(f"The scores are in the model's card. Examples are in {gallery_path}", file=sys.stderr)
