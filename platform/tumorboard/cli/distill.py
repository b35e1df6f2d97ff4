"""The `distill` command."""

import time
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from tumorboard.cli.options import (
    OverridesOption,
    SeedOption,
    StorageOption,
    TimeBudgetOption,
    build_search_request,
)


def distill_winner(
    teacher_run: Annotated[str, Argument(metavar="RUN", help="The run whose winner is the teacher.")],
    time_budget: TimeBudgetOption = None,
    space: Annotated[
        str | None, Option(metavar="NAME|FILE", help="The student's search space. Default: student.")
    ] = None,
    name: Annotated[str | None, Option(help="The new run's name. Default: RUN-student.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="The teacher's data, if it has moved. Repeatable.")
    ] = None,
    seed: SeedOption = 0,
    assignments: OverridesOption = None,
    storage_location: StorageOption = None,
) -> None:
    """Distill a run's winner into one small network."""
    start_time = time.time()  # The imports below count toward the time budget.
    from tumorboard.cli.search_output import print_search_result

    request = build_search_request(data, space, time_budget, name, seed, assignments, storage_location)
    print_search_result(replace(request, teacher=teacher_run).run_search(start_time))
