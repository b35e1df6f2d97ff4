"""The methods member-shap and feature-shap, which attribute the fusion's output to its inputs."""

import numpy as np

from tumorboard.errors import TumorboardError
from tumorboard.explain.protocol import Attribution, AttributionRequest
from tumorboard.explain.shapley import Shap, compute_fusion_shapley_values, get_member_players

MAX_FEATURES = 120


def compute_member_shap(request: AttributionRequest) -> Attribution:
    """Compute each member's contribution to the target's probability."""
    target_probabilities = _get_probabilities(request).mean((0, 1))[:, request.target_index]
    inputs = dict(zip(request.ensemble.fusion.members, target_probabilities, strict=True))
    return _attribute_to_players(request, get_member_players(request.member_probabilities), inputs)


def compute_feature_shap(request: AttributionRequest) -> Attribution:
    """Compute the contribution of each member's probability of each class to the target's probability."""
    ensemble = request.ensemble
    probabilities = _get_probabilities(request).mean((0, 1))
    if probabilities.size > MAX_FEATURES:
        raise TumorboardError(
            f"feature-shap supports at most {MAX_FEATURES} inputs (members times classes), but this fusion "
            f"has {probabilities.size}. Use member-shap."
        )
    names = [f"{member}: {label}" for member in ensemble.fusion.members for label in ensemble.info.classes]
    players = np.arange(probabilities.size).reshape(probabilities.shape)
    return _attribute_to_players(request, players, dict(zip(names, probabilities.flat, strict=True)))


def _get_probabilities(request: AttributionRequest) -> np.ndarray:
    """Return [slice, fold, member, class], for the request's study or else for its image alone."""
    study_probabilities = request.study_probabilities
    return request.member_probabilities[None] if study_probabilities is None else study_probabilities


def _attribute_to_players(
    request: AttributionRequest, players: np.ndarray, inputs: dict[str, float]
) -> Attribution:
    """Compute the Shapley values of `players`. `inputs` has each player's name and probability, in order."""
    fusion, codes = request.ensemble.fusion, request.covariate_codes
    background = request.reference.stack_probabilities(fusion.members)
    probabilities, target_index = _get_probabilities(request), request.target_index
    base, values = compute_fusion_shapley_values(
        fusion, probabilities, background, target_index, players, request.seed, codes
    )
    slice_codes = None if codes is None else np.tile(codes, (len(probabilities), 1))
    (output,) = fusion.fuse_folds(probabilities, fusion.members, np.zeros(len(probabilities)), slice_codes)
    notes = ["The waterfall explains the prediction of the whole study."] if len(probabilities) > 1 else []
    for covariate, code in zip(request.ensemble.covariates, () if codes is None else codes, strict=True):
        background_codes = np.array(covariate.background)
        inputs[f"covariate {covariate.name}"] = (
            0.5 + np.nan_to_num(np.sign(code - background_codes)).mean() / 2
        )
        if np.isnan(code):
            notes.append(f"The covariate {covariate.name} was not given.")
    shap = Shap(
        base=base, output=output[target_index], values=dict(zip(inputs, values, strict=True)), inputs=inputs
    )
    return Attribution(None, notes, shap=shap)
