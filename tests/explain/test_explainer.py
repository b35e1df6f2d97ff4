"""Option validation, method fallbacks, and the projection of heatmaps onto the image."""

import numpy as np
import pytest
from scipy import ndimage

from tests.explain.squares import SQUARE_PNG
from tests.scans import encode_png
from tumorboard import TumorboardError
from tumorboard.data.phantoms import generate_phantom


@pytest.mark.parametrize(
    ("member", "requested", "expected"),
    [
        ("vit", "guided-gradcam", "gradcam-saliency"),
        ("knn", "guided-gradcam", "gradcam-saliency"),
        ("vit", "attention", "attention"),
        ("vit", "gradcam++", "gradcam"),
        ("resnet", "gradcam++", "gradcam++"),
        ("resnet", "attention", "gradcam"),
    ],
)
def test_unsupported_method_is_replaced_with_a_note(create_model, member, requested, expected):
    explanation = create_model([member]).explain(SQUARE_PNG, requested)
    assert explanation.method == expected
    assert (f"{expected} was used instead of {requested}." in explanation.notes) == (expected != requested)
    assert any("they agree on" in note for note in explanation.notes) == (member == "knn")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lim"}, "Did you mean lime"),
        ({"target": "sqare"}, "Did you mean square"),
        ({"samples": 10**6}, "samples must be from 1 to 10,000, but is 1,000,000"),
        ({"seed": -1}, "seed must be from 0 to"),
        ({"method": "lime", "samples": 2}, "at least 16 samples"),
    ],
)
def test_invalid_options_are_rejected(ensemble_model, options, message):
    with pytest.raises(TumorboardError, match=message):
        ensemble_model.explain(SQUARE_PNG, **options)


def test_heatmap_locates_the_tumor_in_the_uncropped_image(model):
    hit_count = 0
    for patient in range(1000, 1010):
        phantom = generate_phantom("meningioma", patient)
        image, mask = (np.pad(array, ((120, 10), (0, 200))) for array in phantom)
        heatmap = model.explain(encode_png(image), target="meningioma").map
        assert heatmap.shape == image.shape
        assert not heatmap[:110].any()
        distances_to_mask = ndimage.distance_transform_edt(mask == 0)
        hit_count += distances_to_mask.flat[heatmap.argmax()] < 15
    assert hit_count >= 7
