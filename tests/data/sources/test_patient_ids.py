from pathlib import Path

from tests.scans import read_sources, write_files
from tumorboard.data.manifest import ManifestEntry
from tumorboard.data.sources.patient_ids import find_placeholder_ids


def make_entries(*patients):
    """Return one entry per patient ID, with alternating labels."""
    return [ManifestEntry(Path(), "ab"[row % 2], patient) for row, patient in enumerate(patients)]


def test_words_for_an_unknown_patient_are_placeholders():
    expected = {"Anonymous", "ANONYMIZED", "Patient_ID", "?", "unknown"}
    assert find_placeholder_ids(make_entries(*sorted(expected), "anon12", "P1", "0")) == expected


def test_sentinel_id_with_many_images_is_a_placeholder():
    assert find_placeholder_ids(make_entries(*["000"] * 9, "1", "2", "3")) == {"000"}


def test_sentinel_id_with_a_typical_image_count_is_not_a_placeholder():
    assert find_placeholder_ids(make_entries("0", "0", "1", "1", "2", "2")) == set()


def test_id_of_all_entries_is_a_placeholder():
    assert find_placeholder_ids(make_entries("MR1", "MR1", "MR1")) == {"MR1"}


def test_stray_file_does_not_disable_the_patient_directories(tmp_path):
    names = [f"{'ab'[index % 2]}/s{index}/1.png" for index in range(8)]
    write_files(tmp_path, dict.fromkeys([*names, "a/stray.png"], b""))
    assert {entry.patient for entry in read_sources(tmp_path).entries} == {
        "",
        *(f"s{index}" for index in range(8)),
    }
