"""Draws an overlay with its caption in the pixels, for viewers that show no text beside an image."""

import math

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tumorboard.explain.explanation import Explanation, overlay_heatmap
from tumorboard.explain.fonts import find_fonts

MIN_WIDTH = 512  # pixels
MAX_HEIGHT = 2048  # pixels, for a scan that is much taller than wide
LINE_HEIGHT_FRACTION = 1 / 26  # of the width
TITLE_COLOR = (255, 200, 60)
TEXT_COLOR = (230, 230, 230)


def draw_captioned_overlay(explanation: Explanation, title: str, caption: str) -> np.ndarray:
    """Return the heatmap on its image, enlarged by a whole factor, above `title` and `caption`. It is RGB."""
    assert explanation.map is not None
    overlay = overlay_heatmap(explanation.image, explanation.map)
    scale = max(min(math.ceil(MIN_WIDTH / overlay.shape[1]), MAX_HEIGHT // overlay.shape[0]), 1)
    overlay = cv2.resize(overlay, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
    width = max(overlay.shape[1], MIN_WIDTH)
    line_height = round(width * LINE_HEIGHT_FRACTION)
    margin = line_height // 2
    # Pillow draws with one font. The last one covers the rarest characters, and also Latin.
    font = ImageFont.truetype(find_fonts(title + caption)[-1].path, round(0.75 * line_height))
    lines = [
        (line, color)
        for text, color in ((title, TITLE_COLOR), (caption, TEXT_COLOR))
        for line in _wrap_text(text, font, width - 2 * margin)
    ]
    canvas = Image.new("RGB", (width, overlay.shape[0] + line_height * (len(lines) + 1)))
    canvas.paste(Image.fromarray(overlay))
    for index, (line, color) in enumerate(lines):
        ImageDraw.Draw(canvas).text(
            (margin, overlay.shape[0] + margin + index * line_height), line, color, font
        )
    return np.asarray(canvas)


def _wrap_text(text: str, font: ImageFont.FreeTypeFont, max_width: int) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and font.getlength(f"{lines[-1]} {word}") <= max_width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
