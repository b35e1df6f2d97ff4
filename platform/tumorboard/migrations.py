"""The version numbers of the stored formats, and the code that reads older ones.

Stored files are never rewritten. A reader passes their content through an `upgrade_*` function and then sees
the current fields. `format` keeps its stored value, because it also tells which files and columns exist.

Format 1 (tumorboard 0.1.0) differs from format 2 as follows:

    missing in format 1                  consequence
    fields of run, model and member JSON they take the values in the `_FORMAT1_*` tables below
    most leaderboard metrics             they are recomputed from predictions.parquet
    the `hash` column of split.parquet   images are matched by path; explanations cannot be scored
    rows/                                only the winner can be promoted
    out-of-distribution detectors        `unfamiliarity` is null, and the model card says so
    reference.safetensors                SHAP assumes member probabilities, and needs --background
    fingerprints.safetensors             `evaluate` cannot find duplicates of training images
    losses.safetensors                   the losses are recomputed from predictions.parquet
    sources.json                         --from needs --data
    card.json                            the card is built from the run

Format 2 (tumorboard 0.2.0) differs from format 3 in two ways, as does format 1. It has no checksums, so its
models load unverified. Its scores have no intervals in `by_class`, and their `by_patient` counts a
patient once for each of their labels. They are recomputed from predictions.parquet where that matters. A
model card without its run keeps `by_patient` only if it provably counts each patient once.

Runs of formats 1 and 2 read every series as further slices, so they get `data.find_sequences: false`.

The review queue of version 0.2.0 holds a case in `open/ID.json` or, with its only decision, in
`settled/ID.json`. Its ID also depends on the case ID, and `images/ID.png` is its most uncertain slice.

To change a format, raise its number, add the upgrade here, and add a stored run to tests/runs. Every package
may import this module, so it must stay cheap to import.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Literal

from tumorboard.errors import TumorboardError
from tumorboard.storage.path import StoragePath

RUN_FORMAT = 3
MODEL_FORMAT = 3
# The directories of version 0.2.0's review queue, and the number of decisions on a case in each.
FORMAT2_QUEUE_DECISION_COUNTS = {"open": 0, "settled": 1}

# Each value describes what version 0.1.0 did, so it must not follow a later change of the field's default.
_FORMAT1_RUN_FIELDS = {"heads": True, "split_by": "group"}
_FORMAT1_MODEL_FIELDS = {
    "heads": True,
    "split_by": "group",
    "series": (),
    "max_slices": None,
    "member_powers": (),
    "doubt_limit": 1.0,
}
_FORMAT2_FINE_TUNING_DEFAULTS = {"rate": 1e-3, "batch": 16}
_FORMAT1_FUSION_FIELDS = {"study_rule": None}
_FORMAT1_MEMBER_FIELDS: dict[str, Any] = {
    "epochs": (),
    "curve": (),
    "training_seconds": None,
    "embedding_seconds": {},
}


def upgrade_review_case(content: Any) -> Any:
    """Return the content of a queued case's file with a `history` if version 0.2.0 settled the case."""
    if not isinstance(content, dict) or "history" in content or not isinstance(content.get("settled"), dict):
        return content
    decision = {**content["settled"], "action": "settle", "time": content.get("settled_time")}
    return {**content, "history": [decision]}


def compute_format2_case_id(
    model: str, input_sha256: str, case_id: str | None, slice_number: int | None
) -> str:
    """Return the ID under which version 0.2.0 queued a case."""
    from tumorboard.storage.cache import compute_digest  # it imports NumPy

    return compute_digest(model, input_sha256, case_id, slice_number)


def get_format2_image_key(record_id: str) -> str:
    """Return the file in which version 0.2.0 kept the image of a queued case."""
    return f"images/{record_id}.png"


def upgrade_run_record(content: Mapping[str, Any], run_name: str) -> dict[str, Any]:
    """Return the content of run.json with the current fields. Raise TumorboardError for a newer format."""
    _reject_newer_format(f"The run {run_name}", content["format"], RUN_FORMAT)
    record = {**_FORMAT1_RUN_FIELDS, **content}
    if content["format"] < 3:
        record["settings"] = _set_find_sequences(content["settings"], False)
    return record


def unset_former_defaults(
    run_format: int, settings: Mapping[str, Any], requested_settings: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return a run's stored `settings` without the defaults that `requested_settings` leave to the device.

    Formats 1 and 2 stored fixed defaults for keys of fine-tuned members that are now null by default.
    """
    if run_format > 2:
        return settings
    members = {name: dict(member) for name, member in settings["members"].items()}
    for name, requested_member in requested_settings["members"].items():
        for key, default in _FORMAT2_FINE_TUNING_DEFAULTS.items():
            if members.get(name, {}).get(key) == default and requested_member.get(key, default) is None:
                members[name][key] = None
    # If finding sequences changes the data, its fingerprint differs.
    return _set_find_sequences({**settings, "members": members}, requested_settings["data"]["find_sequences"])


def upgrade_model_info(content: Mapping[str, Any], directory: StoragePath) -> dict[str, Any]:
    """Return the content of model.json with the current fields. Raise TumorboardError for a newer format."""
    _reject_newer_format(f"The model in {directory}", content["format"], MODEL_FORMAT)
    content = {"has_checksums": False, **content}  # versions 0.1.0 and 0.2.0 wrote none
    return {**_FORMAT1_MODEL_FIELDS, **content, "fusion": {**_FORMAT1_FUSION_FIELDS, **content["fusion"]}}


def upgrade_member_metadata(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a member's JSON file with the current fields.

    Format 1 has no training curves or timings. In formats 1 and 2, a head on one of
    `IRREGULAR_FAMILIES` was trained on timm's final features, which are not the last stage's map. It still
    gets those.
    """
    return {**_FORMAT1_MEMBER_FIELDS, "corrects_feature_maps": False, **content}


def needs_rescoring(run_format: int, row: Mapping[str, Any]) -> bool:
    """Return whether the leaderboard with the stored `row` must go through `upgrade_leaderboard_row`."""
    if run_format == 1:
        return True
    if not _has_outdated_scores(row):
        return False
    return len(row["validation"]["by_class"]) == 2 or bool(_list_subsets_with_unverified_patients(row))


def upgrade_leaderboard_row(
    content: Mapping[str, Any], scores_by_subset: Mapping[str, Any], size_mb: float
) -> dict[str, Any]:
    """Return a stored leaderboard row with the current fields.

    `scores_by_subset` holds the recomputed `validation` and `test` scores as dictionaries; the stored review
    scores are kept. `size_mb` is the size of the row's members, and 0 for a baseline. Format 1 has no key for
    the test set, so the key of the split replaces it.
    """
    scores = {
        subset: {**recomputed, "review": content[subset].get("review")}
        for subset, recomputed in scores_by_subset.items()
    }
    return {"test_set": content["split"], "size_mb": size_mb or None, **content, **scores}


def upgrade_model_card(content: Mapping[str, Any], read_run_row: Callable[[], Any]) -> dict[str, Any]:
    """Return the content of card.json without outdated scores.

    `read_run_row` returns the model's current leaderboard row, or None if its run is unavailable.
    """
    row = content["row"]
    if not needs_rescoring(RUN_FORMAT, row):
        return dict(content)
    scores = {
        subset: {**row[subset], "by_patient": None} for subset in _list_subsets_with_unverified_patients(row)
    }
    return {**content, "row": read_run_row() or {**row, **scores}}


def get_image_key_column(split_columns: Container[str]) -> Literal["hash", "path"]:
    """Return the column of split.parquet that identifies an image: its hash or, in format 1, its path."""
    return "hash" if "hash" in split_columns else "path"


def has_usage_markers(run_format: int) -> bool:
    """Return whether a run of this format marked the cache entries that it used with its name."""
    return run_format >= 3


def require_image_hashes(run_name: str, run_format: int) -> None:
    """Raise TumorboardError unless the run's split.parquet identifies its images by their content."""
    if run_format == 1:
        raise TumorboardError(
            f"The run {run_name} has format 1, which stores no image hashes. "
            f"Create a current run from it: tumorboard search --from {run_name} --data PATH"
        )


def require_row_model(run_name: str, row_directory: StoragePath, model_file: str) -> None:
    """Raise TumorboardError unless the run stored `model_file` for a leaderboard row that did not win."""
    if not row_directory.exists(model_file):
        raise TumorboardError(
            f"The run {run_name} has format 1, which stores only the winner's fusion. "
            f"`tumorboard search --from {run_name} --data PATH` fits the others again, on the same members."
        )


def read_format2_file(directory: StoragePath, key: str) -> bytes | None:
    """Return the content of a file that format 1 lacks, or None if `directory` does not have it."""
    return directory.read_bytes(key) if directory.exists(key) else None


def list_format1_limitations(directory: StoragePath, ood_detector_keys: Iterable[str]) -> list[str]:
    """Return the model card's warnings for members of format 1, which a newer run may have reused.

    `ood_detector_keys` names the file in `directory` that each member's out-of-distribution detector has.
    """
    if any(map(directory.exists, ood_detector_keys)):
        return []
    return ["Its members were trained by version 0.1.0, so it cannot detect unfamiliar images."]


def _set_find_sequences(settings: Mapping[str, Any], value: bool) -> dict[str, Any]:
    return {**settings, "data": {**settings.get("data", {}), "find_sequences": value}}


def _has_outdated_scores(row: Mapping[str, Any]) -> bool:
    return not any("recall_interval" in scores for scores in row["validation"]["by_class"].values())


def _list_subsets_with_unverified_patients(row: Mapping[str, Any]) -> list[str]:
    """Return the subsets of an outdated `row` whose `by_patient` may count a patient several times.

    A group holds whole patients, so each patient has one label if there is one case for each group.
    """
    return [
        subset
        for subset in ("validation", "test")
        if (scores := row[subset]["by_patient"])
        and (row["split_by"] == "image" or scores["images"] > scores["groups"])
    ]


def _reject_newer_format(subject: str, stored_format: int, supported_format: int) -> None:
    if stored_format > supported_format:
        raise TumorboardError(
            f"{subject} was written by a newer tumorboard: it has format {stored_format}, and this version "
            f"reads formats up to {supported_format}. Upgrade tumorboard to open it."
        )
