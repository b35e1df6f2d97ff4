"""Classifies scans with the ONNX model in this directory. Research software, not a medical device.

Usage: python predict.py PATH...

A path is an image, a volume, or a directory or zip of them. Each output line is a JSON object with `path`,
`label` and `probabilities`. A slice of a volume or series also has `slice`.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tumorboard.data.case_reader import find_cases
from tumorboard.data.cases import Case, preprocess_readable_cases
from tumorboard.data.preprocessing import Preprocessor, resize_image
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.studies import select_slice_indices
from tumorboard.errors import TumorboardError

GRAPH_FILE = "model.onnx"
SETTINGS_FILE = "settings.json"
INPUT_PREFIX = "pixels_"  # followed by the side length


def run_graph(
    session: onnxruntime.InferenceSession, images: Sequence[np.ndarray] | np.ndarray
) -> dict[str, np.ndarray]:
    """Return each output by name, with a row for each of the preprocessed `images`."""
    sizes = {item.name: item.shape[1] for item in session.get_inputs()}
    rows = [
        session.run(None, {name: resize_image(image, size)[None] for name, size in sizes.items()})
        for image in images
    ]
    columns = map(np.concatenate, zip(*rows, strict=True))
    return dict(zip((item.name for item in session.get_outputs()), columns, strict=True))


class ExportedModel:
    """The graph and the settings in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.settings = json.loads((directory / SETTINGS_FILE).read_bytes())
        self.preprocessor = Preprocessor(**self.settings["preprocessor"])
        self.session = onnxruntime.InferenceSession(
            directory / GRAPH_FILE, providers=["CPUExecutionProvider"]
        )

    def predict_source(self, source: str | bytes, errors: list[str]) -> Iterator[dict[str, Any]]:
        """Yield the predictions for a path or a file's content. `errors` receives each unreadable file."""
        by_study = bool(self.settings["study_rule"])
        with Workspace() as workspace:
            series, layout = self.settings["series"], SequenceLayout(**self.settings["sequences"])
            for case in find_cases(source, workspace, series, by_study, errors=errors, layout=layout):
                readable_cases, images = preprocess_readable_cases([case], self.preprocessor, errors)
                if readable_cases:
                    yield from self._predict_case(readable_cases[0], run_graph(self.session, images))

    def _predict_case(self, case: Case, outputs: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
        if len(case.slices) == 1:
            yield self._format_prediction(outputs["label"][0], outputs["probabilities"][0], path=case.name)
            return
        for item, label, probabilities in zip(
            case.slices, outputs["label"], outputs["probabilities"], strict=True
        ):
            yield self._format_prediction(label, probabilities, path=item.name, slice=item.slice_number)
        if self.settings["study_rule"] and case.is_complete:
            from tumorboard.fusion.study_rule import StudyRule  # imports SciPy

            indices = select_slice_indices(len(case.slices), self.settings["max_slices"] or len(case.slices))
            rule = StudyRule(**self.settings["study_rule"])
            probabilities = rule(outputs["fold_probabilities"][indices]).mean(0)
            label = (probabilities * np.array(self.settings["class_weights"] or 1)).argmax()
            yield self._format_prediction(label, probabilities, path=case.name)

    def _format_prediction(self, label: int, probabilities: np.ndarray, **location: Any) -> dict[str, Any]:
        classes = self.settings["classes"]
        return location | {
            "label": classes[label],
            "probabilities": dict(zip(classes, probabilities.tolist(), strict=True)),
        }


def main() -> None:
    """Predict every path. Unreadable files are named at the end, and give the exit status 1."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", metavar="PATH", nargs="+")
    paths = parser.parse_args().paths
    model = ExportedModel(Path(__file__).resolve().parent)
    errors: list[str] = []
    for path in paths:
        try:
            for prediction in model.predict_source(path, errors):
                print(json.dumps(prediction))
        except (TumorboardError, OSError) as error:
            errors.append(str(error))
    if errors:
        sys.exit("\n".join(f"Error: {error}" for error in errors))


if __name__ == "__main__":
    main()
