"""Explains the prediction of a whole study: its slices and sequences in order, and maps of the top slices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tumorboard.data.cases import Case, CaseSlice, preprocess_cases
from tumorboard.data.studies import select_slice_indices
from tumorboard.errors import TumorboardError
from tumorboard.explain.explainer import Explainer, ExplanationOptions
from tumorboard.explain.explanation import Explanation, overlay_heatmap
from tumorboard.explain.study_evidence import SequenceEvidence, SliceEvidence
from tumorboard.explain.study_ranking import (
    compute_slice_evidence,
    compute_study_log_odds,
    remove_sequence,
)
from tumorboard.inference.ensemble import Ensemble
from tumorboard.inference.outputs import MemberOutputs
from tumorboard.inference.predictions import Prediction, StudyPrediction

MAX_OVERVIEW_MAPS = 4
FUSION_METHODS = ("member-shap", "feature-shap")
COLOR_CHANNEL_NAMES = ("red", "green", "blue")


@dataclass(frozen=True)
class StudyExplanation:
    """The evidence for `target` in one study. Each list starts with the strongest evidence."""

    prediction: Prediction  # of the whole study
    target: str
    ranked_slices: list[SliceEvidence]  # those that the prediction reads
    ranked_sequences: list[SequenceEvidence]  # empty for a model that reads one channel
    maps: list[Explanation]  # for each top slice, one for each method; FUSION_METHODS only for the first

    def overview_png(self) -> bytes:
        """Return a PNG of the top slices' heatmaps above charts of the evidence by slice and sequence."""
        from tumorboard.explain.figures import plot_study_overview  # matplotlib is slow to import

        heatmaps = [explanation for explanation in self.maps if not explanation.is_chart]
        overlays = [
            (explanation.prediction.slice, overlay_heatmap(explanation.image, heatmap))
            for explanation in heatmaps
            if explanation.method == heatmaps[0].method and (heatmap := explanation.map) is not None
        ]
        return plot_study_overview(
            overlays[:MAX_OVERVIEW_MAPS], self.ranked_slices, self.ranked_sequences, self.target
        )


@dataclass(frozen=True)
class RankedStudy:
    """A study's prediction, and the slices that it reads with their evidence, the strongest first."""

    prediction: Prediction
    ranking: list[tuple[CaseSlice, float]]
    images: np.ndarray  # preprocessed, in anatomical order
    outputs: MemberOutputs  # for `images`
    options: ExplanationOptions  # with the target and the study, to explain one of its slices


def rank_study(ensemble: Ensemble, case: Case, options: ExplanationOptions) -> RankedStudy:
    """Predict `case`, and rank its slices by their evidence for the target of `options`."""
    _check_study(ensemble, case)
    indices = select_slice_indices(len(case.slices), ensemble.info.max_slices or len(case.slices))
    case = replace(case, slices=[case.slices[index] for index in indices], covariates=options.covariates)
    images = np.stack(preprocess_cases([case], ensemble.preprocessor))
    outputs = _run_members(ensemble, images, options)
    (result,) = ensemble.iter_results(outputs, [case])
    assert isinstance(result, StudyPrediction) and result.study
    target = result.study.label if options.target is None else options.target
    evidence = compute_slice_evidence(ensemble.fusion, outputs, ensemble.info.classes.index(target))
    ranking = [(case.slices[index], float(evidence[index])) for index in np.argsort(-evidence, stable=True)]
    pooled = outputs.select_members(ensemble.fusion.members).pool_slices(np.zeros(len(images)))
    options = replace(options, target=target, case=case, study_probabilities=pooled.probabilities)
    return RankedStudy(result.study, ranking, images, outputs, options)


def explain_study(
    explainer: Explainer,
    case: Case,
    methods: Sequence[str | None],
    options: ExplanationOptions,
    top_count: int,
) -> StudyExplanation:
    """Predict and explain `case`, and map its `top_count` slices with each of `methods`."""
    method_names = explainer.resolve_methods(methods, options)
    if top_count < 0:
        raise TumorboardError(f"top must be at least 0, but is {top_count}.")
    study = rank_study(explainer.ensemble, case, options)
    assert study.options.target is not None
    maps: list[Explanation] = []
    for item, _ in study.ranking[:top_count]:
        if method_names:
            maps += explainer.explain(
                item.decode_image(), method_names, study.options, item.name, item.slice_number
            )
        method_names = [name for name in method_names if name not in FUSION_METHODS]  # equal for all slices
    return StudyExplanation(
        prediction=study.prediction,
        target=study.options.target,
        ranked_slices=[
            SliceEvidence(slice=item.slice_number, path=item.name, evidence=value)
            for item, value in study.ranking
        ],
        ranked_sequences=_rank_sequences(explainer.ensemble, study, study.options.target),
        maps=maps,
    )


def _rank_sequences(ensemble: Ensemble, study: RankedStudy, target: str) -> list[SequenceEvidence]:
    fusion, target_index = ensemble.fusion, ensemble.info.classes.index(target)
    names = _list_sequence_names(ensemble)
    log_odds = compute_study_log_odds(fusion, study.outputs, target_index)
    sequences = []
    for channel, name in enumerate(names):
        outputs = _run_members(ensemble, remove_sequence(study.images, channel, names), study.options)
        reduced_log_odds = compute_study_log_odds(fusion, outputs, target_index)
        sequences.append(SequenceEvidence(name=name, evidence=log_odds - reduced_log_odds))
    return sorted(sequences, key=lambda sequence: -sequence.evidence)


def _run_members(ensemble: Ensemble, images: np.ndarray, options: ExplanationOptions) -> MemberOutputs:
    if options.cancel_event and options.cancel_event.is_set():
        raise TumorboardError("The explanation was cancelled.")
    codes = np.tile(ensemble.encode_covariates(options.covariates), (len(images), 1))
    return replace(ensemble.member_runner(images, np.arange(len(images))), covariate_codes=codes)


def _check_study(ensemble: Ensemble, case: Case) -> None:
    name = case.name or "The input"
    if not ensemble.fusion.study_rule:
        raise TumorboardError(
            "The model was trained on labels of single slices, so it has no prediction of a whole study. "
            "Explain one slice instead."
        )
    if len(case.slices) == 1:
        raise TumorboardError(f"{name} has one slice, so it is not a study. Explain it as an image instead.")
    if not case.is_complete:
        raise TumorboardError(f"{name} has an unreadable file, so the study has no prediction to explain.")


def _list_sequence_names(ensemble: Ensemble) -> Sequence[str]:
    """Return a name for each channel that has its own content."""
    layout = ensemble.info.sequences
    if layout.is_stacked:
        return layout.channel_names[: len(layout.names)]
    return COLOR_CHANNEL_NAMES if ensemble.info.channels > 1 else ()
