import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.scans import encode_png, read_sources, write_files
from tumorboard.data.dataset import infer_preprocessing
from tumorboard.data.phantoms import SIZE, generate_phantom
from tumorboard.data.preprocessing import (
    Preprocessor,
    compute_white_level,
    find_head_box,
    is_head_scan,
    preprocess_head,
    preprocess_mask,
)

SLICE, MASK = generate_phantom("meningioma", patient=1)


@given(top=st.integers(0, 150), left=st.integers(0, 150))
def test_head_box_encloses_the_skull_and_excludes_burned_in_text(top, left):
    image = np.zeros((400, 400, 1), np.uint8)
    image[top : top + SIZE, left : left + SIZE, 0] = SLICE
    image[385:392, 360:395] = 255  # a line of text
    rows, columns = np.nonzero(SLICE > 128)
    expected_box = (top + rows.min(), top + rows.max(), left + columns.min(), left + columns.max())
    np.testing.assert_allclose(find_head_box(image), expected_box, atol=10)


@given(
    height=st.integers(8, 300),
    width=st.integers(8, 300),
    intensity=st.sampled_from([0, 1, 255]),
    channels=st.sampled_from([1, 3]),
)
def test_uniform_image_is_not_cropped(height, width, intensity, channels):
    pixels, box = preprocess_head(np.full((height, width, channels), intensity, np.uint8), 64)
    assert box == (0, height, 0, width)
    assert pixels.shape == (64, 64, channels)


@pytest.mark.parametrize("foreground_value", [1, 255])
def test_preprocessed_mask_stays_aligned_with_the_tumor(foreground_value):
    pixels, box = preprocess_head(SLICE[..., None], 56)
    coverage = preprocess_mask((MASK // 255 * foreground_value)[..., None], box)
    assert pixels[coverage > 250].min() > 1.3 * np.median(pixels)


def test_head_scan_is_distinguished_from_a_disk_and_from_noise():
    disk = cv2.circle(np.zeros((96, 96, 1), np.uint8), (48, 48), 40, 200, cv2.FILLED)
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 1), np.uint8)
    assert is_head_scan(SLICE[..., None])
    assert not is_head_scan(disk)
    assert not is_head_scan(noise)


def test_scale_position_brightness_and_color_are_preserved_without_crop_to_head():
    image = cv2.circle(np.zeros((64, 64, 3), np.uint8), (20, 20), 12, (90, 10, 40), cv2.FILLED)
    pixels, _ = Preprocessor(size=64, channels=3, crop_to_head=False)(image)
    np.testing.assert_array_equal(pixels, image)


@pytest.mark.parametrize("level", [255, 200])
@pytest.mark.parametrize("widths", [((40, 60), (120, 90)), ((0, 0), (0, 70)), ((6, 6), (6, 6))])
def test_bright_margin_with_a_title_does_not_change_the_preprocessed_pixels(level, widths):
    (top, _), (left, _) = widths
    figure = np.pad(SLICE, widths, constant_values=level)
    if top > 30:
        cv2.putText(figure, "Axial T1", (left, 25), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 0)
    expected_pixels, expected_box = preprocess_head(SLICE[..., None], 64)
    pixels, box = preprocess_head(figure[..., None], 64)
    np.testing.assert_array_equal(pixels, expected_pixels)
    assert box == tuple(np.add(expected_box, [top, top, left, left]))
    assert is_head_scan(figure[..., None])


@pytest.mark.parametrize("level", [255, 110])
def test_head_that_is_cut_out_on_a_bright_background_is_cropped(level):
    outline = cv2.convexHull(cv2.findNonZero((SLICE > 128).astype(np.uint8)))
    is_head = cv2.fillConvexPoly(np.zeros_like(SLICE), outline, 1) > 0
    expected_pixels, expected_box = preprocess_head(np.pad(SLICE * is_head, 30)[..., None], 64)
    pixels, box = preprocess_head(
        np.pad(np.where(is_head, SLICE, level), 30, constant_values=level)[..., None], 64
    )
    np.testing.assert_allclose(box, expected_box, atol=4)
    assert pixels[0, 0] == 0
    assert np.corrcoef(pixels.ravel(), expected_pixels.ravel())[0, 1] > 0.7


@pytest.mark.parametrize("labels_of", ["image", "study"])
def test_three_sequences_as_rgb_are_heads_as_slices_and_as_studies(tmp_path, labels_of):
    sequences = np.stack([SLICE // 2, np.where(SLICE > 40, 255 - SLICE // 2, 0), SLICE], -1).astype(np.uint8)
    write_files(
        tmp_path, {f"{label}/{index}.png": encode_png(sequences) for label in "ab" for index in range(2)}
    )
    assert infer_preprocessing(read_sources(tmp_path, labels_of=labels_of), 64, "auto") == (64, 3, True)


def test_red_photograph_on_a_dark_background_is_not_a_head_scan():
    assert not is_head_scan((SLICE[..., None] * [1, 0.55, 0.3]).astype(np.uint8))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("size", [1, 7, 128, 224])
def test_white_level_equals_numpys_percentile(dtype, size):
    image = np.random.default_rng(size).uniform(1, 255, (size, size, 1)).astype(dtype)
    assert compute_white_level(image) == np.percentile(image, 99.5)
