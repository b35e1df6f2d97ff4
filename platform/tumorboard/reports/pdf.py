"""The page layout of a case report. Lengths are in millimeters, and no text is interpreted as markup."""

import io
import logging
from collections.abc import Sequence
from itertools import batched

from fpdf import FPDF
from PIL import Image

from tumorboard.explain.fonts import find_fonts, get_default_font_path

Color = tuple[int, int, int]

DISCLAIMER = "Research output. Not a medical device, and not for clinical use."
TEXT_COLOR = (28, 36, 48)
MUTED_COLOR = (86, 97, 115)
ALERT_COLOR = (163, 42, 18)
BAR_COLOR = (0, 114, 178)
FONT_FAMILY = "default"
CAPTION_FONT_SIZE = 7.5  # points
MAX_IMAGE_SIZE = 1000  # pixels
MAX_GRID_COLUMNS = 3
MAX_CELL_SIZE = 72
GRID_GAP = 4
BAR_LABEL_WIDTH = 72
BAR_VALUE_WIDTH = 26
MAX_BAR_WIDTH = 78
LEGEND_WIDTH = 36


class ReportDocument(FPDF):
    """An A4 document with the disclaimer on every page.

    `text` must contain every non-ASCII character that will be printed, because it selects the fonts.
    """

    def __init__(self, text: str) -> None:
        super().__init__(format="A4")
        logging.getLogger("fontTools").setLevel(logging.ERROR)
        fonts = find_fonts(text)
        self._code_points = frozenset().union(*(font.code_points for font in fonts))
        self.lacks_glyphs = any(
            character.isprintable() and ord(character) not in self._code_points for character in text
        )
        fallback_families = [f"fallback{index}" for index in range(1, len(fonts))]
        self.add_font(FONT_FAMILY, "B", get_default_font_path("bold"))
        for family, font in zip([FONT_FAMILY, *fallback_families], fonts, strict=True):
            self.add_font(family, "", font.path)
        self.set_fallback_fonts(fallback_families, exact_match=False)
        self.set_text_shaping(not text.isascii())
        self.alias_nb_pages("")  # otherwise {nb} in a user's text would become the page count
        self.set_margins(16, 12)
        self.set_auto_page_break(True, 14)
        self.set_title("Case report")
        self.add_page()

    def header(self) -> None:
        """Print the disclaimer. FPDF calls this at the top of every page."""
        self.add_paragraph(DISCLAIMER, 9, ALERT_COLOR, bold=True)

    def add_paragraph(
        self,
        text: str,
        font_size: float = 10,
        color: Color = TEXT_COLOR,
        bold: bool = False,
        width: float = 0,
    ) -> None:
        """Print `text`, wrapped at `width` or, if that is 0, at the right margin."""
        self.set_font(FONT_FAMILY, "B" if bold else "", font_size)
        self.set_text_color(*color)
        printable_text = "".join(map(self._escape_character, text))
        self.multi_cell(width, 0.48 * font_size, printable_text, align="L", new_x="LMARGIN", new_y="NEXT")

    def add_heading(self, text: str) -> None:
        """Print a heading, on a new page if no text would fit below it."""
        self._reserve_height(18)
        self.ln(3)
        self.add_paragraph(text, 12, bold=True)

    def add_bar(self, label: str, fraction: float, value_text: str) -> None:
        """Print one line of a bar chart. `fraction` is the bar's length, from 0 to 1."""
        self._reserve_height(10)
        top = self.y
        bar_left = self.l_margin + BAR_LABEL_WIDTH + BAR_VALUE_WIDTH
        self.set_fill_color(*BAR_COLOR)
        self.rect(bar_left, top + 0.8, max(MAX_BAR_WIDTH * fraction, 0.2), 3.2, "F")
        self.set_x(self.l_margin + BAR_LABEL_WIDTH)
        self.add_paragraph(value_text, width=BAR_VALUE_WIDTH)
        self.set_y(top)  # the label comes last, because it may wrap and must set the next line's position
        self.add_paragraph(label, width=BAR_LABEL_WIDTH)

    def add_image_grid(self, images: Sequence[tuple[bytes, str]], aspect_ratio: float = 1) -> None:
        """Print pairs of a PNG and its caption in square cells, at most MAX_GRID_COLUMNS to a row.

        `aspect_ratio` is a pixel's height divided by its width.
        """
        column_count = min(len(images), MAX_GRID_COLUMNS)
        cell_size = min((self.epw - GRID_GAP * (column_count - 1)) / column_count, MAX_CELL_SIZE)
        for row in batched(images, column_count, strict=False):
            estimated_caption_height = 8 + max(len(caption) for _, caption in row) / 9
            self._reserve_height(cell_size + estimated_caption_height)
            top = self.y + 1
            bottom = 0.0
            for column, (png, caption) in enumerate(row):
                left = self.l_margin + column * (cell_size + GRID_GAP)
                image = _load_image(png)
                scale = cell_size / max(image.width, aspect_ratio * image.height)
                width, height = scale * image.width, scale * aspect_ratio * image.height
                self.image(
                    image, left + (cell_size - width) / 2, top + (cell_size - height) / 2, width, height
                )
                self.set_xy(left - 1, top + cell_size + 1)
                self.add_paragraph(caption, CAPTION_FONT_SIZE, MUTED_COLOR, width=cell_size + 2)
                bottom = max(bottom, self.y)
            self.set_y(bottom + 2)

    def add_legend(self, png: bytes, caption: str) -> None:
        """Print the color scale in `png` as a bar, with `caption` beside it."""
        self._reserve_height(6)
        self.image(_load_image(png), self.l_margin, self.y + 0.5, LEGEND_WIDTH, 2.6)
        self.set_x(self.l_margin + LEGEND_WIDTH + 1)
        self.add_paragraph(caption, CAPTION_FONT_SIZE, MUTED_COLOR)

    def add_chart(self, png: bytes, caption: str) -> None:
        """Print a chart on a row of its own, with `caption` below it."""
        image = _load_image(png)
        height = min(0.62 * self.epw * image.height / image.width, 0.85 * self.eph)
        self._reserve_height(height + 8)
        self.image(image, h=height)
        self.add_paragraph(caption, CAPTION_FONT_SIZE, MUTED_COLOR)

    def _reserve_height(self, height: float) -> None:
        if self.will_page_break(height):
            self.add_page()

    def _escape_character(self, character: str) -> str:
        """Replace a character that no font has with its code point, so that it is never silently dropped."""
        if character == "\n" or ord(character) in self._code_points:
            return character
        return f"[U+{ord(character):04X}]" if character.isprintable() else " "


def _load_image(png: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    return image
