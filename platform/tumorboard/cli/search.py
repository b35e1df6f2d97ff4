"""The `search` command."""

import time
from dataclasses import replace
from typing import Annotated

from typer import Option

from tumorboard.cli.options import (
    DataOption,
    OverridesOption,
    SeedOption,
    SpaceOption,
    StorageOption,
    TestFoldOption,
    TimeBudgetOption,
    build_search_request,
)


def run_search(
    data: DataOption = None,
    space: SpaceOption = None,
    time_budget: TimeBudgetOption = None,
    test_fold: TestFoldOption = None,
    name: Annotated[str | None, Option(help="The run's name. Repeat the command to resume the run.")] = None,
    from_run: Annotated[
        str | None, Option("--from", metavar="RUN", help="Start from that run's data, split and members.")
    ] = None,
    seed: SeedOption = 0,
    assignments: OverridesOption = None,
    storage_location: StorageOption = None,
    mlflow: Annotated[bool, Option("--mlflow", help="Log the finished run to MLFLOW_TRACKING_URI.")] = False,
) -> None:
    """Train members, fuse them and save the winner."""
    start_time = time.time()  # The imports below count toward the time budget.
    from tumorboard.cli.search_output import print_search_result

    request = build_search_request(data, space, time_budget, name, seed, assignments, storage_location)
    request = replace(request, test_fold=test_fold, from_run=from_run, mlflow=mlflow)
    print_search_result(request.run_search(start_time))
