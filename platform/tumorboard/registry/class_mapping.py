"""Maps a model's classes and another dataset's classes to the common classes that are scored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tumorboard.data.class_names import find_class_index
from tumorboard.errors import TumorboardError
from tumorboard.inference.outputs import EnsembleOutputs
from tumorboard.metrics.ground_truth import Predictions

CLASS_SEPARATOR = "+"  # a data class named "glioma+meningioma" stands for either of these model classes


@dataclass(frozen=True)
class ClassMapping:
    """The scored classes. Each is one model class, or the union of several."""

    scored_classes: list[str]
    model_to_scored: np.ndarray  # an index into `scored_classes` for each of the model's classes
    data_to_scored: np.ndarray  # an index into `scored_classes` for each of the data's classes

    @classmethod
    def from_classes(cls, data_classes: Sequence[str], model_classes: Sequence[str]) -> Self:
        """Match the classes by name. Raise TumorboardError for an unknown or an overlapping data class.

        A model class that the data lacks is still scored, so predicting it counts as an error.
        """
        data_unions = [_find_model_indices(name, model_classes) for name in data_classes]
        model_unions = [
            next((union for union in data_unions if index in union), (index,))
            for index in range(len(model_classes))
        ]
        for name, union in zip(data_classes, data_unions, strict=True):
            if any(model_unions[index] != union for index in union):
                raise TumorboardError(
                    f"{name} shares one of the model's classes with another class of the data. "
                    "Change data.classes so that each class of the model occurs once."
                )
        scored_unions = list(dict.fromkeys(model_unions))
        return cls(
            [CLASS_SEPARATOR.join(model_classes[index] for index in union) for union in scored_unions],
            np.array([scored_unions.index(union) for union in model_unions]),
            np.array([scored_unions.index(union) for union in data_unions]),
        )

    def merge_outputs(self, outputs: EnsembleOutputs) -> EnsembleOutputs:
        """Convert `outputs` from the model's classes to the scored classes, by summing probabilities."""
        merge_matrix = np.eye(len(self.scored_classes))[self.model_to_scored]
        probabilities, decisions = outputs.predictions
        return replace(
            outputs,
            predictions=Predictions(probabilities @ merge_matrix, self.model_to_scored[decisions]),
            prediction_sets=outputs.prediction_sets @ merge_matrix > 0,
        )

    def group_model_classes(self, model_classes: Sequence[str]) -> dict[str, list[str]]:
        """Return the model's classes that count as each scored class."""
        return {
            name: np.array(model_classes)[self.model_to_scored == index].tolist()
            for index, name in enumerate(self.scored_classes)
        }


def _find_model_indices(data_class: str, model_classes: Sequence[str]) -> tuple[int, ...]:
    """Return the sorted indices of the model classes that `data_class` stands for."""
    for names in ([data_class], data_class.split(CLASS_SEPARATOR)):  # a model class may contain the separator
        with suppress(TumorboardError):
            return tuple(sorted({find_class_index(name, model_classes) for name in names}))
    raise TumorboardError(
        f"The class {data_class} matches none of the model's: {', '.join(model_classes)}. Map it with "
        f"--set data.classes.{data_class}=CLASS; A{CLASS_SEPARATOR}B stands for either, and null drops it."
    )
