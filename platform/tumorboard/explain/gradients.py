"""Methods that differentiate the ensemble's surrogate score with respect to the pixels, through Captum."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from captum.attr import GuidedBackprop, IntegratedGradients, NoiseTunnel, Saliency
from torch import Tensor, nn

from tumorboard.data.preprocessing import blur_image
from tumorboard.errors import TumorboardError
from tumorboard.explain.cam import compute_gradcam
from tumorboard.explain.protocol import Attribution, AttributionRequest
from tumorboard.explain.shapley import Shap
from tumorboard.explain.surrogate import SurrogateScore

GRADIENT_BATCH_SIZE = 4
SMOOTHGRAD_NOISE_STD = 0.15 * 255
BASELINE_NOISE_STD = 8  # on the pixel scale of 0 to 255
MAX_COMPLETENESS_ERROR = 0.15  # relative to the change in the score
MIN_SCORE_CHANGE = 0.1  # the floor of that error's denominator, in units of the logits' range
RETRY_SAMPLE_FACTOR = 4
# Captum's guided backpropagation hooks only nn.ReLU. Through these it silently gives the plain gradient.
NON_RELU_PREFIXES = ("silu", "swish", "gelu", "relu6", "leakyrelu", "prelu", "elu", "mish", "starrelu", "glu")


def compute_saliency(request: AttributionRequest) -> Attribution:
    """Compute the absolute gradient at each pixel."""
    surrogate = request.build_surrogate()
    gradients = Saliency(surrogate).attribute(_create_inputs(request, surrogate))
    return Attribution(_sum_channels(gradients), request.surrogate_notes)


def compute_smoothgrad(request: AttributionRequest) -> Attribution:
    """Average the saliency over `request.sample_count` noisy copies of the image."""
    surrogate = request.build_surrogate()
    gradients = NoiseTunnel(Saliency(surrogate)).attribute(
        _create_inputs(request, surrogate),
        nt_samples=request.sample_count,
        nt_samples_batch_size=GRADIENT_BATCH_SIZE,
        stdevs=SMOOTHGRAD_NOISE_STD,
    )
    return Attribution(_sum_channels(gradients), request.surrogate_notes)


def compute_guided_gradcam(request: AttributionRequest) -> Attribution:
    """Multiply Grad-CAM by the guided gradient, or by the plain gradient unless every network uses ReLU."""
    surrogate = request.build_surrogate()
    if not _uses_only_relu(surrogate):
        fallback = compute_gradcam_saliency(request)
        note = "Guided backpropagation is defined only for ReLU networks, so the plain gradient was used."
        return replace(fallback, notes=[note, *fallback.notes], replaced_by="gradcam-saliency")
    gradcam = compute_gradcam(request)
    gradients = GuidedBackprop(surrogate).attribute(_create_inputs(request, surrogate))
    return replace(gradcam, heatmap=gradcam.heatmap * _sum_channels(gradients.abs()))


def compute_gradcam_saliency(request: AttributionRequest) -> Attribution:
    """Multiply Grad-CAM by the saliency."""
    gradcam = compute_gradcam(request)
    assert gradcam.heatmap is not None
    return replace(gradcam, heatmap=gradcam.heatmap * compute_saliency(request).heatmap)


def compute_integrated_gradients(request: AttributionRequest) -> Attribution:
    """Integrate the gradient from a baseline that belongs to no class.

    The baseline is the mean of the background images or, if the model has none, the blurred image.
    """
    surrogate = request.build_surrogate()
    if len(request.reference.images):
        baseline_image = request.reference.resize_images(len(request.pixels)).mean(0)
    else:
        baseline_image = blur_image(request.pixels)
    inputs = _create_inputs(request, surrogate)
    baseline = add_baseline_noise(surrogate.to_input_tensor(baseline_image[None]))

    def integrate_gradients(step_count: int) -> Tensor:
        return IntegratedGradients(surrogate).attribute(
            inputs, baseline, n_steps=step_count, internal_batch_size=GRADIENT_BATCH_SIZE
        )

    return _attribute_until_complete(request, surrogate, baseline, integrate_gradients)


def compute_pixel_shap(request: AttributionRequest) -> Attribution:
    """Compute expected gradients (Erion et al., 2021), sampling the baselines and paths evenly."""
    surrogate = request.build_surrogate()
    inputs = surrogate.to_input_tensor(request.pixels[None])
    background_images = request.reference.resize_images(len(request.pixels))
    baselines = add_baseline_noise(surrogate.to_input_tensor(background_images))

    def average_gradients(sample_count: int) -> Tensor:
        steps_per_baseline = math.ceil(sample_count / len(baselines))
        # Each baseline's steps have a different offset, so that together they cover the path evenly.
        offsets = (np.random.default_rng(request.seed).permutation(len(baselines)) + 0.5) / len(baselines)
        positions = (offsets[:, None] + np.arange(steps_per_baseline)).ravel() / steps_per_baseline
        path_fractions = surrogate.to_input_tensor(positions).reshape(-1, 1, 1, 1)
        total = torch.zeros_like(inputs)
        for indices in torch.arange(len(positions), device=inputs.device).split(GRADIENT_BATCH_SIZE):
            differences = inputs - baselines[indices // steps_per_baseline]
            points = (inputs - (1 - path_fractions[indices]) * differences).requires_grad_()
            total += (Saliency(surrogate).attribute(points, abs=False) * differences).sum(0)
        return total / len(positions)

    return _attribute_until_complete(request, surrogate, baselines, average_gradients)


def add_baseline_noise(images: Tensor) -> Tensor:
    """Add fixed Gaussian noise: near a smooth image, a transformer's score is too chaotic to integrate."""
    # The CPU's generator gives the same noise on every device.
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return images + BASELINE_NOISE_STD * noise.to(images.device)


def _attribute_until_complete(
    request: AttributionRequest,
    surrogate: SurrogateScore,
    baselines: Tensor,
    attribute: Callable[[int], Tensor],
) -> Attribution:
    """Call `attribute(sample_count)`, and check that its result sums to the score's change from `baselines`.

    A result that fails this completeness check is wrong. It is retried once with more samples, then rejected.
    """
    with torch.no_grad():
        output = float(surrogate(surrogate.to_input_tensor(request.pixels[None])))
        base = float(torch.cat([surrogate(batch) for batch in baselines.split(GRADIENT_BATCH_SIZE)]).mean())
    score_change = output - base
    for sample_count in (request.sample_count, RETRY_SAMPLE_FACTOR * request.sample_count):
        heatmap = _sum_channels(attribute(sample_count))
        relative_error = abs(heatmap.sum() - score_change) / max(abs(score_change), MIN_SCORE_CHANGE)
        if relative_error <= MAX_COMPLETENESS_ERROR:
            note = (
                f"With {sample_count} samples, the attributions sum to the change in the score within "
                f"{relative_error:.0%}."
            )
            shap = Shap(base=base, output=output, values={"pixels": float(heatmap.sum())})
            return Attribution(heatmap, [note, *request.surrogate_notes], shap=shap)
    raise TumorboardError(
        f"With {sample_count} samples, the sum of the attributions differs from the change in the score by "
        f"{relative_error:.0%} (the limit is {MAX_COMPLETENESS_ERROR:.0%}), so the map would be wrong. "
        "Increase `samples`, or use the method shap."
    )


def _uses_only_relu(surrogate: SurrogateScore) -> bool:
    """Return whether every backbone has an nn.ReLU, and no other activation."""
    type_names = [type(module).__name__.casefold() for module in surrogate.backbones.modules()]
    if any(name.removeprefix("hard").startswith(NON_RELU_PREFIXES) for name in type_names):
        return False
    return all(
        any(isinstance(module, nn.ReLU) for module in backbone.modules()) for backbone in surrogate.backbones
    )


def _create_inputs(request: AttributionRequest, surrogate: SurrogateScore) -> Tensor:
    return surrogate.to_input_tensor(request.pixels[None]).requires_grad_()


def _sum_channels(attributions: Tensor) -> np.ndarray:
    """Reduce [1, row, column, channel] on any device to a [row, column] array."""
    return attributions.detach()[0].sum(2).cpu().numpy()
