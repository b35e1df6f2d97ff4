"""Detection of images that look like nearby slices of one head, for datasets without patient IDs.

Images are compared by histograms of their gradient orientations, which tolerate the small shifts of anatomy
between adjacent slices. Whitening removes what all heads share, and leaves what identifies one head.

A link's margin is the correlation of its two images, minus their mean correlation with their
`NEIGHBORHOOD_SIZE` nearest images. A typical head resembles many others, which is no evidence that they are
from one patient.
"""

import cv2
import numpy as np

from tumorboard.audit.thumbnails import downsample_image, map_thumbnails
from tumorboard.audit.vector_search import find_nearest_vectors
from tumorboard.data.parallel import TaskMapper

GRADIENT_IMAGE_SIZE = 48  # pixels
CELL_COUNT = 8  # along each side of the image
ORIENTATION_COUNT = 12
WHITENED_DIMENSION = 256
MAX_WHITENING_SAMPLE_SIZE = 4096  # images
# Added to each variance, as a fraction of their mean. Without it, whitening a small dataset would make all of
# its images uncorrelated.
WHITENING_SHRINKAGE = 0.5

MAX_LINKS_PER_IMAGE = 4
NEIGHBORHOOD_SIZE = 20
MIN_CORRELATION = 0.15
# Links between these two margins often join different patients who look alike. They are kept as a substitute
# for links that pixels cannot reveal: those between one patient's axial, coronal and sagittal slices.
MIN_MARGIN = 0.05
CONFIDENT_MARGIN = 0.2

NEIGHBOR_LINK_DTYPE = np.dtype([("first", np.int64), ("second", np.int64), ("margin", np.float32)])


def find_neighbors(
    thumbnails: np.ndarray, duplicate_groups: np.ndarray, map_tasks: TaskMapper | None = None
) -> np.ndarray:
    """Return links of `NEIGHBOR_LINK_DTYPE` in descending order of margin. Blank images get none.

    Each of `duplicate_groups` [row] is represented by its image that is most similar to the mean image,
    which is usually the least rotated.
    """
    rows = np.array([row for row in range(len(thumbnails)) if thumbnails[row].any()], np.int64)
    if len(np.unique(duplicate_groups[rows])) <= MAX_LINKS_PER_IMAGE:
        return np.empty(0, NEIGHBOR_LINK_DTYPE)
    histograms = np.stack(map_thumbnails(_compute_gradient_histograms, thumbnails, rows.tolist(), map_tasks))
    order = np.argsort(
        -(histograms @ histograms.mean(0)) / np.linalg.norm(histograms, axis=1).clip(1e-9), kind="stable"
    )
    representatives = order[np.unique(duplicate_groups[rows[order]], return_index=True)[1]]
    rows, histograms = rows[representatives], histograms[representatives]

    nearest, correlations = find_nearest_vectors(
        _whiten_features(histograms), min(NEIGHBORHOOD_SIZE, len(rows) - 1)
    )
    mean_correlations = correlations.mean(1)
    margins = correlations - (mean_correlations[:, None] + mean_correlations[nearest]) / 2
    margin_ranks = (-margins).argsort(1).argsort(1)
    is_linked = (
        (margin_ranks < MAX_LINKS_PER_IMAGE) & (margins > MIN_MARGIN) & (correlations > MIN_CORRELATION)
    )
    image_indices, neighbor_indices = np.nonzero(is_linked)
    links = np.empty(len(image_indices), NEIGHBOR_LINK_DTYPE)
    links["first"] = rows[image_indices]
    links["second"] = rows[nearest[image_indices, neighbor_indices]]
    links["margin"] = margins[image_indices, neighbor_indices]
    return links[np.argsort(-links["margin"], kind="stable")]


def _compute_gradient_histograms(thumbnail: np.ndarray) -> np.ndarray:
    """Return the gradient magnitude by cell and orientation, flattened. A cube root damps strong edges."""
    image = downsample_image(thumbnail, GRADIENT_IMAGE_SIZE)
    magnitudes, angles = cv2.cartToPolar(
        cv2.Sobel(image, -1, 1, 0, ksize=1), cv2.Sobel(image, -1, 0, 1, ksize=1)
    )
    # Each gradient is divided linearly between its two nearest orientations.
    lower_bins, upper_fractions = np.divmod(angles * (ORIENTATION_COUNT / (2 * np.pi)), 1)
    histograms = np.zeros((*image.shape, ORIENTATION_COUNT), np.float32)
    for offset, fractions in enumerate([1 - upper_fractions, upper_fractions]):
        bins = (lower_bins.astype(int) + offset) % ORIENTATION_COUNT
        np.put_along_axis(histograms, bins[..., None], (magnitudes * fractions)[..., None], 2)
    blurred = cv2.GaussianBlur(histograms, (0, 0), 1.5)
    return np.cbrt(cv2.resize(blurred, (CELL_COUNT, CELL_COUNT), interpolation=cv2.INTER_AREA)).ravel()


def _whiten_features(features: np.ndarray) -> np.ndarray:
    """Return the whitened principal components of `features` as unit vectors. `features` is overwritten."""
    features -= features.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-9
    sample = features[:: len(features) // MAX_WHITENING_SAMPLE_SIZE + 1]
    dimension = min(WHITENED_DIMENSION, len(sample) - 1)
    variances, axes = (array[..., -dimension:] for array in np.linalg.eigh(sample.T @ sample))
    whitened = features @ (axes / np.sqrt(variances.clip(0) + WHITENING_SHRINKAGE * variances.mean() + 1e-9))
    return whitened / (np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-9)
