import numpy as np
import pytest
import torch
from captum.attr import GuidedBackprop, IntegratedGradients, LayerGradCam, Saliency
from torch import nn

from tests.explain.squares import IMAGE_SIZE, SQUARE_IMAGE
from tumorboard.explain.explainer import ExplanationOptions
from tumorboard.explain.gradients import add_baseline_noise
from tumorboard.explain.methods import METHODS


class ReferenceClassifier(nn.Module):
    """A single-fold member as one float32 module that returns the margin of the class `square`."""

    def __init__(self, member):
        super().__init__()
        (state,) = member.backbones.values()
        self.backbone = state.backbone
        self.head = member.heads[0]

    def forward(self, pixels):
        logits = self.head.compute_logits(self.backbone(pixels)[-1:])
        return logits[:, 1] - logits.mean(1)


def compute_captum_heatmaps(classifier, request):
    device = next(classifier.parameters()).device
    inputs = torch.tensor(SQUARE_IMAGE[None], device=device).float().requires_grad_()
    mean_image = request.reference.resize_images(IMAGE_SIZE).mean(0)
    baseline = add_baseline_noise(torch.tensor(mean_image[None], dtype=torch.float32, device=device))
    layer_gradcam = LayerGradCam(classifier, classifier.backbone.network.layer4)
    gradcam = layer_gradcam.attribute(inputs, relu_attributions=False)
    gradcam = nn.functional.interpolate(gradcam, IMAGE_SIZE, mode="bilinear").relu()[0, 0]
    heatmaps = {
        "gradcam": gradcam,
        "saliency": Saliency(classifier).attribute(inputs),
        "integrated-gradients": IntegratedGradients(classifier).attribute(inputs, baseline, n_steps=32),
        "guided-gradcam": gradcam * GuidedBackprop(classifier).attribute(inputs).abs()[0, ..., 0],
    }
    return {name: heatmap.detach().cpu().numpy() for name, heatmap in heatmaps.items()}


@pytest.mark.parametrize(("runtime", "min_correlation"), [("float32", 0.999), ("auto", 0.9)])
def test_resnet_heatmaps_match_float32_captum(create_model, monkeypatch, runtime, min_correlation):
    monkeypatch.setenv("TUMORBOARD_RUNTIME", runtime)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # else a GPU's float32 is approximate
    explainer = create_model(["resnet"]).explainer.select_fold(0)
    (member,) = explainer.ensemble.member_runner.members
    request, _, _ = explainer.build_request(SQUARE_IMAGE, ExplanationOptions(target="square", samples=32))
    for name, expected in compute_captum_heatmaps(ReferenceClassifier(member), request).items():
        attribution = METHODS[name].compute(request)
        assert attribution.replaced_by is None
        assert np.corrcoef(attribution.heatmap.ravel(), expected.ravel())[0, 1] > min_correlation, name
