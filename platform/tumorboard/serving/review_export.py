"""Exports the settled cases of the review queue as a source that `tumorboard search --data` reads.

The source is `labels.csv` beside `images/`, which has a PNG for an 8-bit image, a TIFF for any other, and a
multi-page TIFF for a study. The files hold the pixels that the model was given, and no metadata.
"""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tumorboard.data.preprocessing import scale_to_uint8
from tumorboard.data.sources.pseudonyms import compute_case_pseudonym
from tumorboard.errors import TumorboardError, format_count
from tumorboard.serving.review_case import CaseNotFoundError, DamagedCaseError, ReviewCase
from tumorboard.serving.review_queue import ReviewQueue

LABEL_TABLE_FILE = "labels.csv"
# `fold` and `mask` are empty. They must exist if a run's `data.columns` renames them for its other data.
TABLE_COLUMNS = ("path", "label", "patient", "split", "fold", "mask")


class _UnusableCaseError(Exception):
    """A settled case cannot be exported. The message completes "Left out 2 cases ..."."""


@dataclass(frozen=True)
class ExportSummary:
    """The number of exported cases, and the number of omitted ones by reason."""

    exported_count: int
    omitted_counts: Counter[str]

    def describe_omissions(self) -> list[str]:
        """Return a sentence for each reason."""
        return [
            f"Left out {format_count(count, 'case')} {reason}."
            for reason, count in self.omitted_counts.items()
        ]


def export_settled_cases(queue: ReviewQueue, output_directory: Path) -> ExportSummary:
    """Write the settled cases of `queue`, with the reviewers' labels, to the empty `output_directory`.

    Every row has the split `train`, which keeps it out of the test set of the run that a search extends.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise TumorboardError(f"{output_directory} is not an empty directory. Export to a new directory.")
    settled_cases = queue.list_cases("settled")
    if not settled_cases:
        raise TumorboardError("No case has been settled, so there is nothing to export.")
    patients = _assign_patients(settled_cases)
    rows = []
    omitted_counts = Counter[str]()
    for cases in _group_by_input(settled_cases):
        try:
            label, slices = _read_labeled_slices(queue, cases)
        except _UnusableCaseError as error:
            omitted_counts[str(error)] += 1
        else:
            path = _write_slices(slices, output_directory / "images", cases[0].id)
            relative_path = path.relative_to(output_directory).as_posix()
            rows.append((relative_path, label, patients[cases[0].id], "train", "", ""))
        if len(cases) > 1:
            omitted_counts["for which the same scan has a later decision"] += len(cases) - 1
    if queue.damaged_files:
        omitted_counts["with a damaged record, which `tumorboard review` names"] = len(queue.damaged_files)
    summary = ExportSummary(len(rows), omitted_counts)
    if not rows:
        raise TumorboardError(" ".join(["No settled case can be exported.", *summary.describe_omissions()]))
    with (output_directory / LABEL_TABLE_FILE).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([TABLE_COLUMNS, *rows])
    return summary


def _group_by_input(cases: Sequence[ReviewCase]) -> Iterable[list[ReviewCase]]:
    """Group the cases that label the same pixels, as under two models. The latest decision comes first."""
    groups: dict[tuple[str, int | None], list[ReviewCase]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.history[-1].time):
        groups[case.input_sha256, case.reviewed_slice_index].insert(0, case)
    return groups.values()


def _assign_patients(cases: Sequence[ReviewCase]) -> dict[str, str]:
    """Return the `patient` cell by the ID of each case.

    A reviewer's latest entry takes precedence over the patient in the uploaded files. A case with neither
    takes the patient of the cases with the same input or case ID, or else the pseudonym of its case ID.
    """

    def get_known_patient(case: ReviewCase) -> str:
        entered_pseudonyms = (decision.patient_pseudonym for decision in reversed(case.history))
        return next(filter(None, entered_pseudonyms), case.patient_pseudonym)

    def list_links(case: ReviewCase) -> list[str]:
        return list(filter(None, [case.input_sha256, compute_case_pseudonym(case.case_id or "")]))

    patients_by_link: dict[str, set[str]] = defaultdict(set)
    for case in filter(get_known_patient, cases):
        for link in list_links(case):
            patients_by_link[link].add(get_known_patient(case))

    def infer_patient(case: ReviewCase) -> str:
        linked_patients = (patients_by_link[link] for link in list_links(case))
        unambiguous_patients = (min(patients) for patients in linked_patients if len(patients) == 1)
        return next(unambiguous_patients, compute_case_pseudonym(case.case_id or ""))

    return {case.id: get_known_patient(case) or infer_patient(case) for case in cases}


def _read_labeled_slices(queue: ReviewQueue, cases: Sequence[ReviewCase]) -> tuple[str, list[np.ndarray]]:
    """Return the label of the first of `cases`, and the slices that it describes from any that has images."""
    label, slice_index = cases[0].history[-1].label, cases[0].reviewed_slice_index
    if label is None:
        raise _UnusableCaseError("settled as none of the classes")
    case = next((case for case in cases if case.has_image), cases[0])
    try:
        kept_slices = queue.read_images(case).slices
    except CaseNotFoundError:
        raise _UnusableCaseError(
            "without images. To add them, upload those scans again to a server with --set keep_images=true"
        ) from None
    except DamagedCaseError:
        raise _UnusableCaseError("with damaged images") from None
    slices_by_index = dict(zip(case.list_kept_slice_indices(len(kept_slices)), kept_slices, strict=True))
    labeled_indices = range(len(case.slices) or 1) if slice_index is None else [slice_index]
    if not slices_by_index.keys() >= set(labeled_indices):
        raise _UnusableCaseError("for which version 0.2.0 kept only one slice of a study")
    return label, [slices_by_index[index].decode() for index in labeled_indices]


def _write_slices(slices: Sequence[np.ndarray], directory: Path, stem: str) -> Path:
    """Write [height, width, channel] `slices` as one file in `directory`, and return its path."""
    first_image, *other_images = map(_convert_to_image, slices)
    directory.mkdir(parents=True, exist_ok=True)
    if other_images or first_image.mode == "F":
        path = directory / f"{stem}.tif"
        first_image.save(path, save_all=True, append_images=other_images, compression="tiff_adobe_deflate")
    else:
        path = directory / f"{stem}.png"
        first_image.save(path)
    return path


def _convert_to_image(pixels: np.ndarray) -> Image.Image:
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0])
    # Pillow has no color mode with more than 8 bits.
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else scale_to_uint8(pixels))
