"""Counts the out-of-distribution images that a model flags with the review reason `unfamiliar`.

    python benchmarks/ood_detection.py MODEL...

Photographs and textures are crops of scikit-image's and scikit-learn's samples. Other images are generated.
"""

import argparse
import string
from collections.abc import Callable

import cv2
import numpy as np
from skimage import data
from sklearn.datasets import load_sample_images

import tumorboard

IMAGES_PER_CATEGORY = 30
SKIMAGE_SAMPLES = (
    "astronaut",
    "camera",
    "cat",
    "coffee",
    "coins",
    "rocket",
    "moon",
    "brick",
    "grass",
    "gravel",
    "clock",
    "hubble_deep_field",
    "retina",
)


def crop_photograph(index: int, rng: np.random.Generator) -> np.ndarray:
    """Return a square crop, which has the maximum size the first time that a photograph is used."""
    photographs = [getattr(data, name)() for name in SKIMAGE_SAMPLES] + load_sample_images().images
    image = photographs[index % len(photographs)]
    size = int(min(image.shape[:2]) * (1 if index < len(photographs) else rng.uniform(0.4, 0.9)))
    top, left = (rng.integers(length - size + 1) for length in image.shape[:2])
    return image[top : top + size, left : left + size]


def generate_text(index: int, rng: np.random.Generator) -> np.ndarray:
    background, scale = 255 * (index % 2), rng.uniform(0.4, 3)
    image, line_height = np.full((512, 512), background, np.uint8), int(40 * scale)
    for baseline in range(line_height, 512, line_height):
        text = "".join(rng.choice([*string.ascii_letters, *" " * 10], 70))
        cv2.putText(
            image, text, (10, baseline), index % 5, scale, 255 - background, int(scale) + 1, cv2.LINE_AA
        )
    return image


def generate_noise(index: int, rng: np.random.Generator) -> np.ndarray:
    """The blur radius grows with `index`. Every third image is masked to a disk, to resemble a head."""
    noise = cv2.GaussianBlur(rng.normal(size=(256, 256)), (0, 0), 0.2 * 1.16**index)
    image = (128 + 50 * noise / noise.std()).clip(0, 255).astype(np.uint8)
    return image * cv2.circle(np.zeros_like(image), (128, 128), 110, 1, -1) if index % 3 == 0 else image


def generate_blank(index: int, rng: np.random.Generator) -> np.ndarray:
    """Every second image has noise of up to 3 gray levels."""
    noise = rng.integers(1 + 3 * (index % 2), size=(256, 256))
    return (8 * index + noise).astype(np.uint8)


GENERATORS: dict[str, Callable[[int, np.random.Generator], np.ndarray]] = {
    "photograph": crop_photograph,
    "text": generate_text,
    "noise": generate_noise,
    "blank": generate_blank,
}


def encode_png(image: np.ndarray) -> bytes:
    return cv2.imencode(".png", np.atleast_3d(image)[..., ::-1])[1].tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    images_by_category = {
        category: [encode_png(generate(index, rng)) for index in range(IMAGES_PER_CATEGORY)]
        for category, generate in GENERATORS.items()
    }
    for model_name in arguments.models:
        model = tumorboard.load(model_name)
        for category, images in images_by_category.items():
            predictions = model.predict(images)
            flagged_count = sum("unfamiliar" in prediction.review_reasons for prediction in predictions)
            min_score = min(prediction.unfamiliarity for prediction in predictions)
            print(
                f"{model_name}, {category}: {flagged_count} of {len(images)} flagged; "
                f"minimum unfamiliarity {min_score:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
