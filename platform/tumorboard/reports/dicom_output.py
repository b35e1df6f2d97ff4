"""Converts a case report into DICOM objects in the study of its input: a PDF, and a series of overlays."""

import io
import zipfile
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from tumorboard.data.cases import Case
from tumorboard.explain.explanation import Explanation
from tumorboard.inference.predictions import Prediction
from tumorboard.reports.captioned_overlay import draw_captioned_overlay
from tumorboard.reports.case_report import HEATMAP_LEGEND, CaseReport
from tumorboard.reports.dicom_source import DicomSource, read_dicom_source

MANUFACTURER = "tumorboard"
RESEARCH_NOTICE = "Research use only. Not for diagnosis."
# Scanners number their series from 1, so these sort after them.
REPORT_SERIES_NUMBER = 9901
OVERLAY_SERIES_NUMBER = 9902
MAX_LONG_STRING_BYTES = 64  # of the value representation LO
MAX_SHORT_TEXT_BYTES = 1024  # of ST


def check_dicom_case(case: Case) -> None:
    """Raise the error that `create_dicom_objects` would raise for `case`, before the slow explanations."""
    read_dicom_source(case.slices[0])


def create_dicom_objects(report: CaseReport) -> list[Dataset]:
    """Return the PDF of `report`, and then a secondary capture of each heatmap that it shows.

    Every call generates new series and instance UIDs, so its results never replace earlier ones in a PACS.
    """
    source = read_dicom_source(report.case_slice)
    heatmaps = [item for item in report.explanations if not item.is_chart]
    series_uid = uid.generate_uid(prefix=None)
    datasets = [
        _create_pdf_object(report, source),
        *(
            _create_overlay_object(explanation, report.prediction, source, series_uid, instance_number)
            for instance_number, explanation in enumerate(heatmaps, 1)
        ),
    ]
    for dataset in datasets:
        _copy_patient_and_study(source, dataset)
        dataset.SoftwareVersions = _truncate_text(report.prediction.model, MAX_LONG_STRING_BYTES)
    return datasets


def encode_dicom_files(datasets: Sequence[Dataset]) -> dict[str, bytes]:
    """Return a file for each of `datasets`. Its name is unique, so a directory can hold several cases."""
    files = {}
    for dataset in datasets:
        kind = "report" if dataset.SOPClassUID == uid.EncapsulatedPDFStorage else "overlay"
        buffer = io.BytesIO()
        dataset.save_as(buffer, enforce_file_format=True)
        files[f"{kind}-{dataset.SOPInstanceUID}.dcm"] = buffer.getvalue()
    return files


def encode_dicom_zip(datasets: Sequence[Dataset]) -> bytes:
    """Return the files of `encode_dicom_files` as a zip archive."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for filename, content in encode_dicom_files(datasets).items():
            archive.writestr(filename, content)
    return buffer.getvalue()


def _create_pdf_object(report: CaseReport, source: DicomSource) -> Dataset:
    """Build the Encapsulated PDF from highdicom's base class, because highdicom has no class for it."""
    import highdicom

    dataset = highdicom.SOPClass(
        sop_class_uid=uid.EncapsulatedPDFStorage,
        modality="DOC",
        series_instance_uid=uid.generate_uid(prefix=None),
        series_number=REPORT_SERIES_NUMBER,
        series_description="RESEARCH ONLY tumorboard report",
        instance_number=1,
        **_build_common_arguments(source),
    )
    dataset.ConversionType = "WSD"  # workstation
    dataset.AcquisitionDateTime = None
    # The standard defines YES as enough to identify the patient, which a file name or a note can do.
    dataset.BurnedInAnnotation = "YES"
    dataset.DocumentTitle = f"tumorboard case report. {RESEARCH_NOTICE}"
    dataset.ConceptNameCodeSequence = []
    dataset.VerificationFlag = "UNVERIFIED"
    dataset.MIMETypeOfEncapsulatedDocument = "application/pdf"
    dataset.EncapsulatedDocument = report.pdf + b"\0" * (len(report.pdf) % 2)  # a value's length is even
    dataset.EncapsulatedDocumentLength = len(report.pdf)
    if reference := _build_source_reference(source):
        dataset.SourceInstanceSequence = [reference]
    return dataset


def _create_overlay_object(
    explanation: Explanation,
    prediction: Prediction,
    source: DicomSource,
    series_uid: str,
    instance_number: int,
) -> Dataset:
    import highdicom

    # A viewer shows an overlay without the report, so the caption repeats the review flag.
    review_note = ", flagged for review" if prediction.needs_review else ""
    summary = f"Prediction: {prediction.label}{review_note}. Explanation for {explanation.target}."
    caption = " ".join([summary, explanation.caption, *explanation.notes])
    dataset = highdicom.sc.SCImage(
        pixel_array=draw_captioned_overlay(explanation, RESEARCH_NOTICE, f"{caption} {HEATMAP_LEGEND}"),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),  # replaced below: highdicom accepts no oblique or unknown direction
        series_instance_uid=series_uid,
        series_number=OVERLAY_SERIES_NUMBER,
        series_description="RESEARCH ONLY tumorboard overlays",
        instance_number=instance_number,
        **_build_common_arguments(source),
    )
    dataset.PatientOrientation = source.patient_orientation
    if source.pixel_steps is not None:
        width, height = np.linalg.norm(source.pixel_steps, axis=1)
        if (relative_height := round(1000 * height / width)) != 1000:
            dataset.PixelAspectRatio = [relative_height, 1000]
    # SCREEN SAVE keeps an overlay from being classified if the study is exported from the PACS again.
    dataset.ImageType = ["DERIVED", "SECONDARY", "SCREEN SAVE"]
    dataset.ConversionType = "WSD"
    dataset.ImageComments = RESEARCH_NOTICE
    dataset.DerivationDescription = _truncate_text(caption, MAX_SHORT_TEXT_BYTES)
    dataset.Laterality = source.header.get("Laterality")
    for keyword in ("BurnedInAnnotation", "LossyImageCompression"):
        if source.header.get(keyword):
            dataset[keyword] = source.header[keyword]
    if reference := _build_source_reference(source):
        if source.frame_number:
            reference.ReferencedFrameNumber = source.frame_number
        dataset.SourceImageSequence = [reference]
    return dataset


def _build_common_arguments(source: DicomSource) -> dict[str, Any]:
    now = datetime.now()
    return {
        "study_instance_uid": source.header.StudyInstanceUID,
        "sop_instance_uid": uid.generate_uid(prefix=None),
        "transfer_syntax_uid": uid.ExplicitVRLittleEndian,
        "specific_character_set": "ISO_IR 192",  # UTF-8, which holds any patient's and any class's name
        "content_qualification": "RESEARCH",
        "manufacturer": MANUFACTURER,
        "series_date": now.date(),
        "series_time": now.time().replace(microsecond=0),
    }


def _copy_patient_and_study(source: DicomSource, dataset: Any) -> None:
    """Copy the values as they are, even invalid ones, because a PACS matches them against its study."""
    header = Dataset()
    header.update(source.header)
    # highdicom selects the attributes by SOP class, and fails for a missing or private one.
    header.add_new("SOPClassUID", "UI", uid.MRImageStorage)
    header.add_new("SOPInstanceUID", "UI", dataset.SOPInstanceUID)
    dataset.copy_patient_and_study_information(header)
    # Reading a nested element decodes it from the source's character set, so that it is written as UTF-8.
    list(dataset.iterall())


def _build_source_reference(source: DicomSource) -> Dataset | None:
    if not (source.header.get("SOPClassUID") and source.header.get("SOPInstanceUID")):
        return None
    reference = Dataset()
    reference.ReferencedSOPClassUID = source.header.SOPClassUID
    reference.ReferencedSOPInstanceUID = source.header.SOPInstanceUID
    return reference


def _truncate_text(text: str, max_bytes: int) -> str:
    return text.encode()[:max_bytes].decode(errors="ignore")
