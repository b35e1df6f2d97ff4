"""Pseudonyms, with which the review queue's export names a patient without containing the patient's ID.

A pseudonym is a hash, so a search that also reads that patient's ID from another source can match the two.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from tumorboard.data.manifest import ManifestEntry, normalize_name
from tumorboard.data.sources.patient_ids import find_id_stem, get_similarity_key, is_anonymous_id

_PSEUDONYM_PATTERN = re.compile(r"(patient|case)-hash-(?P<id>[0-9a-f]{16})(-(?P<stem>[0-9a-f]{16}))?")


def compute_patient_pseudonym(patient: str) -> str:
    """Return the pseudonym of the ID `patient`, or "" if it is empty or a placeholder such as `Anonymous`."""
    return "" if is_anonymous_id(patient) else f"patient-hash-{_hash_id(patient)}-{_hash_stem(patient)}"


def compute_case_pseudonym(case_id: str) -> str:
    """Return a pseudonym that keeps the scans of `case_id` together, or "" if that is a placeholder."""
    return "" if is_anonymous_id(case_id) else f"case-hash-{_hash_id(case_id)}"


def is_case_pseudonym(patient: str) -> bool:
    """Return whether `patient` stands for a case, whose patient may also have images under other IDs."""
    match = _PSEUDONYM_PATTERN.fullmatch(patient)
    return match is not None and match["stem"] is None


def resolve_pseudonyms(entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
    """Replace each pseudonym in `entries` with the patient ID of other entries that it was computed from.

    Failing that, a patient's pseudonym matches a similar ID, as `0017` and `17b` match `17`.
    """
    matches = {
        patient: _PSEUDONYM_PATTERN.fullmatch(patient) for patient in {entry.patient for entry in entries}
    }
    if not any(matches.values()):
        return list(entries)
    plain_ids = sorted(patient for patient, match in matches.items() if patient and not match)
    ids_by_hash = {_hash_id(patient): patient for patient in plain_ids}
    ids_by_stem_hash = {_hash_stem(patient): patient for patient in reversed(plain_ids)}
    resolved_ids = {
        pseudonym: ids_by_hash.get(match["id"]) or ids_by_stem_hash.get(match["stem"])
        for pseudonym, match in matches.items()
        if match
    }
    return [
        replace(entry, patient=patient) if (patient := resolved_ids.get(entry.patient)) else entry
        for entry in entries
    ]


def _hash_id(identifier: str) -> str:
    return hashlib.sha256(f"tumorboard patient {normalize_name(identifier)}".encode()).hexdigest()[:16]


def _hash_stem(patient: str) -> str:
    return _hash_id(find_id_stem(get_similarity_key(patient), all_keys=()))
