"""The verdict that opens an audit: whether test data leaks into training, and how the data is split."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tumorboard.audit.inspection import Audit
from tumorboard.audit.similar_ids import group_similar_ids
from tumorboard.data.splits import Split
from tumorboard.errors import format_count


@dataclass(frozen=True)
class Verdict:
    """The audit's conclusion. Its sentences identify no patient."""

    severity: Literal["ok", "warning", "error"]
    title: str
    leakage_text: str
    split_text: str


def build_verdict(audit: Audit, split: Split, by_group: bool = True) -> Verdict:
    """Judge `split`, whose test set is empty if none is drawn yet. `by_group` is False for an image split."""
    split_text = _describe_split(audit, split, by_group)
    if leak_count := int(np.isin(audit.groups[split.train], audit.groups[split.test]).sum()):
        text = (
            f"The test set has a duplicate or the patient of {format_count(leak_count, 'training image')}, "
            "so the test scores are inflated."
        )
        return Verdict("error", "Test data leaks into training", text, split_text)

    risks = list(_list_undetectable_leaks(audit, split))
    if excluded_count := int((~audit.is_test & np.isin(audit.groups, audit.groups[audit.is_test])).sum()):
        text = (
            f"The given test set has a duplicate or the patient of {format_count(excluded_count, 'image')} "
            "outside it. A search does not train on them, but any other use of the given split does."
        )
        title = "The given split leaks, and a search corrects it"
        return Verdict("warning", title, " ".join([text, *risks]), split_text)

    if len(split.test):
        title, text = "No leak was found", "No known patient and no duplicate is in both training and test."
    else:
        title, text = (
            "No test set is given",
            "A search keeps each known patient and each duplicate on one side.",
        )
    if risks:
        return Verdict("warning", f"{title}, but a leak is possible", " ".join([text, *risks]), split_text)
    return Verdict("ok", title if len(split.test) else f"{title}, so nothing leaks", text, split_text)


def _list_undetectable_leaks(audit: Audit, split: Split) -> Iterator[str]:
    """Yield a sentence for each reason why one person could be on both sides under different identities."""
    patients = np.array([entry.patient for entry in audit.manifest.entries], object)
    if missing_count := int((patients == "").sum()):
        yield (
            f"The patient ID is missing for {format_count(missing_count, 'image')}, so one patient may be on "
            "both sides."
        )
    # Before a test set is drawn, any two groups can end up on different sides.
    sides = np.isin(audit.groups, audit.groups[split.test]) if len(split.test) else audit.groups
    side_by_patient = dict(zip(patients, sides, strict=True))
    divided_count = sum(
        len({side_by_patient[patient] for patient in similar_ids}) > 1
        for similar_ids in group_similar_ids(patients)
    )
    if divided_count:
        yield (
            f"The split {'divides' if len(split.test) else 'can divide'} "
            f"{format_count(divided_count, 'set')} of similar patient IDs, each of which may be one person."
        )


def _describe_split(audit: Audit, split: Split, by_group: bool) -> str:
    def describe_rows(rows: np.ndarray) -> str:
        group_count = len(np.unique(audit.groups[rows]))
        return f"{format_count(len(rows), 'image')} in {format_count(group_count, 'group')}"

    if not len(split.test):
        return f"The data is not split yet. A search splits its {describe_rows(split.train)} by group."
    if not by_group:
        unit = "image, regardless of patients and duplicates"
    elif all(entry.patient for entry in audit.manifest.entries):
        unit = "patient"
    else:
        unit = "group"
    if not audit.is_test.any():
        origin = "was drawn at random within each class"
    elif audit.is_test[split.test].all():
        origin = "was given, by the data or by an earlier run"
    else:
        origin = "is that of an earlier run, with a random sample of the new data"
    excluded_count = len(audit.groups) - len(split.train) - len(split.test)
    excluded_text = f", and excludes {format_count(excluded_count, 'image')}" if excluded_count else ""
    return (
        f"The split is by {unit}. It has {describe_rows(split.train)} for training and validation and "
        f"{describe_rows(split.test)} for testing{excluded_text}. The test set {origin}."
    )
