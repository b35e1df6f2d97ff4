"""Detects unmapped table columns that may hold patient IDs."""

import re
from collections.abc import Sequence

from tumorboard.data.sources.table_cells import is_missing

_PERSON_WORDS = {"patient", "pat", "subject", "subj", "participant", "person", "individual", "donor", "case"}
_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "identifier", "no", "nr", "num", "number", "code", "mrn"}
_ID_WORDS |= {"accession", "record", "study", "exam", "name", "barcode", "pseudonym"}
_ID_WORDS |= {"eid", "rid", "sid", "sample", "specimen"}
# A column with one of these words in its name describes a property, whatever its other words and values are.
_PROPERTY_WORDS = {
    *("class", "label", "category", "diagnosis", "grade", "type", "icd", "status", "group", "fold", "split"),
    *("slice", "slices", "frame", "instance", "sequence", "modality", "protocol", "description", "plane"),
    *(
        "site",
        "center",
        "centre",
        "institution",
        "scanner",
        "model",
        "rater",
        "reader",
        "annotator",
        "dataset",
    ),
    *(
        "age",
        "sex",
        "gender",
        "weight",
        "date",
        "time",
        "year",
        "position",
        "orientation",
        "comment",
        "notes",
    ),
    *("width", "height", "rows", "columns", "size", "area", "volume", "count", "pixels", "tr", "te", "ti"),
}
# Letters with at least two digits, a zero-padded number, a number that is too long for a year, or a hash.
_ID_VALUE_PATTERN = re.compile(
    r"[^\W\d][\w-]*\d\d[\w-]*|0\d{2,}|(?!(19|20)\d\d$)\d{4,}|[\da-f-]{8,}(?<![\d-]{8})"
)
_MIN_DISTINCT_IDS = 4
_MIN_DISTINCT_GROUPS = 8  # in a column named `group`; fewer values are more likely to be cohorts
_MAX_DISTINCT_FRACTION = 0.9  # of the rows, for a column that only its values identify


def is_id_name(column_name: str) -> bool:
    """Return whether `column_name` suggests IDs, as `case_no` and `BraTS21ID` do, and `class_id` does not."""
    words = _split_words(column_name)
    has_id_word = not words.isdisjoint(_PERSON_WORDS | _ID_WORDS) or any(
        re.fullmatch(r"pa[tcz]ient\w*|(case|study|exam|record|scan|series)(id|uid|no|num|number)", word)
        for word in words
    )
    return has_id_word and words.isdisjoint(_PROPERTY_WORDS)


def may_hold_patient_ids(column_name: str, cells: Sequence[str]) -> bool:
    """Return whether a column looks like IDs that group its rows. Unique values group none."""
    values = [cell for cell in cells if not is_missing(cell)]
    distinct_values = set(values)
    if not _MIN_DISTINCT_IDS <= len(distinct_values) < len(values):
        return False
    if _split_words(column_name) - _ID_WORDS in ({"group"}, {"groups"}):
        return len(distinct_values) >= _MIN_DISTINCT_GROUPS
    return is_id_name(column_name) or (
        len(distinct_values) <= _MAX_DISTINCT_FRACTION * len(values)
        and _split_words(column_name).isdisjoint(_PROPERTY_WORDS)
        and all(_ID_VALUE_PATTERN.fullmatch(value) for value in distinct_values)
    )


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
