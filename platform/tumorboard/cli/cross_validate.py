"""The `cross-validate` command."""

import json
import time
from typing import Annotated

from typer import Option

from tumorboard.cli.options import (
    DataOption,
    JsonOption,
    OverridesOption,
    SeedOption,
    SpaceOption,
    StorageOption,
    TimeBudgetOption,
    build_search_request,
)


def run_cross_validation(
    data: DataOption = None,
    space: SpaceOption = None,
    time_budget: TimeBudgetOption = None,
    fold_count: Annotated[
        int | None,
        Option(
            "--folds",
            metavar="N",
            min=2,
            max=20,
            help="Draw N outer folds. Default: the label table's folds, or 5 if it has none.",
        ),
    ] = None,
    attribute: Annotated[
        str | None,
        Option("--by", metavar="COLUMN", help="Leave out one value of COLUMN at a time, such as one site."),
    ] = None,
    name: Annotated[
        str | None, Option(help="The runs are named NAME-foldK. Repeat the command to resume them.")
    ] = None,
    seed: SeedOption = 0,
    assignments: OverridesOption = None,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """Run one search per outer fold, and pool the test scores."""
    start_time = time.time()  # The imports below count toward the first search's time budget.
    from tumorboard.cli.search_output import print_cross_validation_result
    from tumorboard.pipeline.cross_validation import cross_validate

    request = build_search_request(data, space, time_budget, name, seed, assignments, storage_location)
    result = cross_validate(request, fold_count, attribute, start_time)
    if as_json:
        winners = [search.winner.model_dump() for search in result.searches]
        content = {"pooled": result.pooled.model_dump(), "winners": winners, "left_out": result.left_out}
        print(json.dumps(content, indent=1))
    else:
        print_cross_validation_result(result.searches, result.pooled, result.left_out)
