"""The storage size and the training time of a set of a run's members."""

from collections.abc import Collection
from functools import cache
from typing import Any

from tumorboard import migrations
from tumorboard.models import get_backbone_key, get_heads_key, get_metadata_key
from tumorboard.runs.run import TRIALS_DIRECTORY, Run


class MemberCosts:
    """Sums the costs of members, and counts a frozen backbone that they share once.

    `read_metadata(member)` returns the member's JSON as a dictionary, with its `trial_seconds` added. It does
    not use `MemberMetadata`, which would import torch.
    """

    def __init__(self, run: Run) -> None:
        self._run_directory = run.directory
        self._get_file_size = cache(run.directory.get_size)
        self.read_metadata = cache(self._read_metadata)

    def compute_size_mb(self, members: Collection[str]) -> float:
        """Return the size of the stored backbones and heads of `members`, in megabytes."""
        backbones = {backbone for name in members for backbone in self.read_metadata(name)["backbones"]}
        keys = [*map(get_backbone_key, backbones), *map(get_heads_key, members)]
        return round(sum(map(self._get_file_size, keys)) / 1e6, 1)

    def compute_training_seconds(self, members: Collection[str]) -> float | None:
        """Return the seconds of training, trials and embedding, or None if a member was not timed."""
        all_metadata = [self.read_metadata(name) for name in members]
        if any(metadata["training_seconds"] is None for metadata in all_metadata):
            return None
        training_seconds = 0.0
        embedding_seconds_by_view: dict[str, float] = {}
        for metadata in all_metadata:
            training_seconds += metadata["training_seconds"] + metadata["trial_seconds"]
            embedding_seconds_by_view |= metadata["embedding_seconds"]
        return round(training_seconds + sum(embedding_seconds_by_view.values()), 1)

    def _read_metadata(self, member: str) -> dict[str, Any]:
        trials_directory = self._run_directory / TRIALS_DIRECTORY / member
        trials = map(trials_directory.read_json, trials_directory.list_names())
        metadata = migrations.upgrade_member_metadata(self._run_directory.read_json(get_metadata_key(member)))
        return metadata | {"trial_seconds": sum(trial["seconds"] for trial in trials)}
