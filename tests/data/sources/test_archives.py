import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corruption import BYTE_EDITS, corrupt_bytes
from tests.scans import encode_zip, make_phantom_png, read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data.sources.archives import extract_zip

VALID_ZIP = encode_zip({"a/1.png": b"1", "b/2.png": b"2"})


@pytest.mark.parametrize(
    "name", ["../outside.png", "a/../../outside.png", "..\\outside.png", "C:/outside.png", "/outside.png"]
)
def test_member_outside_the_output_directory_is_rejected_before_any_write(tmp_path, name):
    write_files(tmp_path, {"a.zip": encode_zip({"valid.png": b"", name: b""})})
    with pytest.raises(TumorboardError, match="points outside"):
        extract_zip(tmp_path / "a.zip", tmp_path / "nested/output", "a.zip")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a.zip"]


def test_excessive_compression_ratio_is_rejected_before_any_write(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/1.png", b"")
        archive.filelist[0].file_size = 2**31
    with pytest.raises(TumorboardError, match="2,048 MiB, and the limit for an archive of its size is 256"):
        extract_zip(tmp_path / "a.zip", tmp_path / "output", "a.zip")
    assert not list((tmp_path / "output").iterdir())


def test_utf8_names_without_the_utf8_flag_are_decoded(tmp_path):
    # macOS writes such archives. zipfile would set the flag, so the name is replaced afterwards.
    content = encode_zip(dict.fromkeys(["mXXningiome/1.png", "b/2.png"], make_phantom_png()))
    write_files(tmp_path, {"a.zip": content.replace(b"mXXning", "méning".encode())})
    assert read_sources(tmp_path / "a.zip").classes == ("b", "méningiome")


@settings(max_examples=150)
@given(edits=BYTE_EDITS, length_fraction=st.sampled_from([1, 1, 0.9]))
def test_corrupt_zip_is_extracted_or_raises_a_tumorboard_error(tmp_path_factory, edits, length_fraction):
    directory = tmp_path_factory.mktemp("fuzz")
    (directory / "a.zip").write_bytes(corrupt_bytes(VALID_ZIP, edits, length_fraction))
    with suppress(TumorboardError):
        extract_zip(directory / "a.zip", directory / "output", "a.zip")
    assert {path.name for path in directory.iterdir()} <= {"a.zip", "output"}
