"""Recognizes DICOM files and frames that are not anatomical slices, from standard and vendor elements."""

import re
from contextlib import suppress

import pydicom
from pydicom import uid

from tumorboard.data.formats import series_kinds as kinds
from tumorboard.data.formats.dicom_elements import (
    get_description,
    get_frame_item,
    get_private_number,
    get_text,
    get_values,
)

_PIXEL_DATA_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_KINDS_BY_SOP_CLASS = {
    uid.SegmentationStorage: kinds.SEGMENTATION,
    "1.2.840.10008.5.1.4.1.1.66.7": kinds.SEGMENTATION,  # Label Map Segmentation Storage
    uid.RTDoseStorage: kinds.NON_IMAGE,
    uid.ParametricMapStorage: kinds.PARAMETER_MAP,
}
# Values of ImageType, FrameType, ComplexImageComponent and AcquisitionContrast. The first match applies.
_TYPE_VALUES = {
    kinds.SCREEN_CAPTURE: {"SCREEN SAVE", "SCREEN_SAVE", "SCREENSAVE", "SCREEN SHOT", "SCREENSHOT"},
    kinds.LOCALIZER: {"LOCALIZER", "LOCALISER", "SCOUT", "SURVEY"},
    kinds.SEGMENTATION: {"SEGMENTATION", "MASK"},
    kinds.DIFFUSION: {"DIFFUSION", "ADC", "EADC", "TRACEW", "FA", "TENSOR", "DIFFUSION_ANISO"},
    kinds.PERFUSION: {"PERFUSION", "ASL", "RCBF", "RCBV", "CBF", "CBV", "MTT", "TTP"},
    kinds.TIME_SERIES: {"FMRI"},
    kinds.PHASE: {"P", "PHASE", "PHASE MAP", "VELOCITY"},
    kinds.COMPLEX_PART: {"R", "I", "REAL", "IMAGINARY"},
    kinds.PROJECTION: {"MIP", "MNIP", "MAX_IP", "MIN_IP", "MIP_SAG", "MIP_COR", "MIP_TRA", "VRT"},
    kinds.PARAMETER_MAP: {"T1 MAP", "T2 MAP", "T1_MAP", "T2_MAP", "T2_STAR MAP", "FIELD_MAP", "B0 MAP"},
}
# Private elements, as (group, creator, offset).
_B_VALUE_ELEMENTS = [
    (0x0019, "SIEMENS MR HEADER", 0x0C),
    (0x2001, "Philips Imaging DD 001", 0x03),
    (0x0043, "GEMS_PARM_01", 0x39),
]
_GE_IMAGE_TYPE_ELEMENT = (0x0043, "GEMS_PARM_01", 0x2F)
_KINDS_BY_GE_IMAGE_TYPE = {1: kinds.PHASE, 2: kinds.COMPLEX_PART, 3: kinds.COMPLEX_PART}
_GE_B_VALUE_OFFSET = 10**9  # GE adds it to the b-value in some software versions
_MIN_B_VALUE = 50  # s/mm²; the gradients of anatomical sequences give less
# Acquired series use these words too, as in the sequence name `ep_seg`.
_DERIVED_SEGMENTATION_PATTERN = re.compile(r"(?<![a-z])(seg|roi|labels?|contours?)(?![a-z])", re.IGNORECASE)


def classify_file(dataset: pydicom.Dataset) -> str:
    """Return the kind that applies to every frame of `dataset`, or ""."""
    sop_class = _get_sop_class(dataset)
    if not any(keyword in dataset for keyword in _PIXEL_DATA_KEYWORDS):
        if not sop_class or "Image Storage" in sop_class.name:
            raise ValueError("it has no pixel data, and may be truncated")
        return kinds.NON_IMAGE
    if sop_class in _KINDS_BY_SOP_CLASS:
        return _KINDS_BY_SOP_CLASS[sop_class]
    description = get_description(dataset)
    if "ORIGINAL" not in get_values(dataset, "ImageType"):
        if get_text(dataset, "Modality") == "SEG" or _DERIVED_SEGMENTATION_PATTERN.search(description):
            return kinds.SEGMENTATION
        if get_text(dataset, "BurnedInAnnotation").upper() == "YES":
            return kinds.SCREEN_CAPTURE
    if kind := kinds.classify_name(description) or _classify_type(dataset, "ImageType"):
        return kind
    if _has_diffusion_weighting(dataset):
        return kinds.DIFFUSION
    with suppress(ValueError):
        if float(get_text(dataset, "NumberOfTemporalPositions") or 0) >= kinds.MIN_TIME_POINTS:
            return kinds.TIME_SERIES
    if get_text(dataset, "Modality") != "MR":
        return ""
    return _KINDS_BY_GE_IMAGE_TYPE.get(int(get_private_number(dataset, *_GE_IMAGE_TYPE_ELEMENT)), "")


def classify_frame(dataset: pydicom.Dataset, index: int) -> str:
    """Return the kind of frame `index` of an enhanced file, or ""."""
    frame_type = get_frame_item(dataset, index, "MRImageFrameTypeSequence")
    return _classify_type(frame_type, "FrameType") if frame_type else ""


def is_secondary_capture(dataset: pydicom.Dataset) -> bool:
    """Return whether a workstation or a converter, and not a scanner, created the image."""
    return f"{_get_sop_class(dataset)}.".startswith(f"{uid.SecondaryCaptureImageStorage}.")  # or multi-frame


def _get_sop_class(dataset: pydicom.Dataset) -> uid.UID | None:
    return dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")


def _classify_type(item: pydicom.Dataset, type_keyword: str) -> str:
    keywords = (type_keyword, "ComplexImageComponent", "AcquisitionContrast")
    values = {str(value).strip().upper() for keyword in keywords for value in get_values(item, keyword)}
    return next((kind for kind, type_values in _TYPE_VALUES.items() if values & type_values), "")


def _has_diffusion_weighting(dataset: pydicom.Dataset) -> bool:
    frame_count = max(len(dataset.get("PerFrameFunctionalGroupsSequence") or ()), 1)
    items = (get_frame_item(dataset, index, "MRDiffusionSequence") or dataset for index in range(frame_count))
    b_values = [item.get("DiffusionBValue") or 0 for item in items]
    b_values += [get_private_number(dataset, *element) % _GE_B_VALUE_OFFSET for element in _B_VALUE_ELEMENTS]
    return max(b_values) >= _MIN_B_VALUE or "ep_b" in get_text(dataset, "SequenceName")
