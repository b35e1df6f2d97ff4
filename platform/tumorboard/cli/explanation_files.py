"""Selects the images that the `explain` command reads, and writes their explanations to files."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tumorboard.data.case_reader import find_cases
from tumorboard.data.cases import Case, CaseSlice
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.explain.explainer import ExplanationOptions
    from tumorboard.explain.explanation import Explanation
    from tumorboard.explain.shapley import Shap
    from tumorboard.inference.model_directory import ModelInfo
    from tumorboard.runs.loaded_model import Model


class InputImage(NamedTuple):
    """One image to explain."""

    case: Case
    case_slice: CaseSlice
    output_stem: Path  # Relative to the output directory.


def find_input_images(
    sources: Sequence[str],
    slice_number: int | None,
    workspace: Workspace,
    info: ModelInfo,
    errors: list[str],
) -> list[InputImage]:
    """List the images in `sources`. Output stems mirror the tree below their common directory.

    `errors` receives a message for each unreadable file.
    """
    source_paths = [_make_absolute(workspace.materialize_source(source)) for source in sources]
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in source_paths])
    cases: list[Case] = []
    for source in sources:
        try:
            cases += find_cases(
                source, workspace, info.series, by_study=False, errors=errors, layout=info.sequences
            )
        except TumorboardError as error:
            errors.append(str(error))
    slices_by_path = {
        _make_absolute(path): (case, case_slice, frame)
        for case in cases
        for case_slice, frame in _select_slices(case, slice_number)
        if isinstance(path := case_slice.stored_slice.source, Path)
    }
    stem_counts = Counter(path.with_suffix("") for path in slices_by_path)
    input_images = []
    for path, (case, case_slice, frame) in slices_by_path.items():
        # Files such as a.png and a.jpg keep their suffixes, so that their outputs do not collide.
        stem = path.stem if stem_counts[path.with_suffix("")] == 1 else path.name
        if frame is not None:
            stem += f".{frame}"
        input_images.append(InputImage(case, case_slice, path.parent.relative_to(root) / stem))
    return input_images


def write_explanations(
    model: Model,
    input_images: Sequence[InputImage],
    methods: Sequence[str],
    options: ExplanationOptions,
    output_directory: Path,
    errors: list[str],
) -> None:
    """Write an overlay (`.png`) and a map (`.npy`) for each image and method, and print the overlay's path.

    Methods that explain the fusion with SHAP write `.json` instead of a map and, for several images, a
    summary plot. Without `methods`, use the model's default method. `errors` receives a message for each
    unreadable image.
    """
    printed_notes: set[str] = set()
    fusion_shap_by_method: defaultdict[str, list[Shap]] = defaultdict(list)
    for input_image in input_images:
        try:
            image = input_image.case_slice.decode_image()
        except TumorboardError as error:
            errors.append(str(error))
            continue
        for explanation in model.explainer.explain(image, methods or [""], options):
            overlay_path = output_directory / f"{input_image.output_stem}.{explanation.method}.png"
            write_explanation_files(explanation, overlay_path)
            if explanation.shap and explanation.signed is None:
                fusion_shap_by_method[explanation.method].append(explanation.shap)
            for note in explanation.notes:
                if note not in printed_notes:
                    printed_notes.add(note)
                    print(f"  {note}", file=sys.stderr)
    if len(input_images) > 1:
        for method, shap_results in fusion_shap_by_method.items():
            from tumorboard.explain.figures import plot_shap_summary

            summary_path = output_directory / f"{method}-summary.png"
            summary_path.write_bytes(plot_shap_summary(shap_results))
            print(summary_path)


def _select_slices(case: Case, slice_number: int | None) -> list[tuple[CaseSlice, int | None]]:
    """Return each slice of `case` to explain and, in a volume, its frame.

    A volume requires `slice_number`. For a series of files, `None` selects all of them.
    """
    if case.stack and len(case.slices) > 1:
        if slice_number is None:
            raise TumorboardError(
                f"{case.name}: choose a --slice from 0 to {case.stack.metadata.frame_count - 1}."
            )
        return [(case.get_slice(slice_number), slice_number)]
    volume_sources = {case_slice.source for case_slice in case.slices if case_slice.frame}
    selected_slices = [
        case_slice
        for case_slice in case.slices
        if len(case.slices) == 1 or slice_number in (None, case_slice.slice_number)
    ]
    if not selected_slices or (volume_sources and slice_number is None):
        max_slice_number = max(case_slice.slice_number for case_slice in case.slices)
        raise TumorboardError(f"{case.name}: choose a --slice from 0 to {max_slice_number}.")
    return [
        (case_slice, case_slice.frame if case_slice.source in volume_sources else None)
        for case_slice in selected_slices
    ]


def write_explanation_files(explanation: Explanation, overlay_path: Path) -> None:
    """Write the overlay to `overlay_path` with the map or the SHAP values beside it, and print the path."""
    overlay_path.parent.mkdir(parents=True, exist_ok=True)
    overlay_path.write_bytes(explanation.overlay_png())
    if map_npy := explanation.encode_map_npy():
        overlay_path.with_suffix(".npy").write_bytes(map_npy)
    elif shap := explanation.shap:
        overlay_path.with_suffix(".json").write_text(shap.model_dump_json(indent=1), "utf-8")
    print(f"{overlay_path}  {explanation.target}")


def _make_absolute(path: Path) -> Path:
    """Normalize `path` without following symbolic links, which `Path.resolve` would do."""
    return Path(os.path.abspath(path))  # noqa: PTH100
