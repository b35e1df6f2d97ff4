"""Interprets the cells of a label table, and detects values that a spreadsheet program has damaged."""

import re
from collections.abc import Collection
from contextlib import suppress

_MISSING_VALUES = {
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "#na",
    "<na>",
    "nan",
    "-nan",
    "nat",
    "null",
    "(null)",
    "\\n",
}
_MISSING_VALUES |= {
    "#nv",
    "#n/d",
    "#n/b",
    "(blank)",
    "undefined",
    "?",
    ".",
    "--",
    "\N{EN DASH}",
    "\N{EM DASH}",
}
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#[^\W\d][\w/¡¿]*[!?]|#[¡¿]\w+[!?]|#{2,}|#ERROR|Err:\d+")
_MONTH = "(Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez)"
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_YEAR = r"(19|20)\d\d"
_DATE_PATTERN = re.compile(
    rf"({_DAY}(-|\. ?| ){_MONTH}([- ]\d\d(\d\d)?)?|{_MONTH}[- ]\d\d|{_DAY}/{_DAY}/\d\d"
    rf"|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|{_YEAR}[-/](0[1-9]|1[012])[-/]{_DAY})([ T]\d\d?:\d\d.*)?"
)
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d([.,]\d+[eE]\+?|[eE]\+)\d+")
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}([., '\N{NO-BREAK SPACE}]\d{3})+")
_SPREADSHEET_DIGITS = 15  # a spreadsheet replaces the later digits of a number with zeros
_MIN_ROUNDED_DIGITS = 3  # fewer trailing zeros in a whole column can be chance


def is_missing(cell: str) -> bool:
    """Return whether `cell`, in an optional column, stands for a missing value."""
    return cell.casefold() in _MISSING_VALUES or cell.casefold() in ("none", "-")


def parse_flag(cell: str) -> bool | None:
    """Return the value of a cell in a one-hot column, or None if it is neither 0 nor 1."""
    flags = {"1": True, "true": True, "0": False, "false": False, "": False}
    return flags.get(_remove_zero_decimals(cell).casefold())


def parse_fold(cell: str) -> int:
    """Return the integer in `cell`, or raise `ValueError`."""
    with suppress(ValueError):
        number = float(cell.replace(",", "."))
        if number.is_integer():
            return int(number)
    raise ValueError(f"the fold is '{cell}'. Use an integer.")


def parse_label(cell: str, column_cells: Collection[str]) -> str:
    """Return the label in `cell`, or raise `ValueError` if it is missing. `none` is a valid label."""
    if not cell:
        raise ValueError("the label is empty.")
    check_formula("label", cell)
    is_missing_label = cell.casefold() in _MISSING_VALUES or (cell == "-" and "+" not in column_cells)
    if is_missing_label or _SPREADSHEET_ERROR_PATTERN.fullmatch(cell):
        raise ValueError(
            f"the label is '{cell}', which marks a missing value. "
            f"Fill it in, or drop such rows with --set 'data.classes.{cell}=null'."
        )
    return _remove_zero_decimals(cell)


def parse_attribute(cell: str) -> str:
    """Return the value in the `cell` of an attribute's column, or "" if it is missing.

    `none` and `-` are values, as in a column for a treatment or a marker.
    """
    if cell.casefold() in _MISSING_VALUES or _SPREADSHEET_ERROR_PATTERN.fullmatch(cell):
        return ""
    return cell if _THOUSANDS_PATTERN.fullmatch(cell) else " ".join(_remove_zero_decimals(cell).split())


class PatientColumn:
    """Parses the patient IDs of one column, whose other cells decide what a number such as `1.000` means."""

    def __init__(self, cells: Collection[str]) -> None:
        self._cells = set(cells)
        self._has_thousands = any(
            _THOUSANDS_PATTERN.fullmatch(cell) and not cell.endswith("000") for cell in self._cells
        )
        excess_digits = "".join(cell[_SPREADSHEET_DIGITS:] for cell in self._cells if cell.isdecimal())
        self._is_rounded = len(excess_digits) >= _MIN_ROUNDED_DIGITS and not excess_digits.strip("0")

    def parse_id(self, cell: str) -> str:
        """Return the ID in `cell`, or "" if it is missing. Raise `ValueError` if it is damaged."""
        if is_missing(cell):
            return ""
        check_formula("patient ID", cell)
        if (match := re.fullmatch(r"(\d)[.,](\d+)[eE]\+(\d\d)", cell)) and len(match[2]) == int(match[3]):
            cell = match[1] + match[2]  # scientific notation that has all its digits
        if damage := self._describe_damage(cell):
            raise ValueError(
                f"the patient ID '{cell}' is {damage}. Restore the IDs in a column that is formatted as text."
            )
        patient = _remove_zero_decimals(cell)
        if not _THOUSANDS_PATTERN.fullmatch(cell):
            return patient
        digits = re.sub(r"\D", "", cell)
        if digits not in self._cells:
            return cell if self._has_thousands else patient
        if patient != cell and patient in self._cells:
            raise ValueError(
                f"the patient ID '{cell}' may be {patient} or {digits}. Write it as one of them."
            )
        return digits

    def _describe_damage(self, cell: str) -> str:
        if _SPREADSHEET_ERROR_PATTERN.fullmatch(cell):
            return "a spreadsheet error"
        if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(cell):
            return "a number that a spreadsheet rounded to scientific notation"
        if self._is_rounded and cell.isdecimal() and len(cell) > _SPREADSHEET_DIGITS:
            return f"a number that a spreadsheet rounded to {_SPREADSHEET_DIGITS} digits"
        return (
            "a date, which a spreadsheet makes of an ID such as 3-1" if _DATE_PATTERN.fullmatch(cell) else ""
        )


def check_formula(field: str, cell: str) -> None:
    """Raise `ValueError` if `cell`, in the column of `field`, is a formula without a stored value."""
    if cell.startswith("="):
        raise ValueError(
            f"the {field} is the formula '{cell}', which has no stored value. "
            "Open the table in a spreadsheet program and save it."
        )


def _remove_zero_decimals(cell: str) -> str:
    """Convert `7.00` to `7`, because an integer column with a missing value is often saved as floats."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)
