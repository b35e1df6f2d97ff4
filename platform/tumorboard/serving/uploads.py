"""Turns a request's files into cases, within the server's limits. A file name is never used as a path."""

import hashlib
import io
import zipfile
from collections.abc import Sequence
from pathlib import PureWindowsPath

from tumorboard.data.case_reader import find_cases, read_file_case
from tumorboard.data.cases import Case
from tumorboard.data.decoder import SCAN_SUFFIXES, VOLUME_SUFFIXES, is_dicom_file, open_scan, open_source
from tumorboard.data.sequences.layout import ANY_SEQUENCES, SequenceLayout
from tumorboard.data.sequences.study_files import parse_segmentation_name
from tumorboard.data.sources.directories import is_visible_name
from tumorboard.data.sources.patient_ids import find_id_in_name
from tumorboard.data.sources.pseudonyms import compute_patient_pseudonym
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError, format_count
from tumorboard.serving.messages import Upload
from tumorboard.serving.server_config import ServerSettings
from tumorboard.serving.study_images import StudyImages

ZIP_SIGNATURE = b"PK\x03\x04"
MAX_UNPACKED_RATIO = 8  # A request's zips may unpack to this multiple of `max_body_mb`.
MAX_MEAN_PIXELS_PER_SLICE = 1024**2  # A request may have this multiple of `max_slices` as pixels.


class RequestTooLargeError(TumorboardError):
    """The request exceeds a limit in `ServerSettings`."""


def read_uploaded_cases(
    uploads: Sequence[Upload],
    workspace: Workspace,
    series: Sequence[str],
    by_study: bool,
    settings: ServerSettings,
    layout: SequenceLayout = ANY_SEQUENCES,
) -> tuple[list[Case], list[str]]:
    """Group `uploads` into cases, and check their size from the headers before any pixel is decoded.

    `series`, `by_study` and `layout` select and group series as in `find_cases`. Return the cases, in the
    order of `uploads` with studies of several files last, and notes on the files that were skipped.
    """
    uploads, skipped_file_notes = _skip_unrelated_files(uploads)
    if layout.names:
        uploads = _skip_study_sidecars(uploads, skipped_file_notes)
    _check_limit(len(uploads), settings.max_slices, "files")
    # A single DICOM file is a case by itself. Several are grouped into studies.
    dicom_uploads = [upload for upload in uploads if len(uploads) > 1 and is_dicom_file(upload.content)]
    sequence_uploads = [
        upload for upload in uploads if len(uploads) > 1 and _is_sequence_file(upload, layout)
    ]
    cases: list[Case] = []
    unpacked_bytes = 0
    for upload in uploads:
        if upload.content.startswith(ZIP_SIGNATURE):
            unpacked_bytes += _count_unpacked_bytes(upload, settings)
            max_unpacked_mb = MAX_UNPACKED_RATIO * settings.max_body_mb
            _check_limit(unpacked_bytes // 2**20, max_unpacked_mb, "MiB once unpacked")
            files = [(upload.filename or "the zip", upload.content)]
            directory = workspace.store_files("the upload", files, ".zip")
            cases += find_cases(
                next(directory.iterdir()), workspace, series, by_study, skipped_file_notes, layout=layout
            )
        elif not (dicom_uploads and is_dicom_file(upload.content)) and upload not in sequence_uploads:
            cases.append(read_file_case(upload.content, upload.filename, series, skipped_file_notes, layout))
    for name, study_uploads in (("the series", dicom_uploads), ("the study", sequence_uploads)):
        if study_uploads:
            files = [(upload.filename or "a file", upload.content) for upload in study_uploads]
            # The readers detect a file's format from its content, whatever its suffix.
            directory = workspace.store_files(name, files, ".dcm")
            cases += find_cases(directory, workspace, series, by_study, skipped_file_notes, layout=layout)
    _check_slice_limits(cases, settings)
    return cases, skipped_file_notes


def decode_studies(cases: Sequence[Case], settings: ServerSettings) -> list[StudyImages]:
    """Return the pixels of each of `cases` for the viewer, if they fit in `max_study_mb` together."""
    studies: list[StudyImages] = []
    byte_count = 0
    for case in cases:
        studies.append(StudyImages.from_case(case))
        byte_count += studies[-1].byte_count
        _check_limit(byte_count // 2**20, settings.max_study_mb, "MiB of compressed pixels")
    return studies


def compute_input_hash(case: Case) -> str:
    """Return the SHA-256 of the case's file, or of its files concatenated in slice order."""
    hasher = hashlib.sha256()
    for source in case.files:
        with open_source(source, "") as file:
            hasher.update(file.read())
    return hasher.hexdigest()


def find_patient_pseudonym(case: Case) -> str:
    """Return the pseudonym of the patient ID in the case's first file or else in its name, or ""."""
    first_slice = case.slices[0].stored_slice
    with open_scan(first_slice.source, first_slice.name) as scan:
        header_pseudonym = compute_patient_pseudonym(scan.metadata.patient)
    return header_pseudonym or compute_patient_pseudonym(find_id_in_name(first_slice.name))


def _skip_unrelated_files(uploads: Sequence[Upload]) -> tuple[Sequence[Upload], list[str]]:
    """Drop system files such as `Thumbs.db` and, beside DICOM files, all others that are not scans.

    Return the remaining uploads, and a note if any was dropped. A file that may be a damaged slice remains.
    """
    has_dicom = any(is_dicom_file(upload.content) for upload in uploads)

    def is_related(upload: Upload) -> bool:
        path = PureWindowsPath(upload.filename or "")  # This class splits at both kinds of slash.
        if not is_visible_name(path.name):
            # macOS stores the metadata of `1.dcm` as `._1.dcm`. Other hidden files are judged by content.
            return not path.name.startswith("._") and _has_scan_content(upload)
        # DICOM files are often named without a suffix, or by a UID, whose last part is a number.
        may_be_slice = not path.suffix[1:2].isalpha() or path.name.casefold().endswith(SCAN_SUFFIXES)
        return not has_dicom or may_be_slice or _has_scan_content(upload)

    related_uploads = list(filter(is_related, uploads))
    if len(related_uploads) in (0, len(uploads)):
        return uploads, []
    skipped_count = len(uploads) - len(related_uploads)
    return related_uploads, [f"Left out {format_count(skipped_count, 'file')} without a scan."]


def _skip_study_sidecars(uploads: Sequence[Upload], notes: list[str]) -> Sequence[Upload]:
    """Drop the segmentations and JSON files that accompany a study's volumes, unless nothing else remains."""
    scans = [
        upload
        for upload in uploads
        if not (parse_segmentation_name(name := upload.filename or "") or name.casefold().endswith(".json"))
    ]
    if 0 < len(scans) < len(uploads):
        notes.append(f"Left out {format_count(len(uploads) - len(scans), 'file')} with a mask or JSON.")
    return scans or uploads


def _is_sequence_file(upload: Upload, layout: SequenceLayout) -> bool:
    """Return whether `upload`, which is neither DICOM nor a zip, may share a study with other files."""
    if is_dicom_file(upload.content) or upload.content.startswith(ZIP_SIGNATURE):
        return False
    is_volume = (upload.filename or "").casefold().endswith(VOLUME_SUFFIXES)
    return layout.is_stacked or (bool(layout.names) and is_volume)


def _has_scan_content(upload: Upload) -> bool:
    if is_dicom_file(upload.content) or (upload.filename and upload.filename.casefold().endswith(".zip")):
        return True
    try:
        with open_scan(upload.content):
            return True
    except TumorboardError:
        return False


def _check_slice_limits(cases: Sequence[Case], settings: ServerSettings) -> None:
    slices = [case_slice for case in cases for case_slice in case.slices]
    _check_limit(len(slices), settings.max_slices, "slices")
    pixel_counts = [count for case in cases for count in _list_pixel_counts(case)]
    _check_limit(max(pixel_counts), settings.max_pixels, "pixels in a slice")
    max_total_pixels = max(settings.max_pixels, settings.max_slices * MAX_MEAN_PIXELS_PER_SLICE)
    _check_limit(sum(pixel_counts), max_total_pixels, "pixels")


def _list_pixel_counts(case: Case) -> list[int]:
    """Return the pixel count of each slice in the files of `case`."""
    counts = []
    for source, name in case.files.items():
        with open_scan(source, name) as scan:
            counts += [scan.metadata.pixel_count] * (scan.metadata.frame_count * scan.metadata.volume_count)
    return counts


def _count_unpacked_bytes(upload: Upload, settings: ServerSettings) -> int:
    try:
        entries = zipfile.ZipFile(io.BytesIO(upload.content)).infolist()
    except Exception:  # Extracting the archive fails too, with a message that names the cause.
        return 0
    _check_limit(len(entries), settings.max_file_count, "entries in a zip")
    return sum(entry.file_size for entry in entries)


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise RequestTooLargeError(f"The request has {count:,} {unit}, and this server's limit is {limit:,}.")
