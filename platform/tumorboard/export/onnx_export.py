"""Writes the directory of `tumorboard export --format onnx`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tumorboard.errors import TumorboardError
from tumorboard.export.source_copy import copy_script
from tumorboard.inference import MODEL_FILE
from tumorboard.registry.model_reference import ModelReference
from tumorboard.reports.model_card import (
    CARD_MARKDOWN_FILE,
    build_card,
    read_stored_card,
    render_card_markdown,
)
from tumorboard.runs.leaderboard import read_rows
from tumorboard.runs.run import ModelLocation

if TYPE_CHECKING:
    from tumorboard.inference.model_directory import ModelInfo


def write_onnx_model(model: ModelReference, directory: Path) -> None:
    """Write `model`, and the script that runs it, to the empty `directory`."""
    write_model_files(model, directory)
    copy_script(directory)


def write_model_files(model: ModelReference, directory: Path) -> ModelInfo:
    """Write the graph, the settings and the card of `model` to `directory`."""
    with model.open_directory() as location:
        info = _write_graph(location, directory)
        _write_card(model, location, directory)
    return info


def _write_graph(location: ModelLocation, directory: Path) -> ModelInfo:
    # These import torch and ONNX Runtime, so they follow the checks.
    from tumorboard.export.ensemble_graph import write_ensemble_graph
    from tumorboard.export.standalone_predict import GRAPH_FILE, SETTINGS_FILE
    from tumorboard.inference.model_directory import load_verified_members, read_model

    info, fusion = read_model(location.directory)
    if fusion.covariate_model:
        names = ", ".join(covariate.name for covariate in fusion.covariate_model.covariates)
        raise TumorboardError(
            f"The row {info.row} reads the covariates {names}, which an exported model can't take. Export "
            "another row as RUN/ROW."
        )
    members = load_verified_members(location.directory, fusion.members)
    if names := ", ".join(member.name for member in members if member.metadata.settings.pools_slices):
        raise TumorboardError(
            f"The row {info.row} pools a study's slices with the attention of {names}, which an exported "
            "model can't do. Export another row as RUN/ROW."
        )
    write_ensemble_graph(directory / GRAPH_FILE, info, fusion, members)
    settings = {
        "model": info.name,
        "classes": info.classes,
        "members": fusion.members,
        "preprocessor": info.preprocessor._asdict(),
        "series": info.series,
        # An export has no review flags, so it could not report a missing sequence.
        "sequences": info.sequences.model_copy(update={"accepted_missing": ()}).model_dump(mode="json"),
        "max_slices": info.max_slices,
        "class_weights": fusion.class_weights,
        "study_rule": fusion.study_rule and asdict(fusion.study_rule),
    }
    (directory / SETTINGS_FILE).write_text(json.dumps(settings, indent=1) + "\n")
    return info


def _write_card(model: ModelReference, location: ModelLocation, directory: Path) -> None:
    """Write the model card, which names the weights' licenses, if the model or its run provides one."""
    card = read_stored_card(location)
    if card is None and model.run and model.row:
        model_name = location.directory.read_json(MODEL_FILE)["name"]
        card = build_card(model.run, read_rows(model.run), model.row, model_name)
    if card:
        (directory / CARD_MARKDOWN_FILE).write_text(render_card_markdown(location.directory, card), "utf-8")
