"""Heuristics for patient IDs that are missing or are placeholders."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from statistics import median_low

from tumorboard.data.manifest import ManifestEntry, normalize_name

# With fewer directories than these, they are more likely to be imaging planes or MRI sequences.
MIN_PATIENT_DIRECTORIES = 8
MIN_PATIENT_DIRECTORIES_PER_CLASS = 4

_ANONYMOUS_ID_PATTERN = re.compile(
    r"(anon|anonym(ous|i[sz]ed)?|unknown|unk|none|null|na|nan|noid|noname|missing|removed|redacted|deidentified"
    r"|default|dummy|test|tbd|notavailable|x{2,})?(patient|subject)?(id)?"
)
_SENTINEL_ID_PATTERN = re.compile(r"0+|-1|9{3,}")
_ID_IN_NAME_PATTERN = re.compile(
    r"(?<![^\W_])(sub-[a-z]*\d[^\W_]*|(patient|subject|subj|participant)[-_ ]?(id[-_ ]?)?\d+)", re.IGNORECASE
)
_VISIT_SUFFIX_PATTERN = re.compile(
    r"[a-z]|(pre|post)(op)?|baseline|bl|(followup|fu|visit|ses|session|scan|timepoint|tp|v)(/\d+/)?"
)


def is_anonymous_id(patient: str) -> bool:
    """Return whether the ID has no letter or digit, or is a word such as `Anonymous` or `Patient_ID`."""
    return bool(_ANONYMOUS_ID_PATTERN.fullmatch("".join(filter(str.isalnum, normalize_name(patient)))))


def find_id_in_name(path: str) -> str:
    """Return the patient ID in a path such as `sub-01_T1w.nii` or `patient_12/3.png`, or ""."""
    match = _ID_IN_NAME_PATTERN.search(path)
    return match[0] if match else ""


def find_classes_with_patient_directories(entries: Sequence[ManifestEntry]) -> set[str]:
    """Return the labels whose entries can take their `subdirectory`, if they have one, as the patient ID."""
    directories = {(entry.label, entry.subdirectory) for entry in entries if entry.subdirectory}
    if len({name for _, name in directories}) < MIN_PATIENT_DIRECTORIES:
        return set()
    counts_by_class = Counter(label for label, _ in directories)
    return {label for label, count in counts_by_class.items() if count >= MIN_PATIENT_DIRECTORIES_PER_CLASS}


def find_placeholder_ids(entries: Sequence[ManifestEntry]) -> set[str]:
    """Return the patient IDs that do not identify a patient.

    An ID is a placeholder if `is_anonymous_id` is true of it. An ID that occurs in several classes is also
    one if every entry has it, or if it is a sentinel such as `000`, `-1` or `999` and has more than three
    times the median number of images.
    """
    labels_by_patient: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        if entry.patient:
            labels_by_patient[entry.patient].append(entry.label)
    if not labels_by_patient:
        return set()
    median_count = median_low(map(len, labels_by_patient.values()))

    def is_shared_id(patient: str, labels: list[str]) -> bool:
        is_frequent_sentinel = len(labels) > 3 * median_count and bool(
            _SENTINEL_ID_PATTERN.fullmatch(patient)
        )
        return len(set(labels)) > 1 and (is_frequent_sentinel or len(labels) == len(entries))

    return {
        patient
        for patient, labels in labels_by_patient.items()
        if is_anonymous_id(patient) or is_shared_id(patient, labels)
    }


def find_id_stem(key: str, all_keys: Container[str]) -> str:
    """Return the shortest prefix of `key` that ends in a number, and is a key or precedes a visit suffix."""
    for number in re.finditer(r"/\d+/", key):
        stem, suffix = key[: number.end()], key[number.end() :]
        if stem in all_keys or _VISIT_SUFFIX_PATTERN.fullmatch(suffix):
            return stem
    return key


def get_similarity_key(patient: str) -> str:
    """Return a key such as `p/1/` for `P-01`. The slashes keep `1-11` and `11-1` distinct."""
    tokens = re.findall(r"\d+|[^\W\d]+", normalize_name(patient))
    return "".join(f"/{token.lstrip('0') or 0}/" if token.isdecimal() else token for token in tokens)
