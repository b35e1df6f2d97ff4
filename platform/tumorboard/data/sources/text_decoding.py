"""Decodes the text files that users write: label tables and search spaces."""

import math

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode_text(content: bytes) -> str:
    """Return `content` as text without a byte order mark. Raise `ValueError` for another encoding."""
    # The sample of one byte and the infinite threshold disable guessing from the language of the text, so
    # only the byte order mark and the validity of the bytes decide.
    match = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):  # UTF-16 without a byte order mark is valid UTF-8
        raise ValueError("it is not UTF-8, Windows-1252, or UTF-16 with a byte order mark. Save it as UTF-8")
    return str(match)
