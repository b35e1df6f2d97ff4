"""The files that `tumorboard explain` writes."""

import json

import numpy as np
import pytest

from tests import scans
from tumorboard import TumorboardError
from tumorboard.data.phantoms import generate_example_png


@pytest.fixture
def run_explain(searched, command, tmp_path):
    """`run_explain(*arguments)` explains with the model `first`, and returns the output directory."""

    def run_explain(*arguments):
        output_directory = tmp_path / "output"
        command("explain", "first", *arguments, "--out", output_directory, "--storage", searched.storage)
        return output_directory

    return run_explain


@pytest.fixture
def mixed_inputs(tmp_path):
    """A directory with the same three slices as a DICOM series and as a NIfTI volume, and with one PNG."""
    slices, _ = scans.generate_study("glioma", 0, slice_count=3)
    files = {"volume.nii.gz": scans.encode_nifti(slices), "image.png": generate_example_png()}
    scans.write_files(tmp_path / "input", scans.make_dicom_series("P", slices) | files)
    return tmp_path / "input"


def test_inputs_with_equal_stems_get_distinct_outputs(run_explain, tmp_path):
    scans.write_files(tmp_path, dict.fromkeys(["a/1.png", "b/1.png", "b/1.bmp"], generate_example_png()))
    output_directory = run_explain("--method=gradcam", tmp_path / "a", tmp_path / "b")
    written = {path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.*")}
    assert written == {
        f"{stem}.gradcam.{suffix}" for stem in ("a/1", "b/1.png", "b/1.bmp") for suffix in ("png", "npy")
    }


def test_readable_images_are_explained_and_each_failure_is_named(run_explain, tmp_path):
    png = generate_example_png()
    scans.write_files(tmp_path / "input", {"a.png": png[:500], "b.png": png, "c.png": png[:4], "d.png": png})
    with pytest.raises(TumorboardError, match=r"(?s)2 images can't be used(?=.*a\.png)(?=.*c\.png)"):
        run_explain("--method=canny", *sorted((tmp_path / "input").iterdir()))
    assert {path.name for path in (tmp_path / "output").glob("*.png")} == {"b.canny.png", "d.canny.png"}


def test_volume_requires_a_slice_number(run_explain, mixed_inputs):
    with pytest.raises(TumorboardError, match="--slice from 0 to 2"):
        run_explain(mixed_inputs, "--method=gradcam")


def test_slice_number_selects_the_same_slice_of_a_volume_and_a_series(run_explain, mixed_inputs):
    output_directory = run_explain(mixed_inputs, "--method=gradcam", "--slice=2")
    heatmaps = {
        path.name.removesuffix(".gradcam.npy"): np.load(path) for path in output_directory.glob("*.npy")
    }
    assert set(heatmaps) == {"IM1001", "volume.nii.2", "image"}
    np.testing.assert_allclose(heatmaps["IM1001"], heatmaps["volume.nii.2"], atol=0.01)


def test_member_shap_writes_values_waterfalls_and_a_summary(run_explain, model, tmp_path):
    scans.write_files(
        tmp_path / "input", {f"{index}.png": scans.make_phantom_png(index) for index in range(3)}
    )
    output_directory = run_explain(tmp_path / "input", "--method=member-shap")
    shap = json.loads((output_directory / "0.member-shap.json").read_text())
    prediction = model.predict(scans.make_phantom_png(0))
    assert shap["base"] + sum(shap["values"].values()) == pytest.approx(
        prediction.probabilities[prediction.label]
    )
    assert {path.name for path in output_directory.glob("*.png")} == {
        "member-shap-summary.png",
        *(f"{index}.member-shap.png" for index in range(3)),
    }
