"""Describes an audit: what was found, what a search does about it, and which images show it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tumorboard.audit.confounders import Confounder
from tumorboard.audit.groups import MEASURED_OPTIMISM
from tumorboard.audit.inspection import Audit
from tumorboard.audit.label_errors import LabelError
from tumorboard.audit.overlap import Overlap
from tumorboard.audit.shortcuts import ShortcutScores
from tumorboard.audit.similar_ids import group_similar_ids
from tumorboard.data.manifest import Manifest, ManifestEntry, normalize_name
from tumorboard.errors import format_count
from tumorboard.reports.caveats import describe_optimism
from tumorboard.reports.score_tables import describe_accuracy

MAX_EXAMPLES = 12
MAX_LABEL_ERROR_EXAMPLES = 36
MAX_LISTED_PATIENT_IDS = 10
MIN_LEAK_AUC = 0.95  # of a covariate alone, for one class against the rest
# A group is reported as very large if it exceeds both of these.
LARGE_GROUP_FRACTION = 0.1  # of all images
LARGE_GROUP_FACTOR = 5  # times the median group size
IMAGE_SPLIT_ACTION = "This is not corrected, because data.split_by is set to image. It inflates the scores."


@dataclass(frozen=True)
class Example:
    """One image, or a pair of images to show side by side."""

    entries: Sequence[ManifestEntry]
    caption: str = ""


@dataclass(frozen=True)
class Finding:
    """One problem in a data set.

    `summary` and `action` are printed in logs, so only `details` and `examples` may identify a patient.
    """

    title: str
    summary: str  # what was found
    action: str  # what a search does about it, and what the user should do
    examples: Sequence[Example] = ()
    details: Sequence[str] = ()
    is_serious: bool = False


def format_class_counts(manifest: Manifest) -> str:
    """Return a sentence such as `30 images: glioma 10, meningioma 20.` A study counts once in its class."""
    case_ids = np.unique(manifest.case_ids)
    counts = np.bincount(manifest.labels[case_ids], minlength=len(manifest.classes))
    class_counts = ", ".join(f"{name} {count}" for name, count in zip(manifest.classes, counts, strict=True))
    studies = f" of {format_count(len(case_ids), 'study')}" if manifest.by_study else ""
    return f"{format_count(len(manifest.entries), 'image')}{studies}: {class_counts}."


def collect_findings(
    audit: Audit, shortcuts: ShortcutScores | None, confounders: Sequence[Confounder], by_group: bool = True
) -> list[Finding]:
    """Return every finding of `audit`. `by_group` is False for an image-level split, which corrects none."""

    def get_action(group_split_action: str) -> str:
        return group_split_action if by_group else IMAGE_SPLIT_ACTION

    return [
        *_describe_unreadable_files(audit.manifest),
        *_describe_test_leaks(
            audit, get_action("A search excludes these images from training. The test set is unchanged.")
        ),
        *_describe_label_conflicts(audit, get_action("A search excludes these images from training.")),
        *_describe_duplicates(
            audit, get_action("A search keeps each set of duplicates on one side of every split.")
        ),
        *_describe_missing_patient_ids(
            audit,
            get_action(
                "A search keeps each group on one side of every split. Patient IDs are more reliable."
            ),
        ),
        *_describe_placeholder_ids(audit.manifest),
        *_describe_similar_ids(
            audit,
            get_action(
                "A search counts them as different patients, but keeps each set on one side of the splits "
                "that it draws."
            ),
        ),
        *_describe_large_groups(audit),
        *_describe_blank_images(audit),
        *_describe_shortcuts(shortcuts, len(audit.manifest.classes)),
        *(_describe_confounder(confounder, len(audit.manifest.classes)) for confounder in confounders),
    ]


def build_overlap_finding(manifest: Manifest, overlap: Overlap) -> Finding:
    """Describe the images and patients that `manifest` has in common with another data set."""
    rows = np.flatnonzero(overlap.duplicate_rows >= 0)
    other = overlap.other
    fraction = len(rows) / len(manifest.entries)
    summary = f"{format_count(len(rows), 'image')} ({fraction:.1%}) with a duplicate in {other.source}."
    shared_patient_image_count = int(overlap.has_shared_patient.sum())
    if shared_patient_image_count:
        summary += (
            f" {format_count(shared_patient_image_count, 'image')} with a patient ID that occurs there."
        )
    overlaps = bool(len(rows) or shared_patient_image_count)
    return Finding(
        "Overlap",
        summary,
        "Neither data set is a fair test of a model trained on the other."
        if overlaps
        else "No action is needed.",
        examples=[
            Example([manifest.entries[row], other.entries[overlap.duplicate_rows[row]]])
            for row in _sample_evenly(rows)
        ],
        is_serious=overlaps,
    )


def build_label_error_finding(manifest: Manifest, errors: Sequence[LabelError]) -> Finding:
    """Describe the labels that the winner's out-of-fold predictions contradict."""
    return Finding(
        "Likely label errors",
        f"The winner's validation predictions confidently contradict {format_count(len(errors), 'label')}.",
        "No label was changed, because the model may be wrong. Have an expert check these images.",
        examples=[
            Example(
                [manifest.entries[error.row]],
                f"predicted: {manifest.classes[error.suggested]} ({error.suggested_probability:.0%})",
            )
            for error in errors[:MAX_LABEL_ERROR_EXAMPLES]
        ],
    )


def _describe_unreadable_files(manifest: Manifest) -> Iterator[Finding]:
    if manifest.read_errors:
        yield Finding(
            "Unreadable files",
            f"{format_count(len(manifest.read_errors), 'file')} cannot be read.",
            "They are skipped, because data.skip_unreadable is set.",
            details=manifest.read_errors,
        )


def _describe_test_leaks(audit: Audit, action: str) -> Iterator[Finding]:
    is_test = audit.is_test

    def mark_linked_training_images(groups: np.ndarray) -> np.ndarray:
        return ~is_test & np.isin(groups, groups[is_test])

    def select_crossing_links(links: np.ndarray) -> np.ndarray:
        crosses_split = is_test[links["first"]] != is_test[links["second"]]
        return links[crosses_split & _is_within_group(audit, links)]

    is_leaking = mark_linked_training_images(audit.groups)
    if not is_leaking.any():
        return
    is_duplicate = mark_linked_training_images(audit.duplicate_groups)
    is_in_known_group = mark_linked_training_images(audit.known_groups)
    masks_by_cause = {
        "duplicated in the test set": is_duplicate,
        "from a test patient": is_in_known_group & ~is_duplicate,
        "likely from the same scan as a test image": is_leaking & ~is_in_known_group,
    }
    causes = ", ".join(f"{mask.sum():,} {cause}" for cause, mask in masks_by_cause.items() if mask.any())
    summary = f"{format_count(int(is_leaking.sum()), 'training image')} would leak test data: {causes}."
    duplicated_fraction = np.isin(audit.duplicate_groups[is_test], audit.duplicate_groups[~is_test]).mean()
    if duplicated_fraction:
        summary += f" {duplicated_fraction:.1%} of the test images have a duplicate in the training set."
    duplicates = _sample_pairs(audit, select_crossing_links(audit.duplicate_links), "duplicates")
    neighbors = _sample_pairs(audit, select_crossing_links(audit.neighbor_links), "likely neighboring slices")
    examples = [*duplicates, *neighbors[: MAX_EXAMPLES // 2]]
    yield Finding("Test set leakage", summary, action, examples, is_serious=True)


def _describe_label_conflicts(audit: Audit, action: str) -> Iterator[Finding]:
    if image_count := int(audit.has_two_labels.sum()):
        summary = f"{image_count:,} images have a duplicate with a different label."
        examples = _sample_pairs(audit, audit.label_conflicts)
        yield Finding("Same image with two labels", summary, action, examples, is_serious=True)


def _describe_duplicates(audit: Audit, action: str) -> Iterator[Finding]:
    group_sizes = np.bincount(audit.duplicate_groups)
    group_sizes = group_sizes[group_sizes > 1]
    if len(group_sizes):
        summary = (
            f"{format_count(int(group_sizes.sum()), 'image')} are duplicates or nearly identical slices, in "
            f"{format_count(len(group_sizes), 'set')} of up to {group_sizes.max()} images."
        )
        examples = _sample_pairs(audit, np.sort(audit.duplicate_links, order="similarity"))
        yield Finding("Duplicates", summary, action, examples)


def _describe_missing_patient_ids(audit: Audit, action: str) -> Iterator[Finding]:
    missing_count = sum(not entry.patient for entry in audit.manifest.entries)
    if not missing_count:
        return
    summary = f"The patient ID is missing for {format_count(missing_count, 'image')}."
    is_inferred = audit.is_inferred
    if not is_inferred.any():
        yield Finding(
            "Missing patient IDs",
            summary,
            "A search keeps only duplicates and studies together, so one patient's images may be on both "
            "sides of a split.",
        )
        return
    _, group_sizes = np.unique(audit.groups[is_inferred], return_counts=True)
    summary += (
        f" {is_inferred.sum():,} images look like slices of the same heads, and form "
        f"{format_count(len(group_sizes), 'group')} of up to {group_sizes.max()}. "
        f"{describe_optimism(MEASURED_OPTIMISM)}"
    )
    links = audit.neighbor_links[_is_within_group(audit, audit.neighbor_links)]
    yield Finding("Inferred groups", summary, action, _sample_pairs(audit, links))


def _describe_placeholder_ids(manifest: Manifest) -> Iterator[Finding]:
    if manifest.placeholder_ids:
        yield Finding(
            "Placeholder IDs",
            f"Found {format_count(len(manifest.placeholder_ids), 'patient ID')} that cannot identify one "
            "person, such as Anonymous or 0.",
            "Such IDs are treated as missing.",
            details=manifest.placeholder_ids,
        )


def _describe_similar_ids(audit: Audit, action: str) -> Iterator[Finding]:
    patients = [entry.patient for entry in audit.manifest.entries]
    id_sets = group_similar_ids(patients)
    if not id_sets:
        return
    summary = (
        f"Found {format_count(len(id_sets), 'set')} of patient IDs that differ only in zeros, punctuation or "
        "a suffix."
    )
    test_ids = {normalize_name(patients[row]) for row in np.flatnonzero(audit.is_test)}
    crossing_count = sum(len({normalize_name(name) in test_ids for name in names}) > 1 for names in id_sets)
    if crossing_count:
        summary += f" The given test set divides {format_count(crossing_count, 'set')}."
        action += " It does not change the given test set: if a set is one patient, give its images one ID."
    details = [", ".join(patient_ids) for patient_ids in id_sets]
    yield Finding("Similar IDs", summary, action, details=details, is_serious=bool(crossing_count))


def _describe_large_groups(audit: Audit) -> Iterator[Finding]:
    image_count = len(audit.groups)
    group_sizes = np.bincount(audit.groups)
    size_limit = max(LARGE_GROUP_FRACTION * image_count, LARGE_GROUP_FACTOR * np.median(group_sizes))
    large_groups = np.flatnonzero(group_sizes > size_limit)
    if not len(large_groups):
        return
    examples, details = [], []
    for group in large_groups:
        entries = [audit.manifest.entries[row] for row in np.flatnonzero(audit.groups == group)]
        patient_ids = sorted({entry.patient for entry in entries})[:MAX_LISTED_PATIENT_IDS]
        examples.append(Example([entries[0], entries[-1]]))
        details.append(f"{len(entries)} images: {', '.join(patient_ids) or 'no ID'}")
    yield Finding(
        "Very large groups",
        f"Found {format_count(len(large_groups), 'group')} with up to {group_sizes.max() / image_count:.0%} "
        "of all images.",
        "A search never divides a group, so the splits are unbalanced. Check that each group is one patient.",
        examples,
        details,
        is_serious=True,
    )


def _describe_blank_images(audit: Audit) -> Iterator[Finding]:
    rows = np.flatnonzero(audit.is_blank)
    if len(rows):
        yield Finding(
            "Blank images",
            f"Found {format_count(len(rows), 'blank image')}.",
            "Blank images are kept, and do not count as duplicates of each other.",
            [Example([audit.manifest.entries[row]]) for row in _sample_evenly(rows)],
        )


def _describe_shortcuts(shortcuts: ShortcutScores | None, class_count: int) -> Iterator[Finding]:
    if shortcuts is None:
        return
    cues = ", ".join(f"{cue} {scores.balanced_accuracy:.1%}" for cue, scores in shortcuts.by_cue.items())
    is_strong = shortcuts.combined.is_far_above_chance(class_count)
    action = "A search shows this baseline on its leaderboard, as the row named shortcuts."
    if is_strong:
        action += " The shortcut is strong: a model may learn the images' source instead of the diagnosis."
    yield Finding(
        "Shortcuts",
        f"A baseline that ignores the anatomy reaches {shortcuts.combined.balanced_accuracy:.1%} balanced "
        f"accuracy, where chance is {1 / class_count:.1%} (each cue alone: {cues}).",
        action,
        is_serious=is_strong,
    )


def _describe_confounder(confounder: Confounder, class_count: int) -> Finding:
    name, scores = confounder.attribute, confounder.scores
    is_strong = scores.is_far_above_chance(class_count)
    # Among many classes, a covariate can reveal one and still leave the balanced accuracy low.
    reveals_class = any((by_class.auc or 0) >= MIN_LEAK_AUC for by_class in scores.by_class.values())
    if confounder.is_covariate and (is_strong or reveals_class):
        is_strong = True
        action = (
            "This covariate may leak the label. Remove it from data.covariates unless it is known before the "
            "diagnosis."
        )
    elif is_strong:
        action = (
            f"A model may learn to recognize the {name} instead of the diagnosis. Test that with "
            f"`tumorboard cross-validate --by {shlex.quote(name)}`."
        )
    else:
        action = "No action is needed."
    return Finding(
        f"Label by {name}",
        f"The {name} alone ({format_count(confounder.subgroup_count, 'subgroup')}) predicts the label with "
        f"{describe_accuracy(scores, 'balanced_accuracy')}, where chance is {1 / class_count:.1%}.",
        action,
        is_serious=is_strong,
    )


def _is_within_group(audit: Audit, links: np.ndarray) -> np.ndarray:
    return audit.groups[links["first"]] == audit.groups[links["second"]]


def _sample_pairs(audit: Audit, links: np.ndarray, caption: str = "") -> list[Example]:
    entries = audit.manifest.entries
    return [
        Example([entries[link["first"]], entries[link["second"]]], caption) for link in _sample_evenly(links)
    ]


def _sample_evenly(items: np.ndarray) -> np.ndarray:
    """Take up to MAX_EXAMPLES items from first to last, so that the examples are not only the clearest."""
    return items[np.linspace(0, len(items) - 1, min(MAX_EXAMPLES, len(items))).astype(int)]
