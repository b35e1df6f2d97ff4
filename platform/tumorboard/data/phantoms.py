"""Synthetic head slices with synthetic tumors (phantoms), for running tumorboard without real scans.

Stored runs identify their data by content hash, so the pixels must stay bit-identical. In particular, do not
reorder the random draws.
"""

import csv
from pathlib import Path

import cv2
import numpy as np

CLASSES = ("glioma", "meningioma", "no_tumor", "pituitary")
SIZE = 192  # side length in pixels
FOLD_COUNT = 5


def generate_phantom(label: str, patient: int, position: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return one slice and its tumor mask, both uint8 [SIZE, SIZE].

    Args:
        label: One of `CLASSES`.
        patient: Seeds the anatomy, so that the slices of one patient are similar.
        position: The index of the slice. It seeds the noise and the variation between slices.
    """
    patient_rng = np.random.default_rng(patient)
    slice_rng = np.random.default_rng([patient, position])

    # x and y are scaled so that the outer edge of the skull is the unit circle.
    rows, columns = np.mgrid[:SIZE, :SIZE] / SIZE - 0.5
    y = (rows - patient_rng.uniform(-0.03, 0.03)) / patient_rng.uniform(0.38, 0.45)
    x = (columns - patient_rng.uniform(-0.03, 0.03)) / patient_rng.uniform(0.31, 0.38)
    radius = np.hypot(y, x)
    texture = 0.8 * _generate_texture(patient_rng, sigma=3) + 0.6 * _generate_texture(slice_rng, sigma=3)
    # From the inside out: brain, a dark gap, skull and background.
    image = np.select([radius < 0.86, radius < 0.93, radius < 1], [0.42 + 0.07 * texture, 0.12, 0.85], 0.02)
    image[np.hypot((y + 0.1) / 0.25, (abs(x) - 0.12) / 0.07) < 1] = 0.15  # ventricles

    # A meningioma touches the edge of the brain, a pituitary tumor is small and on the midline, and a
    # glioma is irregular.
    angle = patient_rng.uniform(0, 2 * np.pi)
    tumor_radius = patient_rng.uniform(0.14, 0.24) * slice_rng.uniform(0.8, 1.1)
    offset = 0.86 - tumor_radius if label == "meningioma" else 0.42
    center_y, center_x = offset * np.sin(angle), offset * np.cos(angle)
    if label == "pituitary":
        center_y, center_x = 0.3, 0.0
        tumor_radius *= 0.7
    distance = np.hypot(y - center_y, x - center_x) / tumor_radius
    if label == "glioma":
        distance += 0.15 * _generate_texture(patient_rng, sigma=4)
    mask = (distance < 1) & (label != "no_tumor")
    image[mask] = patient_rng.uniform(0.62, 0.85)
    if label == "glioma":
        image[distance < 0.6] = 0.22  # necrotic core

    image = cv2.GaussianBlur(image, (0, 0), 1) + slice_rng.normal(0, 0.025, image.shape)
    return (np.clip(image, 0, 1) * 255).astype(np.uint8), mask.astype(np.uint8) * 255


def generate_sample_pixels(count: int, size: int, channels: int) -> np.ndarray:
    """Return fixed images as uint8 [count, size, size, channels], for timing and comparing runtimes."""
    images = [
        cv2.resize(generate_phantom(CLASSES[patient % len(CLASSES)], patient)[0], (size, size))
        for patient in range(count)
    ]
    return np.repeat(np.stack(images)[..., None], channels, axis=-1)


def write_phantoms(output_directory: Path, patient_count: int = 60, slices_per_patient: int = 3) -> Path:
    """Write images, masks and their label table to `output_directory`, and return the table's path."""
    subdirectories = ("images", "masks")
    for subdirectory in subdirectories:
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    rows = [["path", "label", "patient", "fold", "mask"]]
    for patient in range(patient_count):
        label = CLASSES[patient % len(CLASSES)]
        fold = patient // len(CLASSES) % FOLD_COUNT + 1
        for position in range(slices_per_patient):
            image, mask = generate_phantom(label, patient, position)
            image_path, mask_path = (f"{name}/{patient}-{position}.png" for name in subdirectories)
            (output_directory / image_path).write_bytes(_encode_png(image))
            (output_directory / mask_path).write_bytes(_encode_png(mask))
            rows.append([image_path, label, f"phantom-{patient}", str(fold), mask_path])
    table_path = output_directory / "phantoms.csv"
    with table_path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return table_path


def generate_example_png() -> bytes:
    """Return a PNG of a meningioma phantom whose patient is not among those of `write_phantoms`."""
    return _encode_png(generate_phantom("meningioma", patient=1_000_003)[0])


def _encode_png(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".png", pixels)[1].tobytes()


def _generate_texture(rng: np.random.Generator, sigma: float) -> np.ndarray:
    """Return [SIZE, SIZE] noise that is blurred by `sigma` pixels and scaled to unit variance."""
    noise = cv2.GaussianBlur(rng.normal(size=(SIZE, SIZE)), (0, 0), sigma)
    return noise / noise.std()
