"""The input that the commands after a search suggest."""

from pathlib import Path

import pytest

from tumorboard.cli.example_input import find_study_directory


@pytest.mark.parametrize(
    ("paths", "other_paths", "expected"),
    [
        (["p1/p1_t1.nii"], ["p2/p2_t1.nii"], Path("p1")),
        (["a/p1/t1/1.dcm", "a/p1/t1/2.dcm"], ["a/p2/t1/1.dcm"], Path("a/p1")),
        (["p1/visit1/t1.nii"], ["p1/visit2/t1.nii"], Path("p1/visit1")),
        (["a/p1_t1.nii"], ["a/p2_t1.nii"], None),
    ],
)
def test_study_directory_contains_no_other_study(paths, other_paths, expected):
    assert find_study_directory(paths, other_paths) == expected
