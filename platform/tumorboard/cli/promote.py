"""The `promote` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tumorboard.cli.options import StorageOption
from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.runs.aliases import Alias


def promote_model(
    run_name: Annotated[
        str | None, Argument(metavar="RUN", help="The run to promote. Omit it with --rollback or --history.")
    ] = None,
    row_name: Annotated[
        str | None,
        Option("--row", metavar="NAME", help="The leaderboard row to promote. Default: the winner."),
    ] = None,
    alias_name: Annotated[str, Option("--alias", metavar="NAME", help="The alias to use.")] = "production",
    force: Annotated[
        bool,
        Option("--force", help="Promote even if a check fails, such as a worse score or other classes."),
    ] = False,
    rollback: Annotated[bool, Option("--rollback", help="Point the alias at its previous model.")] = False,
    history: Annotated[bool, Option("--history", help="List the alias's promotions and rollbacks.")] = False,
    storage_location: StorageOption = None,
) -> None:
    """Point an alias at a permanent copy of a model."""
    from tumorboard.registry.promotion import open_alias, promote_row
    from tumorboard.runs.run import Run
    from tumorboard.storage.path import open_storage

    if bool(run_name) + rollback + history != 1 or (row_name and not run_name):
        raise TumorboardError("Give one of RUN, --rollback and --history. --row requires RUN.")
    alias = open_alias(open_storage(storage_location), alias_name)
    if history:
        _print_history(alias)
        return
    if run_name:
        event = promote_row(Run.open_finished(alias.storage, run_name), row_name, alias, force, print)
    else:
        event = alias.roll_back()
    print(f"{alias_name} is now {event.model} ({event.row}), in {alias.models_directory / event.folder}")


def _print_history(alias: Alias) -> None:
    events = alias.read_history()
    for event in events:
        forced = f"  forced: {' '.join(event.forced)}" if event.forced else ""
        print(f"{event.time:%Y-%m-%d %H:%M:%S} UTC  {event.action}  {event.model}  {event.row}{forced}")
    if not events:
        print(f"Nothing has been promoted to {alias.name}.")
