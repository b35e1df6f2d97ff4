"""Reads what DICOM output needs from the slice that a report shows, and checks that it can be written."""

from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pydicom

from tumorboard.data.cases import CaseSlice
from tumorboard.data.decoder import open_scan, open_source
from tumorboard.data.formats.dicom import DicomScan
from tumorboard.data.sequences.stack import SequenceStack
from tumorboard.errors import TumorboardError

MIN_DIRECTION_COSINE = 0.05  # a smaller component gets no letter in PatientOrientation


@dataclass(frozen=True)
class DicomSource:
    """The DICOM file of one slice."""

    header: pydicom.Dataset  # without the pixel data
    frame_number: int | None  # in stored order, from 1; None for a single-frame file
    # [2, 3], the LPS step in mm along a row and down a column of the decoded slice. None without geometry.
    pixel_steps: np.ndarray | None

    @property
    def patient_orientation(self) -> list[str]:
        """The directions of the decoded slice's rows and columns, such as ["L", "PF"]. Empty if unknown."""
        return [] if self.pixel_steps is None else list(map(_format_direction, self.pixel_steps))


def read_dicom_source(case_slice: CaseSlice) -> DicomSource:
    """Read the source of `case_slice`. Raise TumorboardError if DICOM output is impossible for it."""
    if find_spec("highdicom") is None:
        raise TumorboardError("DICOM output needs highdicom. Install it: pip install 'tumorboard[dicom]'")
    if isinstance(case_slice.source, SequenceStack) and case_slice.source.is_resliced:
        raise TumorboardError(
            f"{case_slice.name} is resliced in another plane, so DICOM output cannot refer to its slices."
        )
    source, name, frame = case_slice.stored_slice
    name = name or "The image"
    with open_scan(source, name) as scan:
        if not isinstance(scan, DicomScan):
            raise TumorboardError(f"{name} is not DICOM. DICOM output needs a DICOM input, for its study.")
        if not scan.metadata.study:
            raise TumorboardError(f"{name} has no StudyInstanceUID, so the output cannot join its study.")
        stored_index, pixel_steps = scan.get_stored_index(frame), scan.get_pixel_steps(frame)
    with open_source(source, name) as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        is_multi_frame = int(header.get("NumberOfFrames") or 1) > 1
    return DicomSource(header, stored_index + 1 if is_multi_frame else None, pixel_steps)


def _format_direction(step: np.ndarray) -> str:
    cosines = step / np.linalg.norm(step)
    axes = [axis for axis in np.argsort(-np.abs(cosines)) if abs(cosines[axis]) >= MIN_DIRECTION_COSINE]
    return "".join(("LPH" if cosines[axis] > 0 else "RAF")[axis] for axis in axes)
