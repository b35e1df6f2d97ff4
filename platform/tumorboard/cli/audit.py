"""The `audit` command."""

from typing import Annotated

from typer import Option

from tumorboard.cli.options import OverridesOption, SourcesArgument, StorageOption, TestFoldOption


def run_audit(
    sources: SourcesArgument,
    other_source: Annotated[
        str | None, Option("--against", metavar="OTHER", help="Also look for overlap with this data set.")
    ] = None,
    output_location: Annotated[
        str, Option("--out", metavar="DIR", help="The directory for report.html and images.parquet.")
    ] = "audit",
    test_fold: TestFoldOption = None,
    assignments: OverridesOption = None,
    storage_location: StorageOption = None,
) -> None:
    """Find duplicates, leaks and shortcuts in a data set."""
    from tumorboard.cli.audit_output import write_audit
    from tumorboard.config.data_overrides import load_data_options
    from tumorboard.config.yaml_parsing import parse_overrides
    from tumorboard.runs.run import CACHE_DIRECTORY
    from tumorboard.storage.path import StoragePath, open_storage

    options = load_data_options(parse_overrides(assignments or []))
    output_directory = StoragePath.from_location(output_location)
    cache_directory = open_storage(storage_location) / CACHE_DIRECTORY
    write_audit(sources, other_source, options, test_fold, output_directory, cache_directory)
