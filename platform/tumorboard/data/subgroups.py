"""Divides a manifest's rows into subgroups by an attribute, for scoring and for outer folds."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tumorboard.data.attributes import (
    DICOM_ATTRIBUTES,
    get_attribute_values,
    is_site_name,
    list_attribute_names,
    parse_number,
)
from tumorboard.data.manifest import Manifest, normalize_name
from tumorboard.data.options import MAX_OUTER_FOLDS, DataOptions
from tumorboard.errors import TumorboardError
from tumorboard.metrics.subgroups import Subgroups

MISSING_SUBGROUP = "(missing)"
MAX_SUBGROUPS = 100  # for one attribute
MAX_NUMERIC_CODES = 12  # a numeric attribute with more distinct values is a measurement, and is binned
MAX_BINS = 5

_CODE_NAME_PATTERN = re.compile(r"(.*[ -])?(id|code|scanner)")


def is_measurement(name: str, values: Iterable[str]) -> bool:
    """Return whether most distinct `values` of the attribute `name` are numbers, and too many to be codes."""
    distinct_values = set(values) - {""}
    number_count = sum(parse_number(value) is not None for value in distinct_values)
    is_code = is_site_name(name) or _CODE_NAME_PATTERN.fullmatch(normalize_name(name))
    return number_count > max(MAX_NUMERIC_CODES, len(distinct_values) / 2) and not is_code


def assign_subgroups(manifest: Manifest, name: str) -> np.ndarray:
    """Return the name of each row's subgroup by the attribute `name`. A measurement is binned into ranges."""
    values = get_attribute_values(manifest, name)
    numbers = {value: number for value in set(values) if (number := parse_number(value)) is not None}
    subgroup_names = {"": MISSING_SUBGROUP}
    if is_measurement(name, values):
        width = _choose_bin_width(min(numbers.values()), max(numbers.values()))
        for value, number in numbers.items():
            index = _get_bin_index(number, width)
            subgroup_names[value] = f"{index * width:g} to <{(index + 1) * width:g}"
    return np.array([subgroup_names.get(value, value) for value in values], object)


def build_subgroups(manifest: Manifest, options: DataOptions) -> Subgroups:
    """Return the subgroups of every row, for those of `options.subgroup_names` that `manifest` has."""
    available_names = list_attribute_names(manifest)
    values = {
        name: assign_subgroups(manifest, name) for name in options.subgroup_names if name in available_names
    }
    return Subgroups(values, options.min_subgroup_size)


def check_subgroup_counts(manifest: Manifest, names: Sequence[str]) -> None:
    """Raise TumorboardError if one of the attributes `names` gives more than `MAX_SUBGROUPS` subgroups."""
    for name in names:
        if (count := len(set(assign_subgroups(manifest, name)))) > MAX_SUBGROUPS:
            raise TumorboardError(
                f"data.subgroups: {name} has {count:,} different values, and the limit is {MAX_SUBGROUPS}. "
                "Choose a column whose values many patients share."
            )


def suggest_dicom_subgroups(manifest: Manifest, names: Sequence[str]) -> list[str]:
    """Return a note if the scans differ in a DICOM attribute that is not among the subgroup `names`."""
    varying_names = [
        name
        for name in list_attribute_names(manifest)
        if name in DICOM_ATTRIBUTES
        and name not in names
        and len(set(get_attribute_values(manifest, name)) - {""}) > 1
    ]
    if not varying_names:
        return []
    return [
        f"The scans differ in {' and '.join(varying_names)}. To score each subgroup, pass "
        f"--set 'data.subgroups=[{', '.join([*names, *varying_names])}]'."
    ]


def list_fold_subgroups(manifest: Manifest, name: str) -> list[str]:
    """Return the subgroup of each fold that `assign_subgroup_folds` creates, starting with fold 1."""
    return sorted(set(assign_subgroups(manifest, name)))


def assign_subgroup_folds(manifest: Manifest, name: str) -> Manifest:
    """Return `manifest` with one fold for each subgroup by the attribute `name` as its only folds."""
    folds = {subgroup: fold for fold, subgroup in enumerate(list_fold_subgroups(manifest, name), 1)}
    if not 2 <= len(folds) <= MAX_OUTER_FOLDS:
        raise TumorboardError(
            f"Leaving out one {name} at a time needs 2 to {MAX_OUTER_FOLDS} different values, and "
            f"{manifest.source} has {len(folds):,}."
        )
    subgroups = assign_subgroups(manifest, name)
    entries = (replace(entry, fold=folds[subgroups[row]]) for row, entry in enumerate(manifest.entries))
    return replace(manifest, entries=tuple(entries))


def _get_bin_index(number: float, width: float) -> int:
    return math.floor(round(number / width, 9))  # without rounding, 0.6 / 0.2 is below 3


def _choose_bin_width(low: float, high: float) -> float:
    """Return the smallest width of 1, 2 or 5 times a power of 10 that needs at most `MAX_BINS` bins."""
    exponents = itertools.count(math.floor(math.log10((high - low) / MAX_BINS)))
    widths = (factor * 10.0**exponent for exponent in exponents for factor in (1, 2, 5))
    return next(
        width for width in widths if _get_bin_index(high, width) - _get_bin_index(low, width) < MAX_BINS
    )
