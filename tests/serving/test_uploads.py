"""Which of a request's files become cases, and the pixels that the viewer gets from them."""

import nibabel
import numpy as np
import pytest

from tests import scans
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError
from tumorboard.serving.messages import Upload
from tumorboard.serving.server_config import ServerSettings
from tumorboard.serving.study_images import SliceImage, StudyImages
from tumorboard.serving.uploads import read_uploaded_cases

SLICES, _ = scans.generate_study("glioma", 0, slice_count=3)
SERIES = scans.make_dicom_series("P", SLICES, description="Jane t1 post")


@pytest.fixture
def read_cases():
    with Workspace() as workspace:
        yield lambda files: read_uploaded_cases(
            [Upload(*item) for item in files.items()], workspace, (), False, ServerSettings()
        )


@pytest.mark.parametrize(
    "name", ["Thumbs.db", "a\\Thumbs.db", ".DS_Store", "._IM1001", "desktop.ini", "README.txt", "viewer.exe"]
)
def test_file_without_a_scan_is_left_out_of_a_series(read_cases, name):
    (case,), notes = read_cases(SERIES | {name: b"not a scan"})
    assert len(case.slices) == len(SLICES)
    assert notes == ["Left out 1 file without a scan."]


@pytest.mark.parametrize("name", ["IM1004", "4.dcm", "1.2.840.4"])
def test_damaged_slice_rejects_its_series(read_cases, name):
    with pytest.raises(TumorboardError, match=name):
        read_cases(SERIES | {name: bytes(200)})


def test_only_system_files_are_left_out_of_a_batch_of_images(read_cases):
    png = scans.make_phantom_png()
    cases, _ = read_cases({"a.png": png, "Thumbs.db": b"cache", ".b.png": png})
    assert [case.name for case in cases] == ["a.png", ".b.png"]
    with pytest.raises(TumorboardError, match=r"notes\.txt"):
        read_cases({"a.png": png, "notes.txt": b"text"})


def test_study_images_keep_each_series_and_its_pixels_without_the_patient(read_cases):
    (case,), _ = read_cases(SERIES | scans.make_dicom_series("P", SLICES[:2] // 2, 2, "Jane"))
    content = StudyImages.from_case(case).anonymize().to_bytes()
    images = StudyImages.from_bytes(content)
    assert b"Jane" not in content
    assert [(series.name, len(series.slices)) for series in images.series] == [
        ("T1 POST", 3),
        ("Series 2", 2),
    ]
    for image, case_slice in zip(images.slices, case.slices, strict=True):
        np.testing.assert_array_equal(image.decode(), case_slice.decode_image(), strict=True)


def test_slices_have_the_plane_and_pixel_shape_that_their_file_states(read_cases):
    volume = nibabel.Nifti1Image(np.ones((3, 32, 32), np.uint8), np.diag([6.0, 1, 1.25, 1])).to_bytes()
    cases, _ = read_cases({"sagittal.nii": volume, "scan.png": scans.make_phantom_png()})
    images = [StudyImages.from_case(case).slices[0] for case in cases]
    assert [(image.plane, image.aspect_ratio) for image in images] == [("sagittal", 1.25), ("", 1)]


@pytest.mark.parametrize("values", [[0, 65_535], [0, 65_536], [0.25, 3], [-1, 3]])
def test_slice_image_is_lossless(values):
    pixels = np.array(values, np.float32).reshape(2, 1, 1)
    np.testing.assert_array_equal(SliceImage.from_pixels(pixels, 0).decode(), pixels, strict=True)
