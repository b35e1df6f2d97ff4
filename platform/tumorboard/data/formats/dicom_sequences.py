"""Recognizes the MRI sequence of a DICOM file, from its description or else from its timing."""

import re

import pydicom

from tumorboard.data.formats import sequence_names as names
from tumorboard.data.formats.dicom_elements import get_frame_item, get_text, get_values, get_vector

_NO_AGENT_PATTERN = re.compile(r"(no|none|n|n/?a|non?[ -]?contrast|0|-)?", re.IGNORECASE)
# All times are in milliseconds.
_MIN_T2_ECHO_TIME = 70
_MIN_T2_REPETITION_TIME = 2000
_MIN_FLAIR_INVERSION_TIME = 1500
_MIN_T1_INVERSION_TIME = 400  # a shorter one suppresses fat
_MAX_T1_ECHO_TIME = 30
_MAX_T1_GRADIENT_ECHO_TIME = 8  # a longer one gives susceptibility weighting
_MAX_T1_REPETITION_TIME = 900


def identify_dicom_sequence(dataset: pydicom.Dataset, description: str) -> str:
    """Return one of `KNOWN_SEQUENCES`, or "". A `description` takes precedence over the other elements."""
    sequence = names.identify_sequence(description)
    if not sequence and not names.names_other_sequence(description):
        sequence = _identify_by_timing(dataset)
    if sequence != names.T1:
        return sequence
    has_contrast = names.find_contrast_statement(description)
    if has_contrast is None:
        has_contrast = _has_contrast_agent(dataset)
    return names.T1_CONTRAST if has_contrast else names.T1


def _has_contrast_agent(dataset: pydicom.Dataset) -> bool:
    if usage := get_frame_item(dataset, 0, "ContrastBolusUsageSequence"):
        return get_text(usage, "ContrastBolusAgentAdministered") == "YES"
    return not _NO_AGENT_PATTERN.fullmatch(get_text(dataset, "ContrastBolusAgent"))


def _identify_by_timing(dataset: pydicom.Dataset) -> str:
    def get_time(keyword: str, group: str, enhanced_keyword: str) -> float:
        item = get_frame_item(dataset, 0, group)
        vector = get_vector(item, enhanced_keyword, 1) if item else get_vector(dataset, keyword, 1)
        return 0 if vector is None else float(vector[0])

    echo_time = get_time("EchoTime", "MREchoSequence", "EffectiveEchoTime")
    repetition_time = get_time("RepetitionTime", "MRTimingAndRelatedParametersSequence", "RepetitionTime")
    techniques = get_values(dataset, "ScanningSequence")
    if not echo_time or not repetition_time or "EP" in techniques:
        return ""
    inversion_time = get_time("InversionTime", "MRModifierSequence", "InversionTimes")
    if echo_time >= _MIN_T2_ECHO_TIME and repetition_time >= _MIN_T2_REPETITION_TIME:
        if inversion_time >= _MIN_FLAIR_INVERSION_TIME:
            return names.FLAIR
        return "" if inversion_time else names.T2
    if echo_time > (_MAX_T1_GRADIENT_ECHO_TIME if "GR" in techniques else _MAX_T1_ECHO_TIME):
        return ""
    is_inverted = _MIN_T1_INVERSION_TIME <= inversion_time < _MIN_FLAIR_INVERSION_TIME
    return names.T1 if is_inverted or repetition_time <= _MAX_T1_REPETITION_TIME else ""
