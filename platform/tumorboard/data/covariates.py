"""Covariates: attributes that a model reads beside the image, such as the age, and their numeric encoding."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tumorboard.data.attributes import get_attribute_values, normalize_value, parse_number
from tumorboard.data.manifest import Manifest
from tumorboard.data.options import DataOptions
from tumorboard.data.sources.table_cells import parse_attribute
from tumorboard.data.subgroups import is_measurement
from tumorboard.errors import TumorboardError
from tumorboard.settings import Settings

CovariateValues = Mapping[str, str | float | None]  # one patient's values by name; None is a missing value

BACKGROUND_SIZE = 20
MAX_CATEGORIES = 50
MIN_REQUIRED_FRACTION = 0.95  # of the training cases that have a value, for a missing one to need review

_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Covariate(Settings):
    """How one covariate is encoded. The fields are stored in model.json, and single out no patient.

    A *code* is the number itself for a numeric covariate, and else an index into `categories`. It is NaN for
    a missing value.
    """

    name: str
    categories: tuple[str, ...]  # empty for a numeric covariate
    low: float  # codes are clipped to the range from `low` to `high`
    high: float
    background: tuple[float, ...]  # BACKGROUND_SIZE evenly spaced quantiles of the codes, shuffled
    is_required: bool  # whether nearly all training cases had a value

    def encode_text(self, text: str) -> float:
        """Return the code of `text`, or NaN if it is empty or is not a value of this covariate."""
        if not self.categories:
            number = parse_number(text)
            return math.nan if number is None else number
        keys, key = list(map(normalize_value, self.categories)), normalize_value(text)
        return keys.index(key) if text and key in keys else math.nan

    def encode_value(self, value: str | float | None) -> float:
        """Return the code of a user's `value`. Raise TumorboardError unless it is valid or missing."""
        text = "" if value is None else parse_attribute(str(value).strip())
        code = self.encode_text(text)
        if text and math.isnan(code):
            expected = f"one of {', '.join(self.categories)}" if self.categories else "a number"
            raise TumorboardError(
                f"The covariate {self.name} is '{text}', but must be {expected}. Omit it if it is unknown."
            )
        if not self.categories:
            _check_decimal_commas(self.name, [text])
        return code

    def compute_features(self, codes: np.ndarray) -> np.ndarray:
        """Map `codes` [row], which has no NaN, to [row, feature] from 0 to 1. Categories are one-hot."""
        if self.categories:
            return np.eye(len(self.categories))[codes.astype(int)]
        return ((codes.clip(self.low, self.high) - self.low) / (self.high - self.low or 1))[:, None]


def fit_covariates(
    manifest: Manifest, rows: np.ndarray, groups: np.ndarray, options: DataOptions
) -> tuple[Covariate, ...]:
    """Derive the encoding of `options.covariates` from the training `rows`, whose labels are not read.

    Raises:
        TumorboardError: A covariate is ambiguous, or has no usable values.
    """
    case_rows = np.unique(manifest.case_ids[rows])
    covariates = []
    for index, name in enumerate(options.covariates):
        values = np.array(get_attribute_values(manifest, name), object)[case_rows]
        # A value counts once for each group, however many slices the group has.
        group_values = [
            value for _, value in sorted(set(zip(groups[case_rows], values, strict=True))) if value
        ]
        categories = _list_categories(name, group_values, options.min_subgroup_size)
        covariate = Covariate(
            name=name, categories=categories, low=0, high=0, background=(), is_required=False
        )
        codes = np.sort(list(map(covariate.encode_text, group_values)))
        codes = codes[~np.isnan(codes)]
        # An extreme value, such as the oldest patient's age, could identify that patient.
        extreme_count = min(options.min_subgroup_size, max(len(codes) // 10, 1)) - 1
        low, high = codes[extreme_count], codes[-1 - extreme_count]
        quantiles = codes[((np.arange(BACKGROUND_SIZE) + 0.5) / BACKGROUND_SIZE * len(codes)).astype(int)]
        fields = {
            "low": float(low),
            "high": float(high),
            "background": tuple(np.random.default_rng(index).permutation(quantiles.clip(low, high)).tolist()),
            "is_required": bool((values != "").mean() >= MIN_REQUIRED_FRACTION),
        }
        covariates.append(covariate.model_copy(update=fields))
    return tuple(covariates)


def encode_manifest(covariates: Sequence[Covariate], manifest: Manifest) -> np.ndarray:
    """Return the codes [row, covariate] of `manifest`. A value that a covariate does not have is missing."""
    columns = []
    for covariate in covariates:
        values = get_attribute_values(manifest, covariate.name)
        if not covariate.categories:
            _check_decimal_commas(covariate.name, values)
        codes = {value: covariate.encode_text(value) for value in set(values)}
        columns.append([codes[value] for value in values])
    return np.array(columns, float).T


def _list_categories(name: str, values: Sequence[str], min_count: int) -> tuple[str, ...]:
    """Return those of `values` that occur at least `min_count` times, or none if all are numbers."""
    counts = Counter(values)
    if not counts:
        raise TumorboardError(f"data.covariates: {name} has no value in the training data.")
    texts = sorted(value for value in counts if parse_number(value) is None)
    if not texts:
        _check_decimal_commas(name, values)
        return ()
    if is_measurement(name, counts):
        raise TumorboardError(
            f"data.covariates: {name} has numbers, but also '{texts[0]}'. Replace that with a number, or "
            "leave the cell empty."
        )
    categories = tuple(sorted(value for value, count in counts.items() if count >= min_count))
    if not 1 <= len(categories) <= MAX_CATEGORIES:
        raise TumorboardError(
            f"data.covariates: {name} needs 1 to {MAX_CATEGORIES} values that each occur in at least "
            f"{min_count} training patients (data.min_subgroup_size), and has {len(categories)}."
        )
    return categories


def _check_decimal_commas(name: str, values: Sequence[str]) -> None:
    """Raise TumorboardError if every comma in the numbers `values` could also separate thousands."""
    with_comma = [value for value in values if "," in value]
    if with_comma and all(map(_THOUSANDS_PATTERN.fullmatch, with_comma)):
        value = with_comma[0]
        raise TumorboardError(
            f"The covariate {name} is '{value}', which may be {value.replace(',', '')} or "
            f"{value.replace(',', '.')}. Write it as one of them."
        )
