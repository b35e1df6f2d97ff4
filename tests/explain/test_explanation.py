import io

import cv2
import numpy as np
from PIL import Image

from tests.explain.squares import SQUARE_IMAGE
from tests.scans import encode_png


def test_shrinking_keeps_the_heatmap_aligned_with_the_image(ensemble_model):
    large_image = np.kron(SQUARE_IMAGE[..., 0], np.ones((18, 12), np.uint8))
    full_size = ensemble_model.explain(encode_png(large_image))
    shrunk = full_size.shrink_to(300)
    assert shrunk.image.shape == (300, 200, 1)
    assert np.abs(shrunk.map - cv2.resize(full_size.map, (200, 300))).mean() < 0.005
    assert Image.open(io.BytesIO(shrunk.overlay_png())).size == (200, 300)
    assert shrunk.shrink_to(300) is shrunk
