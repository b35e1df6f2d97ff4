"""Detection of patient IDs that may name one person, such as `MR1234` and `MR1234B`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tumorboard.data.manifest import ManifestEntry, normalize_name
from tumorboard.data.sources.patient_ids import find_id_stem, get_similarity_key

# More suffixes than this on one stem enumerate different patients, as in `2024A` to `2024Z`.
MAX_SUFFIXES_OF_AN_ID = 10  # if the stem is an ID itself
MAX_SUFFIXES_OF_A_PREFIX = 4  # otherwise


def group_similar_ids(patients: Iterable[str]) -> list[list[str]]:
    """Return the sets of two or more IDs that may name one person, with one spelling of each ID.

    IDs are similar if they differ only in leading zeros and punctuation, if one is the other plus a suffix
    (`P7`, `P7_2`), or if their number is followed by a letter or by a word for a visit (`P7a`, `P7-post`).
    """
    spellings_by_key: dict[str, dict[str, str]] = defaultdict(dict)
    for patient in sorted(set(patients) - {""}):
        spellings_by_key[get_similarity_key(patient)].setdefault(normalize_name(patient), patient)
    keys_by_stem: dict[str, list[str]] = defaultdict(list)
    has_suffixes = not _is_fixed_width_code([name for names in spellings_by_key.values() for name in names])
    for key in spellings_by_key:
        keys_by_stem[find_id_stem(key, spellings_by_key) if has_suffixes else key].append(key)
    key_sets: list[list[str]] = []
    for stem, keys in keys_by_stem.items():
        max_count = MAX_SUFFIXES_OF_AN_ID + 1 if stem in spellings_by_key else MAX_SUFFIXES_OF_A_PREFIX
        key_sets += [keys] if len(keys) <= max_count else [[key] for key in keys]
    id_sets = ([patient for key in keys for patient in spellings_by_key[key].values()] for keys in key_sets)
    return [patient_ids for patient_ids in id_sets if len(patient_ids) > 1]


def map_similar_ids(patients: Iterable[str]) -> dict[str, int]:
    """Map each normalized ID that has a similar one to the index of its set in `group_similar_ids`."""
    return {
        normalize_name(patient): index
        for index, patient_ids in enumerate(group_similar_ids(patients))
        for patient in patient_ids
    }


def propagate_sides_to_similar_ids(sides: np.ndarray, entries: Sequence[ManifestEntry]) -> np.ndarray:
    """Fill each empty value of `sides` [row] with the "train" or "test" of a row that has a similar ID.

    An entry whose source defines its split or fold stays empty.
    """
    set_index_by_id = map_similar_ids(entry.patient for entry in entries)
    set_indices = [set_index_by_id.get(normalize_name(entry.patient)) for entry in entries]
    side_by_set = {index: side for index, side in zip(set_indices, sides, strict=True) if side}
    return np.array(
        [
            side
            if side or index is None or entry.split or entry.fold is not None
            else side_by_set.get(index, "")
            for side, index, entry in zip(sides, set_indices, entries, strict=True)
        ]
    )


def _is_fixed_width_code(patients: Sequence[str]) -> bool:
    """Return whether a final letter stands where other IDs have a digit, as in `01A` after `019`."""
    return len(set(map(len, patients))) == 1 and len({patient[-1:].isdecimal() for patient in patients}) > 1
