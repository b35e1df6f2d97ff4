"""The contract of every method in METHODS."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.explain.squares import IMAGE_SIZE, SQUARE_CORNER, SQUARE_IMAGE, SQUARE_PNG, SQUARE_SIZE
from tumorboard.explain.explainer import ExplanationOptions
from tumorboard.explain.methods import METHODS

SCORED_METHODS = [name for name, method in METHODS.items() if method.is_scored]


def is_peak_on_square(heatmap, margin=10):
    peak = np.unravel_index(heatmap.argmax(), heatmap.shape)
    return all(
        start - margin <= coordinate < start + SQUARE_SIZE + margin
        for coordinate, start in zip(peak, SQUARE_CORNER, strict=True)
    )


def shuffle_weights(model):
    torch.manual_seed(0)
    for member in model.ensemble.member_runner.members:
        backbones = [state.backbone for state in member.backbones.values()]
        for weight in nn.ModuleList([*backbones, *member.heads]).parameters():
            permutation = torch.randperm(weight.numel()).to(weight.device)
            weight.data = weight.data.flatten()[permutation].reshape(weight.shape)


@pytest.mark.parametrize("members", [["resnet"], ["vit"], ["knn"], ["resnet", "vit", "knn"]], ids="+".join)
def test_every_method_finds_the_square(create_model, members):
    explainer = create_model(members).explainer
    explanations = explainer.explain(SQUARE_IMAGE, SCORED_METHODS, ExplanationOptions(target="square"))
    assert [result.method for result in explanations if not is_peak_on_square(result.map)] == []


@pytest.mark.parametrize("fusion", ["majority-vote", "logistic", "lightgbm"])
def test_every_method_supports_every_kind_of_fusion(create_model, fusion):
    explainer = create_model(fusion=fusion).explainer
    for explanation in explainer.explain(SQUARE_IMAGE, list(METHODS), ExplanationOptions(samples=16)):
        assert explanation.overlay_png().startswith(b"\x89PNG")
        if explanation.map is not None:
            assert explanation.map.shape == (IMAGE_SIZE, IMAGE_SIZE)
            assert explanation.map.max() == 1


def test_only_canny_is_unchanged_when_the_weights_are_shuffled(create_model):
    trained_model, shuffled_model = (create_model(["resnet", "vit"]) for _ in range(2))
    shuffle_weights(shuffled_model)
    options = ExplanationOptions(target="square", samples=32)
    trained_results, shuffled_results = (
        model.explainer.explain(SQUARE_IMAGE, [*SCORED_METHODS, "canny"], options)
        for model in (trained_model, shuffled_model)
    )
    relative_changes = {
        trained.method: np.abs(trained.signed - shuffled.signed).sum() / np.abs(trained.signed).sum()
        for trained, shuffled in zip(trained_results, shuffled_results, strict=True)
    }
    assert relative_changes.pop("canny") == 0
    assert "do not depend on the model" in trained_results[-1].notes[0]
    assert min(relative_changes.values()) > 0.2, relative_changes


@pytest.mark.parametrize(
    "method", ["integrated-gradients", "pixel-shap", "shap", "member-shap", "feature-shap"]
)
def test_attributions_sum_to_the_change_in_the_output(ensemble_model, method):
    shap = ensemble_model.explain(SQUARE_PNG, method, samples=96).shap
    assert sum(shap.values.values()) == pytest.approx(shap.output - shap.base, rel=0.06)


@pytest.mark.parametrize("method", ["shap", "member-shap", "feature-shap"])
def test_shap_output_equals_the_predicted_probability(ensemble_model, method):
    explanation = ensemble_model.explain(SQUARE_PNG, method, samples=16)
    expected = ensemble_model.predict(SQUARE_PNG).probabilities[explanation.target]
    # On a GPU, convolutions use TF32 and select their algorithm by batch size.
    tolerance = 1e-3 if torch.cuda.is_available() else 1e-5
    assert explanation.shap.output == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("method", ["lime", "shap", "smoothgrad"])
def test_seed_determines_the_sampled_heatmap(ensemble_model, method):
    first, repeated, reseeded = (
        ensemble_model.explain(SQUARE_PNG, method, samples=24, seed=seed).signed for seed in (1, 1, 2)
    )
    tolerance = 0.01 if torch.cuda.is_available() else 0  # CUDA's backward kernels are not deterministic
    assert np.abs(first - repeated).max() <= tolerance
    assert np.abs(first - reseeded).max() > tolerance
