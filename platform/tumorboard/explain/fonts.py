"""Finds fonts that cover the characters of a text: the bundled fonts first, then the system's."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from noto_cjk_sans_jp_regular import FONT_PATH as CJK_FONT_PATH

DEFAULT_FAMILY = "DejaVu Sans"  # bundled with matplotlib; covers Latin, Greek, Cyrillic, Arabic and Hebrew


class Font(NamedTuple):
    """A font file and the characters that it covers."""

    family: str
    path: str
    code_points: frozenset[int]


def find_fonts(text: str) -> list[Font]:
    """Return the default font and each one that adds a character of `text`, registered in matplotlib."""
    fonts: list[Font] = []
    missing = {ord(character) for character in text if character.isprintable()}
    for path in _iter_font_paths():
        with suppress(OSError, RuntimeError):  # FreeType cannot read every system font
            if not fonts or missing & _load_font(path).code_points:
                fonts.append(_register_font(path))
                missing -= fonts[-1].code_points
        if not missing:
            break
    return fonts


def get_default_font_path(weight: str = "normal") -> str:
    """Return the file of DEFAULT_FAMILY in `weight`, such as "normal" or "bold"."""
    return str(font_manager.findfont(font_manager.FontProperties(family=[DEFAULT_FAMILY], weight=weight)))


def _iter_font_paths() -> Iterator[str]:
    yield get_default_font_path()
    yield str(CJK_FONT_PATH)
    system_paths = [path for path in font_manager.findSystemFonts() if "emoji" not in path.casefold()]
    yield from sorted(system_paths, key=lambda path: ("Regular" not in path, "Sans" not in path, path))


@cache
def _load_font(path: str) -> Font:
    face = FT2Font(path)
    return Font(face.family_name, path, frozenset(face.get_charmap()))


@cache
def _register_font(path: str) -> Font:
    font_manager.fontManager.addfont(path)
    return _load_font(path)
