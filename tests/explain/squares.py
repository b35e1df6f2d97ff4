"""Images of smooth noise, some with a bright square that a correct explanation must find."""

import cv2
import numpy as np

IMAGE_SIZE = 96
SQUARE_SIZE = 22
CLASSES = ("plain", "square")


def generate_image(seed, corner=None):
    """Returns uint8 [row, column, 1] pixels, with a square whose top left is `corner` if that is given."""
    noise = np.random.default_rng(seed).integers(40, 110, (12, 12), dtype=np.uint8)
    pixels = cv2.resize(noise, (IMAGE_SIZE, IMAGE_SIZE))
    if corner is not None:
        top, left = corner
        pixels[top : top + SQUARE_SIZE, left : left + SQUARE_SIZE] = 250
    return pixels[..., None]


SQUARE_CORNER = (10, 62)
SQUARE_IMAGE = generate_image(1000, SQUARE_CORNER)
SQUARE_PNG = cv2.imencode(".png", SQUARE_IMAGE)[1].tobytes()
