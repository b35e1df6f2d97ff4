"""Lists a search's images, and rejects the input errors that can be found before Ray starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tumorboard.audit.groups import compute_known_groups
from tumorboard.audit.inspection import get_audit_views
from tumorboard.config.loading import load_stored_space
from tumorboard.config.search_space import SearchSpace
from tumorboard.data.attributes import compute_attribute_fingerprint
from tumorboard.data.covariates import fit_covariates
from tumorboard.data.dataset import (
    ImageView,
    build_training_views,
    compute_content_hashes,
    compute_fingerprint,
    infer_preprocessing,
)
from tumorboard.data.manifest import Manifest
from tumorboard.data.phantoms import write_phantoms
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.splits import Split, get_predefined_test_mask, split_train_test
from tumorboard.errors import TumorboardError
from tumorboard.pipeline.search_config import SearchConfig
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.reports.audit_findings import format_class_counts
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.run import RunRecord, get_library_versions


@dataclass(frozen=True)
class DatasetIndex:
    """The images of a search before they are decoded.

    Attributes:
        workspace: Holds downloaded and unpacked sources.
        sources: The sources that were read, including generated phantoms.
        manifest: Every listed image. Some may prove unreadable.
        hashes: The content hashes of each image and of its mask.
        preprocessor: How the images will be prepared.
        record: The content of the run's `run.json`.
        space: The search space, with only the members that suit the data's labels.
    """

    workspace: Workspace
    sources: Sequence[str]
    manifest: Manifest
    hashes: list[tuple[str, str]]
    preprocessor: Preprocessor
    record: RunRecord
    space: SearchSpace

    @property
    def views(self) -> dict[str, ImageView]:
        """The arrays that decoding computes from each image, for training and for the audit."""
        return build_training_views(self.manifest, self.preprocessor) | get_audit_views(
            self.preprocessor.crop_to_head
        )


def index_dataset(
    config: SearchConfig, workspace: Workspace, budget: TimeBudget, progress: ProgressDisplay
) -> DatasetIndex | None:
    """Read the sources of `config`. Return None if this same search has already finished."""
    run, space = config.run, config.space
    progress.set_stage("reading the data")
    if not config.sources:
        progress.log_message(
            "No --data was given: using generated head phantoms. They are synthetic, not scans."
        )
    sources = config.sources or [str(write_phantoms(workspace.directory / "phantoms"))]
    manifest = read_manifest(sources, space.data, workspace)
    budget.exclude_time(workspace.download_seconds)
    space = space.select_members_for_labels(manifest.by_study)
    config = replace(config, space=space)
    hashes = compute_content_hashes(manifest)
    preprocessor = infer_preprocessing(manifest, space.max_image_size, space.data.heads)
    record = _build_record(config, manifest, compute_fingerprint(manifest, hashes), preprocessor.crop_to_head)
    record = reconcile_record(config, record)
    if run.is_finished:
        progress.log_message(f"The run {run.name} has already finished.")
        return None

    for line in (format_class_counts(manifest), *manifest.notes):
        progress.log_message(line)
    # The audit can only merge groups, so data that can't be split now can't be split later. Unreadable files
    # take precedence, and decoding reports them.
    if not manifest.read_errors:
        groups = (
            compute_known_groups(manifest.entries) if space.data.split_by == "group" else manifest.case_ids
        )
        split_dataset(config, manifest, groups, get_test_mask(config, manifest))
        fit_covariates(manifest, np.arange(len(groups)), groups, space.data)
    space.validate_class_names(manifest.classes)
    run.storage.check_writable()
    return DatasetIndex(
        workspace, sources, manifest, hashes, preprocessor._replace(crop_to_head=record.heads), record, space
    )


def reconcile_record(config: SearchConfig, record: RunRecord) -> RunRecord:
    """Reject a run name that another search has used. A run that has started keeps its preprocessing."""
    stored = config.run.read_matching_record(
        record, lambda settings: settings | load_stored_space(settings).model_dump(mode="json")
    )
    return record.model_copy(update={"heads": stored.heads}) if stored else record


def get_test_mask(config: SearchConfig, manifest: Manifest) -> np.ndarray:
    """Mark the images that the data itself puts in the test set. Outer folds are drawn later, from groups."""
    fold_count = config.space.data.outer_folds
    if fold_count is None:
        return get_predefined_test_mask(manifest, config.test_fold)
    if not 1 <= (config.test_fold or 0) <= fold_count:
        raise TumorboardError(f"data.outer_folds needs a --test-fold from 1 to {fold_count}.")
    return np.zeros(len(manifest.entries), bool)


def split_dataset(
    config: SearchConfig,
    manifest: Manifest,
    groups: np.ndarray,
    test_mask: np.ndarray,
    excluded_mask: np.ndarray | None = None,
) -> Split:
    """Split into training and test rows. A test set is drawn if `test_mask` marks no image."""
    if len(manifest.classes) < 2:
        message = f"{manifest.source} has one class, {manifest.classes[0]}. A search needs at least two."
        raise TumorboardError(" ".join([message, *manifest.notes]))
    return split_train_test(manifest, groups, test_mask, excluded_mask, config.space.data.test_share)


def _build_record(
    config: SearchConfig, manifest: Manifest, fingerprint: str, crop_to_head: bool
) -> RunRecord:
    space, parent, teacher = config.space, config.parent, config.teacher
    options = {
        "test_fold": config.test_fold,
        "seed": config.seed,
        "from": parent and parent.run.name,
        "teacher": teacher and teacher.model_name,
    }
    source_run = parent or teacher
    record = RunRecord(
        settings=space.model_dump(mode="json") | options,
        data_fingerprint=fingerprint,
        attribute_fingerprint=compute_attribute_fingerprint(manifest, space.data.attribute_names),
        classes=manifest.classes,
        synthetic=not config.sources,
        by_patient=all(entry.patient for entry in manifest.entries),
        heads=source_run.record.heads if source_run and space.data.heads == "auto" else crop_to_head,
        split_by=space.data.split_by,
        versions=get_library_versions(),
    )
    if parent:
        parent.check_same_protocol(config.test_fold, space)
    if teacher:
        teacher.check_same_data(record)
    return record
