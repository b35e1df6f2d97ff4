"""The MLflow loader module of an exported model. Research software, not a medical device."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tumorboard.errors import TumorboardError, format_list
from tumorboard.export.standalone_predict import ExportedModel

INPUT_TYPES = {"path": "string", "image": "binary"}  # MLflow's type of each column; a row sets one of them
NULLABLE_OUTPUTS = ("path", "slice")


def get_output_types(classes: Sequence[str]) -> dict[str, str]:
    """Return MLflow's type of each output column."""
    probability_types = {f"probabilities.{name}": "double" for name in classes}
    return {"input": "long", "path": "string", "slice": "long", "label": "string"} | probability_types


class PyfuncModel:
    """Applies an exported model to the rows of a table."""

    def __init__(self, directory: Path) -> None:
        self._model = ExportedModel(directory)

    def predict(self, model_input: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each prediction. Its `input` is the position of its row in `model_input`.

        Raises:
            TumorboardError: Some inputs are unreadable. The message names all of them.
        """
        rows, errors = [], list[str]()
        for index, row in enumerate(model_input.to_dict("records")):
            row_errors: list[str] = []
            try:
                rows += [{"input": index} | output for output in self._predict_row(row, row_errors)]
            except (TumorboardError, OSError) as error:
                row_errors.append(str(error))
            errors += [f"row {index}: {error}" for error in row_errors]
        if errors:
            raise TumorboardError(f"Some inputs cannot be read:{format_list(errors)}")
        columns = list(get_output_types(self._model.settings["classes"]))
        table = pd.DataFrame(rows, columns=columns).astype({"slice": "Int64"})
        # MLflow's server writes None as null, but cannot serialize the missing values of pandas.
        for name in NULLABLE_OUTPUTS:
            table[name] = table[name].astype(object).where(table[name].notna(), None)
        return table

    def _predict_row(self, row: dict[Any, Any], errors: list[str]) -> Iterator[dict[str, Any]]:
        sources = [row[name] for name in INPUT_TYPES if isinstance(row.get(name), str | bytes) and row[name]]
        if len(sources) != 1:
            raise TumorboardError("Set either the column `path`, or the column `image` to a file's content.")
        for prediction in self._model.predict_source(sources[0], errors):
            probabilities = prediction.pop("probabilities")
            yield prediction | {f"probabilities.{name}": value for name, value in probabilities.items()}


def _load_pyfunc(data_path: str) -> PyfuncModel:
    """Load the model. MLflow calls this function by its name."""
    return PyfuncModel(Path(data_path))
