"""The ensemble behind every prediction: the command line, the Python API, Serve and the explanations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tumorboard.data.cases import Case
from tumorboard.data.covariates import Covariate, CovariateValues
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.studies import select_slice_indices
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.fusion.decision_thresholds import compute_decision_thresholds
from tumorboard.fusion.protocol import Fusion
from tumorboard.inference.member_runner import MemberRunner
from tumorboard.inference.model_directory import (
    ModelInfo,
    load_verified_members,
    read_model,
    translate_read_errors,
)
from tumorboard.inference.outputs import EnsembleOutputs, MemberOutputs, fuse_outputs
from tumorboard.inference.predictions import Prediction, PredictionResult, StudyPrediction
from tumorboard.inference.review_rule import compute_entropy
from tumorboard.storage.path import StoragePath


@dataclass(frozen=True)
class Ensemble:
    """A loaded model directory: its members, their fusion and the review rule in `info`."""

    info: ModelInfo
    fusion: Fusion
    member_runner: MemberRunner
    directory: StoragePath

    @classmethod
    def load(cls, directory: StoragePath, cache: StoragePath | None = None) -> Ensemble:
        """Load the model in `directory`. `cache` stores compiled backbones, and only saves time."""
        info, fusion = read_model(directory)
        members = load_verified_members(directory, fusion.members)
        with translate_read_errors(directory):
            member_runner = MemberRunner(members, info.channels, cache)
        return cls(info, fusion, member_runner, directory)

    @property
    def preprocessor(self) -> Preprocessor:
        """The preprocessing that the members were trained with."""
        return self.info.preprocessor

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        """The covariates that the fusion reads."""
        return self.fusion.covariates

    def encode_covariates(self, values: CovariateValues) -> np.ndarray:
        """Return the codes [covariate] of `values`. Raise TumorboardError for an unknown name or value.

        Every model of a run accepts the run's covariates, so a client need not know which row is the winner.
        """
        for name in values:
            if name not in (names := self.info.data_options.covariates):
                suggestion = suggest_closest_name(name, names) or "It was trained without any."
                raise TumorboardError(f"{name} is not a covariate of the model. {suggestion}")
        return np.array([covariate.encode_value(values.get(covariate.name)) for covariate in self.covariates])

    def predict_probabilities(
        self, images: np.ndarray, covariate_codes: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the fused [image, class] probabilities of preprocessed `images`, which share their codes."""
        member_outputs = self.member_runner(images, np.arange(len(images)))
        return self.fusion.fuse_members(
            member_outputs.probabilities, member_outputs.members, covariate_codes
        ).mean(1)

    def iter_results(
        self, member_outputs: MemberOutputs, cases: Sequence[Case]
    ) -> Iterator[PredictionResult]:
        """Yield a result for each case. `member_outputs` has a row for each slice of each case, in order."""
        paths = [
            case_slice.name if len(case.slices) > 1 else case.name
            for case in cases
            for case_slice in case.slices
        ]
        case_codes = [self.encode_covariates(case.covariates) for case in cases]
        codes = np.repeat(case_codes, [len(case.slices) for case in cases], axis=0)
        member_outputs = replace(member_outputs, covariate_codes=codes)
        slice_cases = [case for case in cases for _ in case.slices]
        predictions = list(
            map(add_sequences, self.build_predictions(member_outputs, paths), slice_cases, strict=False)
        )
        start = 0
        for case in cases:
            stop = start + len(case.slices)
            if len(case.slices) > 1:
                case_outputs = member_outputs.select_images(np.arange(start, stop))
                yield self._build_study_prediction(case_outputs, predictions[start:stop], case)
            else:
                yield self.flag_single_slice(predictions[start])
            start = stop

    def flag_single_slice(self, prediction: Prediction) -> Prediction:
        """Flag the `prediction` of an input that has one slice, if the model was validated on studies."""
        if not self.fusion.study_rule:
            return prediction
        reasons = [*prediction.review_reasons, "single_slice"]
        return prediction.model_copy(update={"needs_review": True, "review_reasons": reasons})

    def build_predictions(
        self, member_outputs: MemberOutputs, paths: list[str | None], study_ids: np.ndarray | None = None
    ) -> list[Prediction]:
        """Fuse `member_outputs` into a prediction for each image or, given `study_ids`, for each study.

        `paths` has one entry for each returned prediction.
        """
        outputs = fuse_outputs(self.fusion, self.info, member_outputs, study_ids)
        return [self._build_prediction(path, outputs, case_index) for case_index, path in enumerate(paths)]

    def _build_study_prediction(
        self, member_outputs: MemberOutputs, slice_predictions: list[Prediction], case: Case
    ) -> StudyPrediction:
        """Keep the prediction of every slice. The study rule reads at most `max_slices`, as in training."""
        slices = [
            prediction.model_copy(update={"slice": case_slice.slice_number})
            for prediction, case_slice in zip(slice_predictions, case.slices, strict=True)
        ]
        study = None
        if self.fusion.study_rule:
            indices = select_slice_indices(len(slices), self.info.max_slices or len(slices))
            study_ids = np.zeros(len(indices))
            (study,) = self.build_predictions(member_outputs.select_images(indices), [case.name], study_ids)
        return StudyPrediction(path=case.name, study=study and add_sequences(study, case), slices=slices)

    def _build_prediction(self, path: str | None, outputs: EnsembleOutputs, case_index: int) -> Prediction:
        classes = self.info.classes
        probabilities = outputs.predictions.probabilities[case_index]
        ood_score = outputs.ood_scores[case_index]
        is_in_set = outputs.prediction_sets[case_index]
        reasons = [reason for reason, applies in outputs.review_reasons.items() if applies[case_index]]
        return Prediction(
            path=path,
            model=self.info.name,
            label=classes[outputs.predictions.decisions[case_index]],
            probabilities=dict(zip(classes, probabilities.tolist(), strict=True)),
            decision_thresholds=compute_decision_thresholds(classes, self.fusion.class_weights),
            entropy=float(compute_entropy(probabilities)),
            disagreement=outputs.disagreement[case_index],
            unfamiliarity=None if np.isnan(ood_score) else ood_score,
            prediction_set=[classes[index] for index in np.argsort(-probabilities) if is_in_set[index]],
            needs_review=bool(reasons),
            review_reasons=reasons,
        )


def add_sequences(prediction: Prediction, case: Case) -> Prediction:
    """Return `prediction` with the sequences of `case`, flagged if one is missing or is in another plane."""
    if not (case.sequences or case.is_other_plane):
        return prediction
    reasons = list(prediction.review_reasons)
    reasons += ["missing_sequences"] * bool(case.missing_sequences) + ["other_plane"] * case.is_other_plane
    return prediction.model_copy(
        update={
            "sequences": list(case.sequences),
            "missing_sequences": list(case.missing_sequences),
            "needs_review": bool(reasons),
            "review_reasons": reasons,
        }
    )
