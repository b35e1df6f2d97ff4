"""Reads DICOM elements that may be missing, empty or malformed."""

import math
import re
from typing import Any

import numpy as np
import pydicom
from pydicom.multival import MultiValue

# Each of these vendors writes its name in several ways, such as `GE MEDICAL SYSTEMS` and `GE Healthcare`.
_VENDOR_PATTERNS = {
    "GE": r"ge\b|gems|general electric",
    "Siemens": "siemens",
    "Philips": "philips",
    "Canon": "canon",
    "Toshiba": "toshiba",
    "Hitachi": "hitachi",
}
_GAUSS_PER_TESLA = 10_000
_MAX_TESLA = 100  # a larger field strength is in gauss, as older GE scanners write it


def get_text(dataset: pydicom.Dataset, keyword: str) -> str:
    """Return the element as stripped text, or "" if it is missing."""
    value = dataset.get(keyword)
    return "" if value is None else str(value).strip()


def get_description(dataset: pydicom.Dataset) -> str:
    """Return the series' description or else its protocol name, which GE sets for the whole examination."""
    is_ge = get_text(dataset, "Manufacturer").upper().startswith("GE")
    return get_text(dataset, "SeriesDescription") or ("" if is_ge else get_text(dataset, "ProtocolName"))


def get_manufacturer(dataset: pydicom.Dataset) -> str:
    """Return the scanner's manufacturer, by its short name if it is a common one."""
    text = get_text(dataset, "Manufacturer")
    return next((name for name, pattern in _VENDOR_PATTERNS.items() if re.match(pattern, text, re.I)), text)


def get_field_strength(dataset: pydicom.Dataset) -> str:
    """Return the nominal field strength, such as `3 T` for a stated 2.89, or "" if it is unknown."""
    vector = get_vector(dataset, "MagneticFieldStrength", 1)
    if vector is None or vector[0] <= 0:
        return ""
    tesla = vector[0] / _GAUSS_PER_TESLA if vector[0] > _MAX_TESLA else vector[0]
    nominal_tesla = round(2 * tesla) / 2
    return f"{nominal_tesla if math.isclose(tesla, nominal_tesla, rel_tol=0.05) else tesla:.3g} T"


def get_values(dataset: pydicom.Dataset, keyword: str) -> list[Any]:
    """Return the values of the element as a list, whatever their number."""
    return _to_list(dataset.get(keyword))


def get_vector(dataset: pydicom.Dataset, keyword: str, length: int) -> np.ndarray | None:
    """Return the element as `length` finite floats, or None if it is anything else."""
    try:
        vector = np.array(get_values(dataset, keyword), float)
    except TypeError, ValueError:
        return None
    return vector if vector.shape == (length,) and np.isfinite(vector).all() else None


def get_private_number(dataset: pydicom.Dataset, group: int, creator: str, offset: int) -> float:
    """Return the first value of a vendor's element, or 0 if it is not a positive number."""
    if (group, 0x10) not in dataset:  # a cheap test for the first creator of the group
        return 0
    try:
        number = float(_to_list(dataset.get_private_item(group, offset, creator).value)[0])
    except KeyError, IndexError, TypeError, ValueError:
        return 0
    return number if 0 < number < math.inf else 0


def get_frame_item(dataset: pydicom.Dataset, index: int, keyword: str) -> pydicom.Dataset | None:
    """Return the functional group `keyword` of frame `index`, else the shared one, else None."""
    per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or []
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or []
    frame_groups = [per_frame_groups[index]] if index < len(per_frame_groups) else []
    for group in [*frame_groups, *shared_groups]:
        if items := group.get(keyword):
            return items[0]
    return None


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, MultiValue | list):
        return list(value)
    return [] if value is None or value == "" else [value]
