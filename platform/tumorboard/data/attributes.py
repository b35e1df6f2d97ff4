"""Attributes: values such as a site or an age, from a label table's other columns or from DICOM headers."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from tumorboard.data.manifest import Manifest, normalize_name
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.storage.cache import compute_digest

DICOM_ATTRIBUTES = ("manufacturer", "field_strength")  # these are also fields of `ScanMetadata`

_SITE_PATTERN = re.compile(r"(site|cent(er|re)|hospital|institution)(id|name|code)?")
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared, without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize_name(name))


def is_site_name(name: str) -> bool:
    """Return whether a column named `name` says where a scan was acquired."""
    return bool(_SITE_PATTERN.fullmatch(normalize_column_name(name)))


def parse_number(text: str) -> float | None:
    """Return the finite number in `text`, which may have a decimal comma, or None for any other text."""
    number = float(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else math.inf
    return number if math.isfinite(number) else None


def normalize_value(value: str) -> str:
    """Return the form in which the values of an attribute are compared. `3`, `3.0` and `3,0` are equal."""
    number = parse_number(value)
    return normalize_name(value) if number is None else repr(number)


def get_attribute_values(manifest: Manifest, name: str) -> list[str]:
    """Return each row's value of the attribute `name` in its most common spelling, or "" if it is missing.

    All rows of a study get the value of its first row.
    """
    values = [dict(manifest.entries[row].attributes).get(name, "") for row in manifest.case_ids]
    spellings: dict[str, str] = {}
    canonical_values = {
        value: spellings.setdefault(normalize_value(value), value)
        for value, _ in Counter(values).most_common()
    }
    return [canonical_values[value] for value in values]


def list_attribute_names(manifest: Manifest) -> list[str]:
    """Return the names of the attributes that have a value in any row."""
    return list(dict.fromkeys(name for entry in manifest.entries for name, _ in entry.attributes))


def check_attributes_exist(
    manifest: Manifest, names: Sequence[str], setting: str, column_names: Sequence[str]
) -> None:
    """Raise TumorboardError if one of `names`, the value of `setting`, has no value in `manifest`.

    `column_names` lists the headers of the label tables.
    """
    available_names = list_attribute_names(manifest)
    for name in names:
        if name in available_names:
            continue
        if normalize_column_name(name) in map(normalize_column_name, column_names):
            raise TumorboardError(f"{setting}: the column {name} of {manifest.source} has no values.")
        suggestion = suggest_closest_name(name, {*column_names, *available_names})
        raise TumorboardError(
            f"{setting}: {manifest.source} has no column {name}. "
            f"{suggestion or 'Pass a label table that has this column.'}"
        )


def compute_attribute_fingerprint(manifest: Manifest, names: Sequence[str]) -> str:
    """Return a digest of the values of the attributes `names`, or "" if there are no names."""
    return compute_digest([get_attribute_values(manifest, name) for name in names]) if names else ""
