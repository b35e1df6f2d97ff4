"""What a search can reuse from a finished run: its data, settings, split, members and trials."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tumorboard.audit.similar_ids import propagate_sides_to_similar_ids
from tumorboard.config.loading import load_stored_space
from tumorboard.config.members import AnyMemberConfig
from tumorboard.config.search_space import SearchSpace
from tumorboard.data.manifest import Manifest, normalize_name
from tumorboard.errors import TumorboardError
from tumorboard.migrations import get_image_key_column
from tumorboard.models.member import copy_members, list_saved_members, read_member_metadata
from tumorboard.models.pretrained import resolve_backbone_name
from tumorboard.pipeline.stored_outputs import get_test_outputs_file
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.runs.run import (
    PLAN_FILE,
    SPLIT_FILE,
    TRIALS_DIRECTORY,
    Run,
    RunRecord,
    get_out_of_fold_file,
    list_finished_runs,
)
from tumorboard.storage.checksums import VerifiedDirectory

LARGER_SUFFIX = "-larger"


@dataclass(frozen=True)
class SourceRun:
    """A finished run that a new search starts from."""

    run: Run

    @cached_property
    def record(self) -> RunRecord:
        return self.run.read_record()

    @cached_property
    def space(self) -> SearchSpace:
        return load_stored_space(self.record.settings, resolve_backbone_name)

    @cached_property
    def trained_members(self) -> list[str]:
        return list_saved_members(self.run.directory)

    @property
    def test_fold(self) -> int | None:
        return self.record.settings["test_fold"]

    def get_inherited_settings(self, has_new_space: bool) -> dict[str, Any]:
        """Return all settings or, under a new space, only those of the data and of the trained members."""
        content = self.space.model_dump(mode="json", exclude_defaults=True)
        if not has_new_space:
            return content
        members = {
            name: config for name, config in content["members"].items() if name in self.trained_members
        }
        return {"data": content.get("data", {}), "members": members}

    def check_same_protocol(self, test_fold: int | None, space: SearchSpace) -> None:
        """Reject settings that would change the split."""
        if (test_fold, space.data.split_by) != (self.test_fold, self.space.data.split_by):
            raise TumorboardError(
                f"--from keeps the split of {self.run.name}, so --test-fold and data.split_by can't change."
            )
        if space.data.folds_by != self.space.data.folds_by:
            raise TumorboardError(
                f"--from keeps the split of {self.run.name}, so data.folds_by can't change."
            )

    def has_same_data(self, record: RunRecord) -> bool:
        """Return whether `record` describes the same images with the same preprocessing."""
        return (self.record.data_fingerprint, self.record.heads) == (record.data_fingerprint, record.heads)

    def list_reusable_members(self, space: SearchSpace) -> list[str]:
        """Return the trained members whose config is unchanged in `space`."""
        return [
            name
            for name in self.trained_members
            if name in space.members and self.space.members.get(name) == space.members[name]
        ]

    def list_added_members(self, space: SearchSpace) -> list[str]:
        """Return the members that the user has added to `space` or changed in it since this run."""
        return [
            name
            for name, config in space.members.items()
            if self.space.members.get(name) != config and not name.endswith(LARGER_SUFFIX)
        ]

    def list_excluded_members(self, space: SearchSpace, workers: WorkerSpec) -> list[str]:
        """Return the members that this run left out, unless the new search is likelier to fit them."""
        old_workers = self.run.directory.read_json(PLAN_FILE)["workers"]
        has_same_chance = (
            (space.time_budget or math.inf) <= (self.space.time_budget or -math.inf)
            and all(getattr(workers, key) <= old_workers[key] for key in ("count", "cpus", "gpus"))
            and space.limits.latency_ms == self.space.limits.latency_ms
            and list(space.members.items()) == list(self.space.members.items())
        )
        return [name for name in space.members if name not in self.trained_members] if has_same_chance else []

    def copy_artifacts(self, target: Run, space: SearchSpace) -> None:
        """Copy the reusable members to `target`, and the trials of members that only ask for more trials."""
        source = VerifiedDirectory.from_directory(self.run.directory)
        for name, config in space.members.items():
            if self.space.objective == space.objective and _has_same_search(
                self.space.members.get(name), config
            ):
                for file_name in (source / TRIALS_DIRECTORY / name).list_names():
                    key = f"{TRIALS_DIRECTORY}/{name}/{file_name}"
                    target.directory.write_bytes(key, source.read_bytes(key))
        for name in set(self.list_reusable_members(space)) - set(list_saved_members(target.directory)):
            target.directory.write_bytes(
                get_out_of_fold_file(name), source.read_bytes(get_out_of_fold_file(name))
            )
            copy_members(source, target.directory, [name])
            outputs_file = get_test_outputs_file(self.run, name)
            if outputs_file.exists():  # copied last, so that it never exists without its member
                outputs_file.directory.copy_to(
                    get_test_outputs_file(target, name).directory, outputs_file.file_name
                )

    def add_larger_members(self, space: SearchSpace) -> SearchSpace:
        """Given a longer budget, add `NAME-larger` for each member that this run's budget kept small."""
        if (space.time_budget or math.inf) <= (self.space.time_budget or math.inf):
            return space
        members, reusable = dict(space.members), self.list_reusable_members(space)
        for name, config in space.members.items():
            if name in reusable:
                metadata = read_member_metadata(self.run.directory, name)
                if sizes := tuple(size for size in config.sizes if size > metadata.size):
                    # The stored config holds a search's result, but may also have lost views to the fallback.
                    base_config = metadata.settings if config.search else config
                    members.setdefault(
                        name[:57] + LARGER_SUFFIX, base_config.model_copy(update={"sizes": sizes})
                    )
        return space.model_copy(update={"members": members})

    def find_previous_sides(self, manifest: Manifest, image_keys: pd.DataFrame) -> np.ndarray:
        """Return "train" or "test" for each image that this run knew, itself or by its ID, and else "".

        `image_keys` has the `path` and `hash` of each image of `manifest`. A new image that its source
        assigns to the training split gets "train", so it never joins the test set. If its patient is in the
        test set, the split then leaves it out.
        """
        table = self.run.directory.read_table(SPLIT_FILE).query("side != 'left_out'")
        column = get_image_key_column(table.columns)
        by_image = dict(zip(table[column], table["side"], strict=True))
        with_patient = table[table["patient"] != ""]
        by_patient = dict(
            zip(map(normalize_name, with_patient["patient"]), with_patient["side"], strict=True)
        )
        sides = np.array(
            [
                by_image.get(key) or by_patient.get(normalize_name(entry.patient), "")
                for key, entry in zip(image_keys[column], manifest.entries, strict=True)
            ]
        )
        if not (sides != "").any():
            raise TumorboardError(
                f"The data shares no image and no patient with the run {self.run.name}. Leave out --from."
            )
        sides = propagate_sides_to_similar_ids(sides, manifest.entries).astype(object)
        keys = image_keys[column].tolist()
        unmatched_test_counts = Counter(table.loc[table["side"] == "test", column])
        is_declared_training = np.array([entry.split == "train" for entry in manifest.entries])
        for row in np.argsort(is_declared_training, stable=True):  # a copy of a test image counts as new
            unmatched_test_counts[keys[row]] -= 1
            if is_declared_training[row] and unmatched_test_counts[keys[row]] < 0:
                sides[row] = "train"
        return sides


def find_equivalent_run(
    run: Run, record: RunRecord, space: SearchSpace, has_started: bool
) -> SourceRun | None:
    """Find the latest finished run that differs from this search only in how it fuses its members.

    If training `has_started` in `run`, the other run must also have the same split.
    """
    for other in map(SourceRun, reversed(list_finished_runs(run.storage))):
        with suppress(TumorboardError, OSError, ValueError, KeyError):  # skips a newer or a damaged run
            if (
                other.has_same_data(record)
                and _get_training_settings(other.record, other.space) == _get_training_settings(record, space)
                and other.space.model_dump() != space.model_dump()
                and not (has_started and not _read_split(run).equals(_read_split(other.run)))
            ):
                return other
    return None


def _get_training_settings(record: RunRecord, space: SearchSpace) -> tuple[Any, ...]:
    """Return everything that affects how the members are trained."""
    excluded: dict[str, Any] = dict.fromkeys(
        ["fusions", "trials", "tuning", "vote_weights", "review_share"], True
    )
    excluded["limits"] = {"recall"}
    excluded["data"] = {"subgroups", "min_subgroup_size", "covariates"}
    if not any(config.search for config in space.members.values()):
        excluded["objective"] = True
    options = [record.settings.get(key) for key in ("seed", "test_fold", "from", "teacher")]
    return options, space.model_dump(exclude=excluded), list(space.members), record.versions


def _read_split(run: Run) -> pd.DataFrame:
    return run.directory.read_table(SPLIT_FILE)[["side", "validation_fold"]]


def _has_same_search(old: AnyMemberConfig | None, new: AnyMemberConfig) -> bool:
    """Return whether both configs have a search and differ at most in its number of trials."""
    excluded = {"search": {"trials"}}
    return bool(old and old.search and old.model_dump(exclude=excluded) == new.model_dump(exclude=excluded))
