"""LIME and Kernel SHAP on superpixels. Both query the whole ensemble, including its fusion.

Captum's tensors stay on the CPU: the ensemble takes and returns NumPy arrays on every device.
"""

from collections.abc import Callable

import numpy as np
import torch
from captum._utils.models.linear_model import SkLearnRidge
from captum.attr import KernelShap, Lime
from skimage.segmentation import slic
from torch import Tensor

from tumorboard.data.preprocessing import blur_image
from tumorboard.errors import TumorboardError
from tumorboard.explain.protocol import Attribution, AttributionRequest
from tumorboard.explain.shapley import Shap
from tumorboard.training.feature_store import INFERENCE_BATCH_SIZE

MIN_REGIONS = 8
MAX_REGIONS = 36
MIN_SAMPLES_PER_REGION = 2  # with fewer, the regression cannot separate the regions
MIN_SAMPLES = MIN_REGIONS * MIN_SAMPLES_PER_REGION

# Maps float [image, row, column, channel] pixels to each image's probability of the target.
ProbabilityFunction = Callable[[Tensor], Tensor]


def compute_lime(request: AttributionRequest, probability: ProbabilityFunction | None = None) -> Attribution:
    """Compute LIME, in which a removed region is blurred. `probability` replaces the ensemble if given."""
    lime = Lime(probability or _create_probability_function(request), SkLearnRidge(alpha=1))
    heatmap, _ = _attribute_regions(lime, request, blur_image(request.pixels))
    return Attribution(heatmap)


def compute_region_shap(
    request: AttributionRequest, probability: ProbabilityFunction | None = None
) -> Attribution:
    """Compute Kernel SHAP, in which a removed region is taken from the class-balanced background's mean.

    `probability` replaces the ensemble if given.
    """
    probability = probability or _create_probability_function(request)
    baseline = request.reference.resize_images(len(request.pixels)).mean(0).round().astype(np.uint8)
    heatmap, region_values = _attribute_regions(KernelShap(probability), request, baseline)
    base, output = probability(torch.from_numpy(np.stack([baseline, request.pixels]))).tolist()
    values = {f"region {index}": value for index, value in enumerate(region_values)}
    return Attribution(heatmap, shap=Shap(base=base, output=output, values=values))


def _create_probability_function(request: AttributionRequest) -> ProbabilityFunction:
    def predict_target(images: Tensor) -> Tensor:
        request.raise_if_cancelled()
        probabilities = request.ensemble.predict_probabilities(images.byte().numpy(), request.covariate_codes)
        return torch.from_numpy(probabilities[:, request.target_index])

    return predict_target


def _attribute_regions(
    method: Lime, request: AttributionRequest, baseline: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Segment the image and run `method`. Return the heatmap and each region's value."""
    if request.sample_count < MIN_SAMPLES:
        raise TumorboardError(
            f"lime and shap need at least {MIN_SAMPLES} samples, but `samples` is {request.sample_count}."
        )
    region_count = min(MAX_REGIONS, request.sample_count // MIN_SAMPLES_PER_REGION)
    regions = slic(request.pixels, region_count, compactness=0.3, sigma=1, convert2lab=False, start_label=0)
    if not regions.any():
        raise TumorboardError(
            "This image cannot be segmented into regions, which lime and shap need. Use gradcam or saliency."
        )
    region_values = method.attribute(
        torch.tensor(request.pixels[None]).float(),
        torch.tensor(baseline[None]).float(),
        feature_mask=torch.from_numpy(regions)[None, ..., None],
        n_samples=request.sample_count,
        perturbations_per_eval=INFERENCE_BATCH_SIZE,
        return_input_shape=False,
    )[0].numpy()
    return region_values[regions], region_values
