"""One scan gives the same slices in every format. SimpleITK and nibabel convert it independently."""

import gzip
import io
import itertools
from importlib.resources import files as get_package_files

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from tests.scans import encode_dicom, make_frame_groups, read_frames, write_files
from tumorboard.data.case_reader import find_cases
from tumorboard.data.decoder import open_scan
from tumorboard.data.formats.geometry import choose_slice_axis
from tumorboard.data.sources.workspace import Workspace

SLICES = np.random.default_rng(0).integers(1, 1000, (12, 16, 16), np.uint16)
SLICES[:, 0, 0] = 0
# The LPS directions along a row, down a column and towards the next slice of upright slices.
PLANES = {
    "axial": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "coronal": [[1, 0, 0], [0, 0, -1], [0, -1, 0]],
    "sagittal": [[0, 1, 0], [0, 0, -1], [-1, 0, 0]],
}
TILT = Rotation.from_euler("xyz", [12, -8, 15], degrees=True).as_matrix()
ORIGIN = np.array([-20.0, 31, 7])


def make_stored_series(plane, transposed=False, row_step=1, column_step=1):
    """Return (pixels, orientation, position) for each of `SLICES`, as an oblique acquisition stores it."""
    along_row, down_column, normal = np.array(PLANES[plane]) @ TILT.T
    corner = ORIGIN + 15 * (along_row * (column_step < 0) + down_column * (row_step < 0))
    directions = [along_row * column_step, down_column * row_step][:: -1 if transposed else 1]
    pixels = SLICES[:, ::row_step, ::column_step].transpose((0, 2, 1) if transposed else (0, 1, 2))
    return [
        (
            np.ascontiguousarray(frame),
            np.round(directions, 8).ravel().tolist(),
            (corner + index * normal).round(5).tolist(),
        )
        for index, frame in enumerate(pixels)
    ]


def write_series(directory, series):
    files = {
        f"{99 - index}.dcm": encode_dicom(
            pixels,
            Modality="MR",
            SeriesInstanceUID="1.2",
            PixelSpacing=[1, 1],
            ImageOrientationPatient=orientation,
            ImagePositionPatient=position,
        )
        for index, (pixels, orientation, position) in enumerate(series)
    }
    return write_files(directory, files)


def read_case(path):
    with Workspace() as workspace:
        (case,) = find_cases(path, workspace, (), by_study=False)
        return np.stack([case_slice.decode_image()[..., 0] for case_slice in case.slices])


@pytest.mark.parametrize("plane", PLANES)
def test_dicom_frames_are_upright_and_ordered_however_they_are_stored(plane):
    along_row, down_column, normal = np.array(PLANES[plane]) @ TILT.T
    expected_affine = np.column_stack([along_row, down_column, normal, ORIGIN]) * [[-1], [-1], [1]]
    for storage in itertools.product((False, True), (1, -1), (1, -1)):
        series = make_stored_series(plane, *storage)
        series = series[1::2] + series[::2]
        groups = [
            make_frame_groups(
                PlaneOrientationSequence={"ImageOrientationPatient": orientation},
                PlanePositionSequence={"ImagePositionPatient": position},
            )
            for _, orientation, position in series
        ]
        content = encode_dicom(
            np.stack([pixels for pixels, _, _ in series]), PerFrameFunctionalGroupsSequence=groups
        )
        np.testing.assert_array_equal(read_frames(content), SLICES)
        with open_scan(content) as scan:
            assert scan.metadata.plane == plane
            np.testing.assert_allclose(scan.metadata.affine[:3], expected_affine, atol=1e-3)
            directions = [step / np.linalg.norm(step) for step in scan.get_pixel_steps(0)]
            np.testing.assert_allclose(directions, [along_row, down_column], atol=1e-6)


@pytest.mark.parametrize("plane", PLANES)
def test_isotropic_series_and_its_conversions_give_the_same_slices(tmp_path, plane):
    directory = write_series(tmp_path / "dicom", make_stored_series(plane, transposed=True, row_step=-1))
    np.testing.assert_array_equal(read_case(directory), SLICES)

    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    suffixes = ["nii.gz", "nrrd", "nhdr", "mha", "mhd", "hdr"]
    for suffix, is_compressed in itertools.product(suffixes, (False, True)):
        path = tmp_path / f"{suffix}-{is_compressed}" / f"scan.{suffix}"
        path.parent.mkdir()
        SimpleITK.WriteImage(image, path, is_compressed)
        np.testing.assert_array_equal(read_case(path.parent), SLICES, err_msg=suffix)

    reoriented = nibabel.as_closest_canonical(nibabel.load(tmp_path / "nii.gz-True/scan.nii.gz"))
    np.testing.assert_array_equal(read_frames(reoriented.to_bytes()), SLICES)


def test_declared_slice_axis_is_used_for_a_cubic_volume():
    slices = SLICES[:, :12, :12]
    image = nibabel.Nifti1Image(slices.transpose(0, 2, 1), np.diag([1.0, -1, -1, 1]))
    image.header.set_dim_info(slice=0)
    np.testing.assert_array_equal(read_frames(image.to_bytes()), slices)


@pytest.mark.parametrize(
    "shape", [(182, 218, 182), (197, 233, 189), (240, 240, 155), (256,) * 3, (140, 170, 170)]
)
def test_templates_and_cropped_volumes_are_sliced_axially(shape):
    assert choose_slice_axis(shape, np.eye(4)) == 2


def test_patient_orientation_applies_without_direction_cosines():
    content = encode_dicom(SLICES[0, ::-1].copy(), PatientOrientation=["L", "A"])
    np.testing.assert_array_equal(read_frames(content), SLICES[:1])


def test_mosaic_is_split_without_its_unused_tiles():
    tiles = np.concatenate([SLICES[:7], np.zeros((2, 16, 16), np.uint16)])
    mosaic = tiles.reshape(3, 3, 16, 16).swapaxes(1, 2).reshape(48, 48)
    content = encode_dicom(
        mosaic, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"], AcquisitionMatrix=[0, 16, 16, 0]
    )
    np.testing.assert_array_equal(read_frames(content), SLICES[:7])


@pytest.mark.filterwarnings("ignore:The DICOM readers")
def test_siemens_mosaic_matches_nibabel():
    from nibabel.nicom.dicomwrappers import wrapper_from_file

    content = gzip.decompress(
        (get_package_files("nibabel") / "nicom/tests/data/siemens_dwi_1000.dcm.gz").read_bytes()
    )
    wrapper = wrapper_from_file(io.BytesIO(content))
    expected = nibabel.Nifti1Image(wrapper.get_data(), np.diag([-1, -1, 1, 1]) @ wrapper.affine).to_bytes()
    np.testing.assert_array_equal(read_frames(content), read_frames(expected))
    with open_scan(content) as scan, open_scan(expected) as expected_scan:
        np.testing.assert_allclose(scan.metadata.affine, expected_scan.metadata.affine, atol=0.01)
        assert scan.metadata.excluded_kind == "diffusion image"
