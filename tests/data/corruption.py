"""Corrupts files for the fuzz tests."""

from hypothesis import strategies as st

# Each edit is (position as a fraction of the file's length, replacement bytes).
BYTE_EDITS = st.lists(
    st.tuples(st.floats(0, 1, exclude_max=True), st.binary(min_size=1, max_size=4)), max_size=6
)


def corrupt_bytes(content, edits, length_fraction):
    """Apply `edits` to `content`, and truncate the result to `length_fraction` of its length."""
    content = bytearray(content)
    for position, replacement in edits:
        offset = int(position * len(content))
        content[offset : offset + len(replacement)] = replacement
    return bytes(content[: int(length_fraction * len(content))])
