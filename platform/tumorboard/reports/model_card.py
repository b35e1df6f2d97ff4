"""The model card: a model's training data, scores and limitations, as card.json and card.md."""

import json
from collections.abc import Sequence
from typing import Any

from tumorboard import migrations
from tumorboard.config.imported_weights import ImportedWeights
from tumorboard.data.class_names import is_healthy_class
from tumorboard.errors import TumorboardError
from tumorboard.explain.default_method import read_explanation_scores
from tumorboard.fusion.decision_thresholds import compute_decision_thresholds, describe_decision_thresholds
from tumorboard.inference import MODEL_FILE
from tumorboard.metrics.majority_baseline import list_baseline_warnings
from tumorboard.models import get_ood_detector_key
from tumorboard.reports import score_tables, subgroup_tables
from tumorboard.reports.caveats import get_sampling_unit, list_caveats
from tumorboard.reports.report_text import NO_HEALTHY_CLASS_LIMITATION
from tumorboard.reports.templating import load_template
from tumorboard.runs.leaderboard import Row, read_rows
from tumorboard.runs.monitoring_reference import MonitoringReference, build_monitoring_reference
from tumorboard.runs.run import SPLIT_FILE, ModelLocation, Run
from tumorboard.runs.source_run import find_source_run
from tumorboard.settings import Settings
from tumorboard.storage.path import StoragePath

CARD_FILE = "card.json"
CARD_MARKDOWN_FILE = "card.md"


class CardWeights(Settings):
    """The origin of weights that were imported from a checkpoint, a hub repository or a directory."""

    source: str
    sha256: str  # of the weights file


class CardMember(Settings):
    """One member of the model. The field names are stored in card.json."""

    name: str
    head: str
    size: int  # the input's side in pixels
    licences: dict[str, str]  # by network name, the license of its pretrained weights
    imported_weights: tuple[CardWeights, ...] = ()


class ModelCard(Settings):
    """The content of card.json."""

    model: str  # the model's name
    row: Row  # the leaderboard row that it was built from
    data_fingerprint: str
    images: dict[str, dict[str, int]]  # image counts by class, then by `train`, `test` and `left_out`
    split: str  # a sentence on how the data was split
    members: list[CardMember]
    teacher: str | None = None  # the model that it was distilled from
    limits: list[str]  # its limitations, as sentences
    versions: dict[str, str]  # by library name
    monitoring: MonitoringReference | None = None  # None in a card of format 2


def build_card(run: Run, rows: Sequence[Row], row: Row, model_name: str) -> ModelCard:
    """Build the card of `row`, which is one of the leaderboard `rows` of `run`."""
    # These modules import torch and timm, which reading a stored card does not need.
    from tumorboard.models.member import read_member_metadata
    from tumorboard.models.pretrained import get_license

    record = run.read_record()
    members = [read_member_metadata(run.directory, name) for name in row.members]
    image_counts = run.directory.read_table(SPLIT_FILE).groupby(["label", "side"]).size()
    fold_count = len(members[0].backbones)
    validation = f"{fold_count} validation folds" if fold_count > 1 else "one validation hold-out"

    limitations = list_baseline_warnings(row.validation) + list_caveats(record, rows)
    if record.heads and not any(map(is_healthy_class, record.classes)):
        limitations.append(NO_HEALTHY_CLASS_LIMITATION)
    ood_detector_keys = [get_ood_detector_key(member.backbones[0]) for member in members]
    limitations += migrations.list_format1_limitations(run.directory, ood_detector_keys)
    if not row.winner:
        limitations.append(
            "This model was not the search's winner. If it was selected by its test score, that score is "
            "optimistic."
        )
    test_source = "has the same source as the training data"
    if record.settings.get("test_fold") is not None and (attribute := record.data_options.folds_by):
        test_source = f"is from one {attribute} that was left out of training"
    limitations.append(
        f"The test data {test_source}. Accuracy may be lower with other scanners and MRI sequences."
    )
    return ModelCard(
        model=model_name,
        row=row,
        data_fingerprint=record.data_fingerprint,
        images={
            label: {side: int(image_counts.get((label, side), 0)) for side in ("train", "test", "left_out")}
            for label in record.classes
        },
        split=f"The data was split by {get_sampling_unit(record)}, with {validation}.",
        members=[
            CardMember(
                name=member.name,
                head=member.settings.head,
                size=member.size,
                licences={str(network): get_license(network) for network in member.settings.networks},
                imported_weights=tuple(
                    CardWeights(source=network.source, sha256=network.sha256)
                    for network in member.settings.networks
                    if isinstance(network, ImportedWeights)
                ),
            )
            for member in members
        ],
        teacher=record.settings.get("teacher"),
        limits=limitations,
        versions=record.versions,
        monitoring=build_monitoring_reference(run, row),
    )


def write_card(model_directory: StoragePath, card: ModelCard) -> None:
    """Write card.json and card.md."""
    model_directory.write_json(CARD_FILE, card.model_dump(mode="json"))
    model_directory.write_bytes(CARD_MARKDOWN_FILE, render_card_markdown(model_directory, card).encode())


def read_stored_card(location: ModelLocation) -> ModelCard | None:
    """Read card.json, or return None if the model has none. Its limitations start with the row's warnings."""
    stored = migrations.read_format2_file(location.directory, CARD_FILE)
    if stored is None:
        return None
    content = json.loads(stored)

    def read_run_row() -> Row | None:
        if (run := find_source_run(location)) is None:
            return None
        return next(row for row in read_rows(run) if row.name == content["row"]["name"])

    card = ModelCard.model_validate(migrations.upgrade_model_card(content, read_run_row))
    limitations = dict.fromkeys(list_baseline_warnings(card.row.validation) + card.limits)
    return card.model_copy(update={"limits": list(limitations)})


def read_card(location: ModelLocation) -> ModelCard:
    """Read the model's stored card or, if it has none, build the card from its run."""
    if card := read_stored_card(location):
        return card
    if location.run is None:
        raise TumorboardError(
            f"The model directory {location.directory} has no card ({CARD_FILE}). Pass the name of its run "
            "instead, or promote that run."
        )
    rows = read_rows(location.run)
    return build_card(location.run, rows, rows[0], location.directory.read_json(MODEL_FILE)["name"])


def read_monitoring_reference(location: ModelLocation) -> tuple[str, MonitoringReference]:
    """Return the model's name and its reference, from its card or else from its run."""
    card = read_card(location)
    if card.monitoring:
        return card.model, card.monitoring
    if (run := find_source_run(location)) is None:
        raise TumorboardError(
            f"The card of {card.model} has no validation rates to compare with, and its run is unavailable. "
            "Restore the run to the storage, and pass the run's name or the alias."
        )
    return card.model, build_monitoring_reference(run, card.row)


def serialize_card(model_directory: StoragePath, card: ModelCard) -> dict[str, Any]:
    """Return `card` as JSON data, with the model's `decision_thresholds` and `explanations` scores."""
    scores = read_explanation_scores(model_directory)
    return card.model_dump(mode="json") | {
        "decision_thresholds": _read_decision_thresholds(model_directory),
        "explanations": scores and scores.model_dump(mode="json"),
    }


def render_card_markdown(model_directory: StoragePath, card: ModelCard) -> str:
    """Return `card` and the model's explanation scores as Markdown."""
    score_columns = score_tables.add_patient_columns(
        {"test": card.row.test, "validation": card.row.validation}
    )
    thresholds = _read_decision_thresholds(model_directory)
    return load_template("card.md").render(
        card=card,
        decision_rule=thresholds and describe_decision_thresholds(thresholds),
        score_columns=score_columns,
        score_tables=score_tables,
        subgroup_tables=subgroup_tables,
        explanation_scores=read_explanation_scores(model_directory),
    )


def _read_decision_thresholds(model_directory: StoragePath) -> dict[str, float] | None:
    content = model_directory.read_json(MODEL_FILE)
    return compute_decision_thresholds(content["classes"], content["fusion"]["class_weights"])
