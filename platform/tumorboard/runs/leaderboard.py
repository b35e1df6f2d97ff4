"""The leaderboard's rows, their order, and the file that stores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, TypeAdapter
from pydantic_core import from_json

from tumorboard import migrations
from tumorboard.data.options import ScoringUnit, SplitBy
from tumorboard.metrics.scores import Objective, Scores
from tumorboard.metrics.ties import LossDifference
from tumorboard.runs.run import LEADERBOARD_FILE, Run
from tumorboard.settings import Settings


class Row(Settings):
    """A member, a fusion or a baseline with its scores. The field names are public, and are stored."""

    run: str
    name: str
    kind: Literal["member", "fusion", "baseline"]
    winner: bool  # a winner's validation scores are the best of many, and so slightly optimistic
    objective: Objective
    split: str  # a key that is equal for rows with the same validation images and the same test images
    test_set: str  # a key that is equal for rows with the same test images
    split_by: SplitBy = "group"  # with `image`, duplicates and patients can be on both sides of the split
    # If groups were inferred: by how much that raised the accuracy in the project's benchmark, as a fraction.
    inferred_group_optimism: float | None = None
    scored_by: ScoringUnit = "image"
    members: dict[str, float]  # each member's weight in the fusion
    covariates: list[str] = Field(default_factory=list)  # those that the model reads beside the image
    latency_ms: float | None = None  # of the backbones and heads, for one preprocessed image
    size_mb: float | None = None
    training_seconds: float | None = None  # on one worker, including embedding and trials
    within_limits: bool = True
    # `build_rankings` sets the next four fields, which are not stored.
    to_leader: LossDifference | None = None
    cheapest_tie: bool = False  # whether it is the fastest of the rows that tie with the leader
    times_scored: int = 1  # the number of models that have been scored on its test set
    warnings: list[str] | None = None  # sentences on why the model is unusable; None for a baseline
    validation: Scores
    test: Scores | None

    @property
    def label(self) -> str:
        """RUN/NAME, which identifies the row among several runs."""
        return f"{self.run}/{self.name}"


ROW_LIST_ADAPTER = TypeAdapter(list[Row])
_RANKING_FIELDS = {"to_leader", "cheapest_tie", "times_scored", "warnings"}


@dataclass(frozen=True)
class SearchResult:
    """A finished search, as `tumorboard.search` returns it."""

    run: Run
    leaderboard: list[Row]  # best first

    @property
    def name(self) -> str:
        """The run's name."""
        return self.run.name

    @property
    def winner(self) -> Row:
        """The row that was chosen on validation data."""
        return self.leaderboard[0]

    @property
    def model(self) -> str:
        """The path or URL of the winner's model directory."""
        return self.run.model_directory.url


def write_rows(run: Run, rows: Sequence[Row]) -> None:
    """Write the run's leaderboard, which marks the run as finished."""
    content = ROW_LIST_ADAPTER.dump_json(list(rows), exclude={"__all__": _RANKING_FIELDS})
    run.directory.write_bytes(LEADERBOARD_FILE, content)


def read_rows(run: Run) -> list[Row]:
    """Read the run's leaderboard. The rows take the run's current name, in case its directory was renamed."""
    run_format = run.read_record().format
    contents = from_json(run.directory.read_bytes(LEADERBOARD_FILE))
    if migrations.needs_rescoring(run_format, contents[0]):
        contents = _rescore_rows(run, contents)
    rows = ROW_LIST_ADAPTER.validate_python(contents)
    return [row if row.run == run.name else row.model_copy(update={"run": run.name}) for row in rows]


def rank_rows(rows: Sequence[Row]) -> list[Row]:
    """Sort `rows` by validation loss, with those that violate a limit last.

    The first row is always the best of the runs' winners, because a baseline is not a usable model.
    """
    sorted_rows = sorted(
        rows, key=lambda row: (not row.within_limits, row.validation.get_loss(row.objective))
    )
    leader = next(row for row in sorted_rows if row.winner)
    return [leader, *(row for row in sorted_rows if row is not leader)]


def _rescore_rows(run: Run, contents: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the stored rows `contents` with all scores recomputed from the stored predictions."""
    from tumorboard.runs.costs import MemberCosts
    from tumorboard.runs.stored_predictions import SUBSETS, StoredPredictions  # imports pandas

    stored = StoredPredictions(run)
    costs = MemberCosts(run)
    rows = []
    for content in contents:
        scores: dict[str, dict[str, Any]] = {}
        for subset in SUBSETS:
            predictions = stored.get_predictions(content["name"], subset)
            scores[subset] = stored.get_ground_truth(subset).score_predictions(predictions).model_dump()
        size_mb = costs.compute_size_mb(content["members"])
        rows.append(migrations.upgrade_leaderboard_row(content, scores, size_mb))
    return rows
