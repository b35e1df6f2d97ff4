"""Scores a model on another labeled dataset, with and without the images that it was trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tumorboard import migrations
from tumorboard.audit.fingerprints import Fingerprints
from tumorboard.audit.inspection import audit_dataset, compute_fingerprints, get_audit_views
from tumorboard.audit.similar_ids import group_similar_ids
from tumorboard.data import dataset
from tumorboard.data.covariates import encode_manifest
from tumorboard.data.manifest import Manifest, normalize_name
from tumorboard.data.options import DataOptions, ScoringUnit
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.splits import get_predefined_test_mask
from tumorboard.errors import TumorboardError, format_count
from tumorboard.fusion.protocol import Fusion
from tumorboard.inference.ensemble import Ensemble
from tumorboard.inference.model_directory import FINGERPRINTS_FILE, ModelInfo, read_model
from tumorboard.inference.outputs import EnsembleOutputs, MemberOutputs, fuse_outputs
from tumorboard.metrics.ground_truth import GroundTruth
from tumorboard.metrics.scores import Scores
from tumorboard.registry.class_mapping import ClassMapping
from tumorboard.registry.paired_cases import CasePredictions
from tumorboard.runs.evaluator import build_ground_truth
from tumorboard.runs.run import SPLIT_FILE, ModelLocation
from tumorboard.runs.source_run import find_source_run
from tumorboard.runs.test_set_usage import USAGE_DIRECTORY, compute_test_set_key, record_test_set_use
from tumorboard.settings import Settings
from tumorboard.storage.cache import CachedArray
from tumorboard.storage.path import StoragePath


class Evaluation(Settings):
    """The result of `tumorboard evaluate`. The field names are public."""

    model: str
    scored_by: ScoringUnit
    images: int
    copies: int | None  # the number of duplicates of training images; None if the model has no fingerprints
    training_patient_images: int | None  # those with a training patient's ID; None if IDs are unavailable
    patients_checked: bool  # whether the patient IDs rule out that `unseen` includes a training patient
    left_out: int  # the number of those duplicates and images, and of the other images of their patients
    unseen: Scores | None  # without the images that are left out; None if none remain or nothing is known
    all: Scores
    classes: dict[str, list[str]]  # the model's classes that count as each scored class
    notes: list[str]


@dataclass(frozen=True)
class DatasetPredictions:
    """A model's outputs for every row of a labeled dataset, and the rows that it was trained on."""

    location: ModelLocation
    info: ModelInfo
    fusion: Fusion
    mapping: ClassMapping
    manifest: Manifest
    image_hashes: list[str]  # [row]
    ground_truth: GroundTruth  # of every row, in the scored classes
    member_outputs: MemberOutputs
    is_duplicate: np.ndarray | None  # [row]; None if the model has no fingerprints
    is_training_patient: np.ndarray | None  # [row]; None if there are no patient IDs to compare
    patients_checked: bool
    unseen_rows: np.ndarray  # the rows whose patients have no row in either mask
    notes: list[str]

    @property
    def scored_by(self) -> ScoringUnit:
        """What one label covers."""
        return "study" if self.manifest.by_study else "image"

    @property
    def case_keys(self) -> dict[int, str]:
        """By case ID, a key that is equal for all models that read the data in the same workspace."""
        entries = self.manifest.entries
        return {
            row: entries[row].study or f"{entries[row].path} {entries[row].frame}"
            for row in np.unique(self.manifest.case_ids).tolist()
        }

    def score_rows(self, rows: np.ndarray) -> Scores:
        """Return the scores of the cases that `rows` belong to."""
        case_ids = np.unique(self.manifest.case_ids[rows])
        return self._fuse_rows(rows).compute_scores(self.ground_truth.select_cases(case_ids))

    def predict_unseen_cases(self) -> CasePredictions:
        """Return the fused predictions for `unseen_rows`, which must not be empty."""
        case_ids, case_keys = np.unique(self.manifest.case_ids[self.unseen_rows]), self.case_keys
        return CasePredictions(
            [case_keys[case_id] for case_id in case_ids.tolist()],
            self.ground_truth.select_cases(case_ids),
            self._fuse_rows(self.unseen_rows).predictions,
        )

    def record_use(self, storage: StoragePath) -> None:
        """Record that `unseen_rows` were scored, in the model's storage or, if it has none, in `storage`."""
        if not self.location.storage and not storage.exists(USAGE_DIRECTORY):
            return  # evaluating a standalone model directory must not create a storage
        test_set_key = compute_test_set_key(self.image_hashes[row] for row in self.unseen_rows)
        with suppress(OSError):  # the user may have read-only access to the storage
            record_test_set_use(self.location.storage or storage, test_set_key, self.info.name)

    def _fuse_rows(self, rows: np.ndarray) -> EnsembleOutputs:
        member_outputs = self.member_outputs.select_images(rows)
        outputs = fuse_outputs(self.fusion, self.info, member_outputs, self.manifest.case_ids[rows])
        return self.mapping.merge_outputs(outputs)


def evaluate_model(
    location: ModelLocation,
    sources: Sequence[str],
    options: DataOptions,
    test_fold: int | None,
    storage: StoragePath,
) -> Evaluation:
    """Score the model at `location` on the data in `sources`, or only on its fold `test_fold`.

    The use of the test set is recorded in the model's storage or, if it has none, in `storage`.
    """
    with Workspace() as workspace:
        result = predict_dataset(location, sources, options, test_fold, workspace)
    all_rows = np.arange(len(result.manifest.entries))
    is_duplicate, is_training_patient = result.is_duplicate, result.is_training_patient
    unseen_scores = None
    if len(result.unseen_rows) and not (is_duplicate is None and is_training_patient is None):
        result.record_use(storage)
        unseen_scores = result.score_rows(result.unseen_rows)
    return Evaluation(
        model=result.info.name,
        scored_by=result.scored_by,
        images=len(all_rows),
        copies=None if is_duplicate is None else int(is_duplicate.sum()),
        training_patient_images=None if is_training_patient is None else int(is_training_patient.sum()),
        patients_checked=result.patients_checked,
        left_out=len(all_rows) - len(result.unseen_rows),
        unseen=unseen_scores,
        all=result.score_rows(all_rows),
        classes=result.mapping.group_model_classes(result.info.classes),
        notes=result.notes,
    )


def predict_dataset(
    location: ModelLocation,
    sources: Sequence[str],
    options: DataOptions,
    test_fold: int | None,
    workspace: Workspace,
) -> DatasetPredictions:
    """Run the model at `location` on the data in `sources`, or only on its fold `test_fold`."""
    info, fusion = read_model(location.directory)
    covariates = fusion.covariates
    requested_subgroups = options.subgroups
    options = _apply_model_defaults(options, info)
    options = options.model_copy(update={"covariates": tuple(covariate.name for covariate in covariates)})
    optional_attributes = set(options.attribute_names) - set(requested_subgroups)  # other data may lack these
    layout = info.sequences.add_selectors(options.sequences)
    if options.series != info.series:
        layout, _ = layout.apply_series_option(options.series)
    if layout.is_stacked and not options.find_sequences:
        raise TumorboardError(
            f"The model reads {', '.join(layout.names)}, so it needs data.find_sequences=true."
        )
    manifest = _select_rows(
        read_manifest(sources, options, workspace, optional_attributes, layout), test_fold
    )
    mapping = ClassMapping.from_classes(manifest.classes, info.classes)
    if manifest.by_study and not fusion.study_rule:
        raise TumorboardError(
            f"The labels of {manifest.source} cover whole studies, and this model was trained on slices. "
            "If every slice shows its label, pass --set data.labels_of=image"
        )
    ensemble = Ensemble.load(location.directory, location.cache_directory)
    content_hashes = dataset.compute_content_hashes(manifest)
    image_hashes = dataset.compute_image_hashes(manifest, content_hashes)
    views = dataset.build_training_views(manifest, ensemble.preprocessor) | get_audit_views(info.heads)
    temporary_cache = StoragePath.from_location(workspace.directory / "cache")
    manifest, arrays = dataset.decode_views(
        manifest, content_hashes, views, temporary_cache, workspace.get_origin, options.skip_unreadable
    )
    all_rows = np.arange(len(manifest.entries))
    audit = audit_dataset(manifest, arrays["thumbnails"], np.zeros(len(all_rows), bool), info.heads)
    is_duplicate = _find_training_duplicates(location.directory, arrays["thumbnails"], all_rows)
    member_outputs = ensemble.member_runner(arrays["pixels"].read(), all_rows)

    is_training_patient, unchecked_reason = _find_training_patients(location, manifest)
    is_seen = np.zeros(len(all_rows), bool)
    for mask in (is_duplicate, is_training_patient):
        if mask is not None:
            is_seen |= mask
    notes = [*manifest.notes, *(f"Skipped: {error}" for error in manifest.read_errors)]
    if unchecked_reason:
        notes.insert(
            0, f"The scores may include other images of training patients, because {unchecked_reason}."
        )
    if covariates:
        codes = encode_manifest(covariates, manifest)
        member_outputs = replace(member_outputs, covariate_codes=codes)
        notes += [
            f"The covariate {name} is missing, or has a value that the model does not know, for "
            f"{format_count(int(count), 'image')}."
            for name, count in zip(options.covariates, np.isnan(codes).sum(0), strict=True)
            if count
        ]
    if fusion.study_rule and not manifest.by_study:
        notes.append("The model was trained on whole studies, but these scores are for single slices.")
    ground_truth = replace(
        build_ground_truth(manifest, audit.groups, options),
        classes=mapping.scored_classes,
        labels=mapping.data_to_scored[manifest.labels],
    )
    if absent_names := [name for name in options.subgroups if name not in ground_truth.subgroups.values]:
        notes.append(f"There are no scores by {' or '.join(absent_names)}, which {manifest.source} lacks.")
    return DatasetPredictions(
        location=location,
        info=info,
        fusion=fusion,
        mapping=mapping,
        manifest=manifest,
        image_hashes=[image_hashes[entry] for entry in manifest.entries],
        ground_truth=ground_truth,
        member_outputs=member_outputs,
        is_duplicate=is_duplicate,
        is_training_patient=is_training_patient,
        patients_checked=unchecked_reason is None,
        unseen_rows=all_rows[~np.isin(audit.known_groups, audit.known_groups[is_seen])],
        notes=notes,
    )


def _apply_model_defaults(options: DataOptions, info: ModelInfo) -> DataOptions:
    """Use the model's DICOM series, slice limit and subgroups, unless `options` sets them explicitly."""
    training_options = info.data_options
    defaults = {
        "series": info.series,
        "max_slices": info.max_slices or options.max_slices,
        "subgroups": training_options.subgroup_names,
        "min_subgroup_size": training_options.min_subgroup_size,
    }
    return options.model_copy(
        update={key: value for key, value in defaults.items() if key not in options.model_fields_set}
    )


def _select_rows(manifest: Manifest, test_fold: int | None) -> Manifest:
    """Keep the rows of `test_fold`, or all. Masks are dropped, so that an unreadable one causes no error."""
    if test_fold is None:
        rows = np.arange(len(manifest.entries))
    else:
        rows = np.flatnonzero(get_predefined_test_mask(manifest, test_fold))
    entries = tuple(replace(manifest.entries[row], mask=None) for row in rows)
    return replace(manifest, entries=entries, labels=manifest.labels[rows])


def _find_training_duplicates(
    model_directory: StoragePath, thumbnails: CachedArray, rows: np.ndarray
) -> np.ndarray | None:
    """Return whether each of `rows` duplicates a training image, or None if the model has no fingerprints."""
    content = migrations.read_format2_file(model_directory, FINGERPRINTS_FILE)
    if content is None:
        return None
    return compute_fingerprints(thumbnails, rows).match_known_images(Fingerprints.from_bytes(content))


def _find_training_patients(
    location: ModelLocation, manifest: Manifest
) -> tuple[np.ndarray | None, str | None]:
    """Compare the patient IDs of `manifest` with those that the model's run trained on.

    Returns:
        Whether each row has a training patient's ID, or None if there are no IDs to compare; and the reason
        why a training patient may be missed, or None if every ID is known.
    """
    run = find_source_run(location)
    if run is None:
        return None, "a model stores no patient IDs and its run is not available"
    training_ids = set(
        map(normalize_name, run.directory.read_table(SPLIT_FILE).query("side == 'train'")["patient"])
    )
    patient_ids = [normalize_name(entry.patient) for entry in manifest.entries]
    if not any(training_ids):
        return None, f"the run {run.name} has no patient IDs"
    if not any(patient_ids):
        return None, f"{manifest.source} has no patient IDs"
    is_training_patient = np.array([bool(patient) and patient in training_ids for patient in patient_ids])
    if not all(training_ids):
        return is_training_patient, f"some training images of the run {run.name} have no patient ID"
    if not all(patient_ids):
        return is_training_patient, f"some images of {manifest.source} have no patient ID"
    new_ids = set(patient_ids) - training_ids
    if any(
        not new_ids.isdisjoint(similar_ids) and not training_ids.isdisjoint(similar_ids)
        for similar_ids in group_similar_ids(new_ids | training_ids)
    ):
        return is_training_patient, f"some patient IDs of {manifest.source} are similar to training IDs"
    return is_training_patient, None
