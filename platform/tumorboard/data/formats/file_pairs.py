"""Joins a header file and its separate data file into one self-contained file.

The header (`.hdr`, `.mhd` or `.nhdr`) stands for the pair wherever files are listed.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from tumorboard.data.formats.protocol import check_byte_limit
from tumorboard.data.formats.text_headers import MAX_HEADER_BYTES, TextHeader, parse_text_header

# The usual suffixes of the files that accompany each kind of header.
DATA_SUFFIXES = {
    ".hdr": (".img", ".img.gz", ".mat"),
    ".mhd": (".raw", ".zraw"),
    ".nhdr": (".raw", ".raw.gz"),
}


def find_header_file(path: Path) -> Path | None:
    """Return `path` if it is the header of a pair, the header beside an `.img` file, or else None."""
    if path.suffix.casefold() in DATA_SUFFIXES:
        return path
    if path.name.endswith((".img", ".img.gz")):
        header_path = path.with_name(path.name.removesuffix(".gz")).with_suffix(".hdr")
        return header_path if header_path.is_file() else None
    return None


def join_pair(header_path: Path) -> bytes:
    """Return the content of a single file that is equivalent to the pair of `header_path`."""
    if header_path.suffix.casefold() == ".hdr":
        from tumorboard.data.formats.nifti import convert_pair

        header_path.stat()  # a missing header is reported like any other missing file
        if not any(path.is_file() and path.suffix != ".mat" for path in list_usual_data_files(header_path)):
            raise ValueError(f"its data file, {header_path.stem}.img, is missing")
        return convert_pair(header_path)
    header = _read_text_header(header_path)
    if not header.data_file:
        check_byte_limit(header_path.stat().st_size)
        return header_path.read_bytes()
    data_path = _get_data_path(header_path, header)
    if not data_path.is_file():
        raise ValueError(f"its data file, {data_path.name}, is not in the header's directory")
    check_byte_limit(data_path.stat().st_size)
    return header.content + data_path.read_bytes()


def list_usual_data_files(path: Path) -> list[Path]:
    """Return the paths that usually accompany the header `path`, whether or not they exist."""
    suffixes = DATA_SUFFIXES.get(path.suffix.casefold(), ())
    return [path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix) for suffix in suffixes]


def find_data_files(files: Iterable[Path]) -> set[Path]:
    """Return the paths that the headers among `files` stand for."""
    data_files = set()
    for file in files:
        if file.name.casefold().endswith(".hdr"):
            data_files.update(list_usual_data_files(file))
        elif file.name.casefold().endswith((".mhd", ".nhdr")):
            with suppress(OSError, ValueError):  # decoding reports an unreadable header later
                data_files.add(_get_data_path(file, _read_text_header(file)))
    return {file for file in data_files if file.suffix.casefold() not in DATA_SUFFIXES}


def _read_text_header(path: Path) -> TextHeader:
    with path.open("rb") as file:
        return parse_text_header(file.read(MAX_HEADER_BYTES))


def _get_data_path(header_path: Path, header: TextHeader) -> Path:
    """Return the data file beside the header. A directory in its name is ignored, because it is untrusted."""
    if header.data_file.startswith("LIST") or "%" in header.data_file:
        raise ValueError("its voxels are stored in several files. Convert it to NIfTI")
    return header_path.parent / PureWindowsPath(header.data_file).name
