"""Splits the text header of a NRRD or MetaImage file from its voxels.

Such a header can name any file on this machine as its data. The name is therefore removed before a library
sees the header, and `file_pairs` decides whether the file may be read.
"""

import re
from typing import NamedTuple

MAX_HEADER_BYTES = 2**20

_NRRD_DATA_FILE_PATTERN = re.compile(rb"\s*data\s*file\s*:(.*)", re.IGNORECASE)
_METAIMAGE_DATA_FILE_PATTERN = re.compile(rb"ElementDataFile[ \t]*[=:]?([^\n]*)\n?")
_METAIMAGE_START_PATTERN = re.compile(rb"\s*(ObjectType|NDims|Comment|DimSize|Element\w+|BinaryData\w*)\s*=")


class TextHeader(NamedTuple):
    """A parsed header."""

    format: str  # "NRRD" or "MetaImage"
    content: bytes  # a header that declares that the voxels follow it directly
    stored_length: int  # of the header in the file, in bytes
    data_file: str  # the file with the voxels, or "" if they follow the header


def has_text_header(prefix: bytes) -> bool:
    """Return whether `prefix` is the start of a NRRD or MetaImage file."""
    return prefix.startswith(b"NRRD000") or bool(_METAIMAGE_START_PATTERN.match(prefix))


def parse_text_header(prefix: bytes) -> TextHeader:
    """Parse the header in `prefix`, which is the first `MAX_HEADER_BYTES` of a file."""
    if prefix.startswith(b"NRRD"):
        end = re.search(rb"\n\r?\n", prefix)  # a detached header may end without the empty line
        lines = list(filter(None, prefix[: end.start() if end else None].splitlines()))
        data_files = [match[1] for match in map(_NRRD_DATA_FILE_PATTERN.match, lines) if match]
        content = b"\n".join(line for line in lines if not _NRRD_DATA_FILE_PATTERN.match(line)) + b"\n\n"
        data_file = b" ".join(data_files).strip().decode()
        return TextHeader("NRRD", content, end.end() if end else len(prefix), data_file)
    match = _METAIMAGE_DATA_FILE_PATTERN.search(prefix)
    if not match:
        raise ValueError("its header has no ElementDataFile, and may be truncated")
    data_file = match[1].strip().decode()
    content = prefix[: match.start()] + b"ElementDataFile = LOCAL\n"
    return TextHeader("MetaImage", content, match.end(), "" if data_file.upper() == "LOCAL" else data_file)
