"""The arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.pipeline.request import SearchRequest

_DATASET_HELP = "A directory with one subdirectory per class, a zip or a label table, local or at s3://."

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A run, an alias or a model directory.")]
ImagesArgument = Annotated[
    list[str], Argument(metavar="PATH...", help="Images or volumes, or directories or zips of them.")
]
SourcesArgument = Annotated[
    list[str], Argument(metavar="PATH...", help=f"{_DATASET_HELP} Several paths are merged.")
]

StorageOption = Annotated[
    str | None,
    Option(
        "--storage",
        metavar="DIR|s3://...",
        help="Where runs and the cache are stored. Default: TUMORBOARD_STORAGE, or ./runs.",
    ),
]
DataOption = Annotated[
    list[str] | None,
    Option("--data", metavar="PATH", help=f"{_DATASET_HELP} Repeatable. Default: synthetic phantoms."),
]
SpaceOption = Annotated[
    str | None,
    Option(
        "--space",
        metavar="NAME|FILE",
        help="The search space: quick, default, thorough, the name of a paper's space, or a YAML file.",
    ),
]
TimeBudgetOption = Annotated[
    float | None,
    Option(
        "--time-budget",
        metavar="SECONDS",
        help="The wall-clock time for one whole search. Default: the search space's time_budget.",
    ),
]
SeedOption = Annotated[
    int,
    Option(
        "--seed", metavar="N", help="Seeds the validation folds and training. It never changes the test set."
    ),
]
TestFoldOption = Annotated[
    int | None, Option("--test-fold", metavar="K", help="Use the rows whose fold is K as the test set.")
]
OverridesOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
CovariatesOption = Annotated[
    list[str] | None,
    Option("--covariate", metavar="NAME=VALUE", help="A clinical value, such as age=54. Repeatable."),
]
MethodsOption = Annotated[
    list[str] | None,
    Option(
        "--method",
        metavar="NAME",
        help="An explanation method, such as gradcam, attention, lime, shap or member-shap. Repeatable.",
    ),
]
TargetOption = Annotated[
    str | None, Option(metavar="CLASS", help="The class to explain. Default: the predicted class.")
]
SliceOption = Annotated[
    int | None, Option("--slice", metavar="N", help="The slice of a volume or series, counted from 0.")
]


def parse_covariates(assignments: list[str] | None) -> dict[str, str]:
    """Return the values of the `--covariate` flags by name."""
    values: dict[str, str] = {}
    for assignment in assignments or []:
        name, separator, value = map(str.strip, assignment.partition("="))
        if not (name and separator) or name in values:
            raise TumorboardError(f"--covariate {assignment}: write NAME=VALUE, and give each name once.")
        values[name] = value
    return values


def build_search_request(
    data: list[str] | None,
    space: str | None,
    time_budget: float | None,
    name: str | None,
    seed: int,
    assignments: list[str] | None,
    storage_location: str | None,
) -> SearchRequest:
    """Combine the options that all search commands share. `--time-budget` takes precedence over `--set`."""
    from tumorboard.config.yaml_parsing import parse_overrides
    from tumorboard.pipeline.request import SearchRequest

    overrides = parse_overrides(assignments or [])
    if time_budget is not None:
        overrides["time_budget"] = time_budget
    return SearchRequest(data or [], space, overrides, None, name, seed, storage_location)
