"""Measures how faithful a heatmap is to the model, and how well it localizes a tumor mask."""

from typing import NamedTuple

import cv2
import numpy as np

from tumorboard.data.preprocessing import blur_image
from tumorboard.explain.protocol import AttributionRequest

PIXEL_FRACTIONS = (0.05, 0.1, 0.2, 0.4)  # at larger fractions, all heatmaps remove the same evidence
IOU_THRESHOLD = 0.5  # as a fraction of the heatmap's peak


class Faithfulness(NamedTuple):
    """The target's probability, averaged over PIXEL_FRACTIONS of the heatmap's strongest pixels."""

    deletion: float  # with those pixels blurred; lower is better
    insertion: float  # with all other pixels blurred; higher is better


class Localization(NamedTuple):
    """The agreement of a heatmap with a mask."""

    pointing: bool  # whether the peak lies in the mask
    iou: float  # of the mask and the pixels above IOU_THRESHOLD


def measure_faithfulness(request: AttributionRequest, heatmap: np.ndarray) -> Faithfulness:
    """Measure the deletion and insertion scores of a [size, size] `heatmap` on `request.pixels`."""
    tie_breaker = create_random_map(len(heatmap), request.seed + 1)
    ascending_order = np.lexsort((tie_breaker.ravel(), heatmap.ravel()))
    ranks = ascending_order[::-1].argsort().reshape(*heatmap.shape, 1)
    is_strongest = np.stack([ranks < fraction * ranks.size for fraction in PIXEL_FRACTIONS])
    is_blurred = np.concatenate([is_strongest, ~is_strongest])
    images = np.where(is_blurred, blur_image(request.pixels), request.pixels)
    probabilities = request.ensemble.predict_probabilities(images, request.covariate_codes)
    return Faithfulness(*probabilities[:, request.target_index].reshape(2, -1).mean(1))


def measure_localization(heatmap: np.ndarray, mask: np.ndarray) -> Localization:
    """Compare `heatmap` with a boolean `mask` of the same shape.

    A flat peak, such as a superpixel, is represented by its innermost pixel.
    """
    is_peak = np.pad(heatmap >= heatmap.max() * (1 - 1e-6), 1).astype(np.uint8)
    peak_index = cv2.distanceTransform(is_peak, cv2.DIST_L2, 3)[1:-1, 1:-1].argmax()
    is_selected = heatmap > IOU_THRESHOLD * heatmap.max()
    return Localization(
        pointing=bool(heatmap.max() > 0 and mask.flat[peak_index]),
        iou=float((is_selected & mask).sum() / (is_selected | mask).sum()),
    )


def create_center_map(size: int) -> np.ndarray:
    """Create the baseline heatmap that is a Gaussian at the center of the image."""
    kernel = cv2.getGaussianKernel(size, size / 8)
    return (kernel @ kernel.T).astype(np.float32)


def create_random_map(size: int, seed: int) -> np.ndarray:
    """Create the random baseline heatmap.

    It is smooth, because blurring scattered pixels harms any image and would make chance look faithful.
    """
    coarse_noise = np.random.default_rng(seed).random((12, 12), np.float32)
    return cv2.resize(coarse_noise, (size, size), interpolation=cv2.INTER_CUBIC)
