"""States how the leaderboard ranks two rows, and why a comparison of only those two can disagree."""

from collections.abc import Iterator
from contextlib import suppress

from tumorboard.errors import TumorboardError
from tumorboard.registry.model_reference import ModelReference
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.ranking import Ranking, build_rankings
from tumorboard.runs.run import Run, list_finished_runs


def describe_leaderboard_ranks(
    first: ModelReference, second: ModelReference, better_label: str | None, uses_validation: bool
) -> list[str]:
    """Return a paragraph for each leaderboard that ranks both rows: that of their runs, and that of all runs.

    Args:
        first: One compared model.
        second: The other one.
        better_label: The label of the model that the comparison finds significantly better, or None.
        uses_validation: Whether the comparison used the same cases as the leaderboard.
    """
    if not (first.run and second.run) or first.label == second.label:
        return []
    if first.run.name == second.run.name and first.run != second.run:
        return []  # no leaderboard has two runs with the same name
    commands_by_text: dict[str, str] = {}
    for command, ranking in _iter_rankings(first.run, second.run):
        rows = [row for row in ranking.rows if row.label in (first.label, second.label)]
        if len(rows) == 2:
            commands_by_text.setdefault(
                _describe_ranking(ranking, rows[0], rows[1], better_label, uses_validation), command
            )
    return [f"`{command}` {text}" for text, command in commands_by_text.items()]


def _iter_rankings(first_run: Run, second_run: Run) -> Iterator[tuple[str, Ranking]]:
    """Yield the rankings of the two runs and of their whole storage, each with the command that shows it."""
    runs = list({run.name: run for run in (first_run, second_run)}.values())
    for ranking in build_rankings(runs):
        yield " ".join(["tumorboard leaderboard", *(run.name for run in runs)]), ranking
    if first_run.storage == second_run.storage:
        with suppress(TumorboardError):  # with an unreadable run, that command shows no ranking either
            for ranking in build_rankings(list_finished_runs(first_run.storage)):
                yield "tumorboard leaderboard", ranking


def _describe_ranking(
    ranking: Ranking, higher: Row, lower: Row, better_label: str | None, uses_validation: bool
) -> str:
    """Describe the ranks of `higher` and `lower`, with the reason if they suggest another verdict."""
    marks = [_get_mark(row) for row in (higher, lower)]
    if higher is ranking.leader:
        text = f"has {higher.label} as its leader, and marks {lower.label} as `{marks[1]}`."
    else:
        text = (
            f"ranks {higher.label} (`{marks[0]}`) above {lower.label} (`{marks[1]}`), and tests each only "
            f"against its leader, {ranking.leader.label}."
        )
    suggested_label = None
    if marks[0] != marks[1]:
        suggested_label = (higher if marks[0] == "better" or marks[1] == "worse" else lower).label
    if suggested_label == better_label:
        return text
    if not uses_validation:
        return f"{text} Its verdict differs because it uses the validation data."
    if higher is ranking.leader:
        text += (
            f" Its verdict differs because it corrects for selecting the best of {len(ranking.rows)} rows, "
            "whereas this test covers one pair. If you chose the pair from the leaderboard, rely on the "
            "leaderboard."
        )
    else:
        text += " This test compares the two with each other, so its verdict differs."
    if better_label == lower.label:
        text += f" {lower.label} ranks lower only because it is a baseline or violates a limit."
    return text


def _get_mark(row: Row) -> str:
    """Return the row's entry in the leaderboard's column `versus leader`. The leader ties with itself."""
    assert row.to_leader
    if row.to_leader.tied:
        return "tie"
    return "worse" if row.to_leader.loss > 0 else "better"
