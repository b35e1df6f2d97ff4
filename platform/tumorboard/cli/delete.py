"""The `delete` command."""

from typing import Annotated

from typer import Argument

import tumorboard
from tumorboard.cli.options import StorageOption

BYTES_PER_MB = 1e6


def delete_run(
    run_name: Annotated[str, Argument(metavar="RUN", help="The finished or interrupted run to delete.")],
    storage_location: StorageOption = None,
) -> None:
    """Delete a run, and the cached scans that only it used. Aliases keep working."""
    deletion = tumorboard.delete_run(run_name, storage=storage_location)
    summary = (
        f"Deleted {deletion.name} ({deletion.run_bytes / BYTES_PER_MB:,.1f} MB) and "
        f"{deletion.cache_bytes / BYTES_PER_MB:,.1f} MB of cached scans and features."
    )
    print(summary, *deletion.notes, sep="\n")
