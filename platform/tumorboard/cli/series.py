"""The `series` command."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from tumorboard.cli.options import StorageOption
from tumorboard.errors import TumorboardError, format_count, format_list

if TYPE_CHECKING:
    from tumorboard.data.formats.protocol import ScanMetadata

TABLE_HEADER = ["number", "description", "sequence", "plane", "patients", "series", "slices", "left out as"]


def list_series(
    source: Annotated[str, Argument(metavar="PATH", help="A directory or zip that contains DICOM files.")],
    storage_location: StorageOption = None,  # Unused. Every command accepts --storage.
) -> None:
    """List the DICOM series in a directory or zip."""
    from tumorboard.data.sources.directories import select_scans
    from tumorboard.data.sources.workspace import Workspace
    from tumorboard.data.studies import HeaderIndex, is_dicom
    from tumorboard.reports.score_tables import format_table

    with Workspace() as workspace:
        path = workspace.materialize_source(source)
        headers = HeaderIndex(())
        files, notes = select_scans(path, skip_masks=False) if path.is_dir() else ([path], [])
        headers.read_headers(files, workspace.get_origin)
    dicom_files = list(filter(is_dicom, headers.metadata.values()))
    if not dicom_files:
        raise TumorboardError(f"{source} contains no readable DICOM files.{format_list(headers.read_errors)}")
    print(*format_table([TABLE_HEADER], _summarize_series(dicom_files), 4), sep="\n")
    if other_count := len(headers.metadata) - len(dicom_files):
        notes.append(f"Ignored {format_count(other_count, 'scan file')} in other formats than DICOM.")
    for note in notes:
        print(note)
    if headers.read_errors:
        print(
            f"Cannot read {format_count(len(headers.read_errors), 'file')}:{format_list(headers.read_errors)}"
        )
    print("\nChoose by number, or by part of the description: --set data.series=TEXT")
    print("Map sequences in the same way: --set 'data.sequences={T1c: TEXT, FLAIR: TEXT}'")
    if any(file.excluded_kind for file in dicom_files):
        print("A series that is left out is used if you choose it by its whole description or by its kind.")


def _summarize_series(dicom_files: Iterable[ScanMetadata]) -> list[list[str]]:
    """Return one table row for each series number and description, counted over all patients."""
    groups: defaultdict[tuple[str, str, str], list[ScanMetadata]] = defaultdict(list)
    for file in dicom_files:
        groups[file.series_number, file.description, file.excluded_kind].append(file)
    rows = []
    for key in sorted(groups, key=lambda key: (key[0].zfill(12), key)):  # Padding sorts numbers by value.
        number, description, excluded_kind = key
        files = groups[key]
        patient_count = len({file.patient for file in files})
        series_count = len({(file.patient, file.series) for file in files})
        slice_count = sum(file.frame_count for file in files)
        sequences = ", ".join(sorted({file.sequence for file in files if not excluded_kind} - {""}))
        planes = ", ".join(sorted({file.plane for file in files} - {""}))
        counts = map(str, (patient_count, series_count, slice_count))
        rows.append([number, description, sequences, planes, *counts, excluded_kind])
    return rows
