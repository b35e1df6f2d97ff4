"""Keeps text from being evaluated when a spreadsheet opens a CSV file."""

import re


def escape_formula(text: str) -> str:
    """Put an apostrophe before `text` if a spreadsheet would read it as a formula."""
    return re.sub(r"^(?=\s*[=+@-])", "'", text)
