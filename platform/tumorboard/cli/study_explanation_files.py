"""Writes the files of the `explain` command for whole studies."""

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tumorboard.cli.explanation_files import write_explanation_files
from tumorboard.data.cases import Case
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.explain.explainer import ExplanationOptions
    from tumorboard.explain.study_explainer import StudyExplanation
    from tumorboard.runs.loaded_model import Model


def find_input_studies(
    model: Model, sources: Sequence[str], workspace: Workspace, errors: list[str]
) -> tuple[list[Case], list[str]]:
    """Return the cases of those `sources` that contain a study, and the sources that have only single images.

    `errors` receives a message for each unreadable file of the former.
    """
    studies, image_sources = [], []
    for source in sources:
        source_errors: list[str] = []
        cases = list(model.iter_cases([source], workspace, errors=source_errors))
        if cases and all(len(case.slices) == 1 for case in cases):
            image_sources.append(source)
        else:
            studies += cases
            errors += source_errors
    return studies, image_sources


def write_study_explanations(
    model: Model,
    studies: Sequence[Case],
    methods: Sequence[str],
    options: ExplanationOptions,
    top_count: int,
    output_directory: Path,
    errors: list[str],
) -> None:
    """Write each study's overview, its rankings and the files of its `top_count` slices, and print the paths.

    `errors` receives a message for each study that can't be explained.
    """
    from tumorboard.explain.study_explainer import explain_study

    model.explainer.resolve_methods(methods or [""], options)  # reports a bad option once
    # A study of several files may be named by a pattern such as `p1_*`.
    paths = [Path(os.path.abspath(case.name or "").rstrip("*_-")) for case in studies]  # noqa: PTH100
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    stems = [path.relative_to(root).as_posix() for path in paths]
    notes: dict[str, None] = {}
    for case, stem in zip(studies, _number_repeats(stems), strict=True):
        try:
            explanation = explain_study(model.explainer, case, methods or [""], options, top_count)
        except TumorboardError as error:
            errors.append(str(error))
            continue
        _write_overview(explanation, output_directory / stem)
        names = _number_repeats(
            [f"{stem}.{item.prediction.slice}.{item.method}" for item in explanation.maps]
        )
        for item, name in zip(explanation.maps, names, strict=True):
            write_explanation_files(item, output_directory / f"{name}.png")
            notes |= dict.fromkeys(item.notes)
    for note in notes:
        print(f"  {note}", file=sys.stderr)


def _write_overview(explanation: StudyExplanation, stem: Path) -> None:
    content = {
        "prediction": explanation.prediction.model_dump(),
        "target": explanation.target,
        "ranked_slices": [item.model_dump() for item in explanation.ranked_slices],
        "ranked_sequences": [item.model_dump() for item in explanation.ranked_sequences],
    }
    path = Path(f"{stem}.study.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(explanation.overview_png())
    path.with_suffix(".json").write_text(json.dumps(content, indent=1), "utf-8")
    print(f"{path}  {explanation.target}")


def _number_repeats(names: Sequence[str]) -> list[str]:
    """Append `-2`, `-3` and so on to the later occurrences of each name."""
    counts = Counter[str]()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name}-{counts[name]}")
    return unique_names
