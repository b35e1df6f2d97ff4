"""Decodes, audits and splits a search's images. Nothing is written to the run yet."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from tumorboard.audit.confounders import Confounder, find_confounders
from tumorboard.audit.inspection import Audit, audit_dataset
from tumorboard.audit.shortcuts import ShortcutScores, find_shortcuts
from tumorboard.audit.side_dependence import find_side_dependent_classes
from tumorboard.data.batch_decoding import suppress_decoder_warnings
from tumorboard.data.covariates import Covariate, fit_covariates
from tumorboard.data.dataset import PixelArrays, compute_image_hashes, decode_views
from tumorboard.data.manifest import Manifest
from tumorboard.data.splits import Split, assign_folds, sample_groups
from tumorboard.errors import TumorboardError, format_count, format_list
from tumorboard.models.pretrained import UNTRAINED_SUFFIX
from tumorboard.pipeline.dataset_index import DatasetIndex, get_test_mask, split_dataset
from tumorboard.pipeline.search_config import SearchConfig
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.reports.audit_findings import Finding, collect_findings
from tumorboard.runs.run import SPLIT_FILE, Run, RunRecord
from tumorboard.storage.cache import CachedArray


@dataclass(frozen=True)
class PreparedDataset:
    """The readable images of a search, and their split. A row is an index into `manifest.entries`.

    Attributes:
        record: The content of the run's `run.json`.
        image_keys: Each image's `path` and content `hash`. The path is relative if there is one local source.
        pixels: The cached, preprocessed images and masks.
        thumbnails: The cached thumbnails that the audit compared.
        audit: The duplicates, groups and label conflicts.
        shortcuts: How well the label can be predicted without looking at the anatomy.
        groups: Each row's group. No split divides a group.
        split: The training and test rows.
        stored_folds: Each training row's validation fold, if members were already trained on those folds.
        covariates: The encoding of `data.covariates`, from the training rows.
    """

    record: RunRecord
    image_keys: pd.DataFrame
    pixels: PixelArrays
    thumbnails: CachedArray
    audit: Audit
    shortcuts: ShortcutScores | None
    groups: np.ndarray
    split: Split
    stored_folds: np.ndarray | None
    covariates: tuple[Covariate, ...] = ()

    @property
    def manifest(self) -> Manifest:
        return self.audit.manifest

    @property
    def channel_count(self) -> int:
        return int(self.pixels.images.read().shape[-1])

    @cached_property
    def confounders(self) -> list[Confounder]:
        return find_confounders(self.manifest, self.groups, self.split.train, self.record.data_options)

    @cached_property
    def side_dependent_classes(self) -> tuple[int, int] | None:
        """Two classes that a left-right flip confuses, by cross-validation on the training rows."""
        rows, images = self.split.train, self.pixels.images.read()
        return find_side_dependent_classes(images, rows, self.manifest.labels[rows], self.groups[rows])

    def list_findings(self) -> list[Finding]:
        return collect_findings(
            self.audit, self.shortcuts, self.confounders, by_group=self.record.split_by == "group"
        )


def prepare_dataset(session: SearchSession) -> PreparedDataset:
    """Decode the indexed images into the cache, audit them, and split them or reuse a stored split."""
    config, index, state = session.config, session.index, session.resume_state
    # A single worker is still importing its libraries, so the driver is quicker.
    map_tasks = session.executor.map_steps if session.executor.workers.count > 1 else None
    session.progress.set_stage("decoding")
    with suppress_decoder_warnings():
        manifest, arrays = decode_views(
            index.manifest,
            index.hashes,
            index.views,
            session.run.cache_directory,
            index.workspace.get_origin,
            config.space.data.skip_unreadable,
            map_tasks,
        )

    session.progress.set_stage("auditing")
    image_keys = _build_image_keys(index, manifest)
    test_mask = get_test_mask(config, manifest)
    unassigned_mask = np.full(len(test_mask), not test_mask.any())
    if config.parent and not state.source_run:  # the data has changed, and known patients keep their side
        sides = config.parent.find_previous_sides(manifest, image_keys)
        test_mask = np.where(sides == "", test_mask, sides == "test")
        unassigned_mask &= sides == ""
    audit = audit_dataset(manifest, arrays["thumbnails"], test_mask, index.record.heads, map_tasks)

    folds: np.ndarray | None
    if state.has_started:
        groups, split, folds = _read_stored_split(session.run)
    elif state.source_run:
        groups, split, folds = _read_stored_split(state.source_run.run)
    elif config.teacher:
        groups, split, teacher_folds = _read_stored_split(config.teacher.run)
        # A teacher with a single hold-out has validation predictions only there, so its student shares it.
        folds = teacher_folds if (teacher_folds < 0).any() else None
    else:
        groups, split = _create_split(config, audit, unassigned_mask)
        folds = None

    shortcuts = find_shortcuts(arrays["traits"].read(), manifest.labels, groups, split)
    pixels = PixelArrays(arrays["pixels"], arrays.get("masks"))
    covariates = fit_covariates(manifest, split.train, groups, config.space.data)
    dataset = PreparedDataset(
        index.record,
        image_keys,
        pixels,
        arrays["thumbnails"],
        audit,
        shortcuts,
        groups,
        split,
        folds,
        covariates,
    )
    for line in _summarize_dataset(session, dataset):
        session.progress.log_message(line)
    return dataset


def _create_split(
    config: SearchConfig, audit: Audit, unassigned_mask: np.ndarray
) -> tuple[np.ndarray, Split]:
    """Return the groups and a new split. `unassigned_mask` marks rows whose side nothing has fixed yet."""
    manifest, options, test_mask = audit.manifest, config.space.data, audit.is_test.copy()
    by_group = options.split_by == "group"
    groups = audit.groups if by_group else np.unique(manifest.case_ids, return_inverse=True)[1]
    excluded_mask = audit.has_two_labels & by_group
    if options.drop_exact_copies:
        links = audit.duplicate_links
        excluded_mask[links["second"][links["similarity"] == 1]] = True

    if options.outer_folds and unassigned_mask.all():
        labels, kept_groups = manifest.labels[~excluded_mask], groups[~excluded_mask]
        if len(np.unique(kept_groups)) < options.outer_folds:
            raise TumorboardError(f"{manifest.source} has too few groups for {options.outer_folds} folds.")
        test_mask[~excluded_mask] = (
            assign_folds(labels, kept_groups, options.outer_folds, seed=0) + 1 == config.test_fold
        )
    elif test_mask.any():
        is_new = ~np.isin(groups, groups[~unassigned_mask]) & ~excluded_mask
        if is_new.any():
            test_mask[is_new] = sample_groups(
                manifest.labels[is_new], groups[is_new], options.test_share, seed=0
            )
    return groups, split_dataset(config, manifest, groups, test_mask, excluded_mask)


def _read_stored_split(run: Run) -> tuple[np.ndarray, Split, np.ndarray]:
    """Read the groups, split and folds that members were trained on, whatever a new audit would find."""
    table = run.directory.read_table(SPLIT_FILE)
    split = Split(np.flatnonzero(table["side"] == "train"), np.flatnonzero(table["side"] == "test"))
    return (
        table["group"].to_numpy(),
        split,
        table["validation_fold"].fillna(-1).to_numpy(np.int64)[split.train],
    )


def _build_image_keys(index: DatasetIndex, manifest: Manifest) -> pd.DataFrame:
    source = Path(index.sources[0]).expanduser().absolute()
    root = (
        None
        if len(index.sources) > 1 or not source.exists()
        else source
        if source.is_dir()
        else source.parent
    )

    def format_path(path: Path) -> str:
        if root and path.is_relative_to(root):
            return path.relative_to(root).as_posix()
        return index.workspace.get_origin(path)

    hashes = compute_image_hashes(index.manifest, index.hashes)
    return pd.DataFrame(
        [(format_path(entry.path), hashes[entry]) for entry in manifest.entries], columns=["path", "hash"]
    )


def _summarize_dataset(session: SearchSession, dataset: PreparedDataset) -> list[str]:
    config, manifest, split = session.config, dataset.manifest, dataset.split
    lines = [f"{finding.title}: {finding.summary} {finding.action}" for finding in dataset.list_findings()]
    if manifest.read_errors:
        lines[0] += format_list(manifest.read_errors, 10)
    excluded_count = len(manifest.entries) - len(split.train) - len(split.test)
    lines.append(
        f"Split: {format_count(len(split.train), 'image')} for training and validation, "
        f"{len(split.test):,} in the test set, {excluded_count:,} left out."
    )
    if untested := sorted(set(range(len(manifest.classes))) - set(manifest.labels[split.test])):
        lines.append(f"The test set has no {', '.join(manifest.classes[label] for label in untested)}.")
    if manifest.by_study:
        lines.append("The labels cover whole studies, so the run is scored by study.")
    if dataset.side_dependent_classes:
        first, second = (manifest.classes[label] for label in dataset.side_dependent_classes)
        lines.append(
            f"A left-right flip confuses the classes {first} and {second}, so no member flips images."
        )
    for covariate in dataset.covariates:
        kind = f"has {len(covariate.categories)} usable categories" if covariate.categories else "is a number"
        lines.append(f"The covariate {covariate.name} {kind}.")
    if not dataset.record.heads:
        lines.append("The images do not look like heads, so they are neither cropped nor brightened.")
    if untrained := [name for name in map(str, config.space.backbones) if name.endswith(UNTRAINED_SUFFIX)]:
        lines.append(f"These backbones start from random weights: {', '.join(untrained)}.")
    if source_run := session.resume_state.source_run:
        members = ", ".join(source_run.list_reusable_members(config.space)) or "no member"
        lines.append(f"Reused from {source_run.run.name}: its split, and {members}.")
    elif config.teacher:
        lines.append(f"Distilling {config.teacher.model_name}, on its split.")
    elif config.parent:
        lines.append(
            "The data has changed: known patients keep their side, and all members are trained again."
        )
    return lines
