"""The export of settled cases, as `--data` reads it."""

import hashlib
import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests import scans
from tests.runs.test_format2 import FIXTURE_DIRECTORY
from tests.serving.review_cases import generate_noise, serve_scan
from tumorboard import TumorboardError
from tumorboard.audit.groups import compute_known_groups
from tumorboard.data.decoder import decode_image
from tumorboard.data.options import ColumnNames
from tumorboard.data.splits import split_train_test
from tumorboard.pipeline.warm_start import SourceRun
from tumorboard.runs.run import SPLIT_FILE, Run
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.review_case import SettleRequest
from tumorboard.serving.review_export import export_settled_cases
from tumorboard.storage.path import StoragePath

VOLUME = scans.encode_nifti(generate_noise(0, (4, 32, 32), np.uint16).astype(np.float32) / 7)


@pytest.fixture
def prediction_log(tmp_path):
    return PredictionLog(StoragePath.from_location(tmp_path / "runs"))


@pytest.fixture
def settle_scan(prediction_log):
    """Serves a scan as `serve_scan` does, settles it with `label` and `decision`, and returns its ID."""

    def settle_scan(scan, label="meningioma", case_id=None, decision=None, **options):
        record = serve_scan(prediction_log, scan, case_id, **options)
        prediction_log.review_queue.settle_case(record.id, SettleRequest(label=label, **decision or {}))
        return record.id

    return settle_scan


@pytest.fixture
def export_entries(prediction_log, tmp_path):
    """Exports the queue, and returns the manifest entries that `--data` reads from the export."""

    def export_entries():
        export_settled_cases(prediction_log.review_queue, tmp_path / "reviewed")
        return scans.read_sources(tmp_path / "reviewed").entries

    return export_entries


def encode_patient_dicom(seed, patient):
    return scans.encode_dicom(generate_noise(seed, dtype=np.uint16), PatientID=patient)


def test_export_has_the_reviewers_labels_and_names_what_it_leaves_out(
    prediction_log, settle_scan, command, tmp_path
):
    expected_labels = {settle_scan(0, "meningioma"): "meningioma", settle_scan(1, "no_tumor"): "no_tumor"}
    serve_scan(prediction_log, 2)
    prediction_log.review_queue.reopen_case(settle_scan(3))
    settle_scan(4, None)
    settle_scan(5, keep_images=False)

    output = command("review", "--export", tmp_path / "reviewed", "--storage", tmp_path / "runs")
    entries = scans.read_sources(tmp_path / "reviewed").entries
    assert {entry.path.stem: entry.label for entry in entries} == expected_labels
    assert "Wrote 2 settled cases" in output
    assert "Left out 1 case settled as none of the classes." in output
    assert "Left out 1 case without images." in output


@pytest.mark.parametrize(
    "scan",
    [
        scans.encode_png(generate_noise(0)),
        scans.encode_png(generate_noise(0, (32, 40, 3))),
        encode_patient_dicom(0, "P"),
        VOLUME,
    ],
    ids=["gray", "color", "16-bit DICOM", "float volume"],
)
def test_exported_pixels_equal_the_uploaded_ones(settle_scan, export_entries, scan):
    settle_scan(scan, by_study=True)
    entries = export_entries()
    expected_frames = [decode_image(scan, frame=index) for index in range(4 if scan == VOLUME else 1)]
    assert len(entries) == len(expected_frames)
    assert all(bool(entry.study) == (scan == VOLUME) for entry in entries)
    for entry, expected in zip(entries, expected_frames, strict=True):
        pixels = decode_image(entry.path, frame=entry.frame)
        np.testing.assert_array_equal(pixels, expected, strict=True)


@pytest.mark.parametrize(("chosen_index", "expected_index"), [(None, 1), (3, 3)])
def test_volume_of_a_slice_model_gives_only_the_labeled_slice(
    settle_scan, export_entries, chosen_index, expected_index
):
    settle_scan(VOLUME, decision={"slice": chosen_index})
    (entry,) = export_entries()
    np.testing.assert_array_equal(decode_image(entry.path), decode_image(VOLUME, frame=expected_index))


def test_study_may_have_slices_of_several_sizes_and_types(settle_scan, export_entries):
    pages = [generate_noise(0), generate_noise(1, (48, 40), np.uint16), generate_noise(2, (32, 32, 3))]
    first_page, *other_pages = map(Image.fromarray, pages)
    buffer = io.BytesIO()
    first_page.save(buffer, "TIFF", save_all=True, append_images=other_pages)
    settle_scan(buffer.getvalue(), by_study=True)
    for entry, expected in zip(export_entries(), pages, strict=True):
        np.testing.assert_array_equal(decode_image(entry.path, frame=entry.frame).squeeze(), expected)


def test_export_is_read_under_the_column_names_of_other_data(settle_scan, export_entries, tmp_path):
    settle_scan(0, case_id="A17")
    columns = {field: f"my {field}" for field in ColumnNames.model_fields}
    assert export_entries() == scans.read_sources(tmp_path / "reviewed", columns=columns).entries


def test_scan_that_was_settled_under_two_models_has_its_latest_label(settle_scan, export_entries):
    settle_scan(0, "glioma", model="first@0")
    settle_scan(0, "no_tumor", model="second@0", keep_images=False)
    assert [entry.label for entry in export_entries()] == ["no_tumor"]


def test_cases_of_one_patient_share_a_pseudonym(settle_scan, export_entries, tmp_path):
    expected_groups = [
        {
            settle_scan(encode_patient_dicom(0, "Jane-7"), case_id="A1"),
            settle_scan(encode_patient_dicom(1, "JANE-7 "), case_id="A2"),
            settle_scan(2, case_id="A1"),
            settle_scan(3, decision={"patient": "jane-7"}),
        },
        {settle_scan(4, filename="sub-01_T1w.png"), settle_scan(5, filename="sub-01_T2w.png")},
        {settle_scan(6, case_id="B"), settle_scan(7, case_id="B")},
        {settle_scan(encode_patient_dicom(8, "Anonymous"))},
        {settle_scan(encode_patient_dicom(9, "Anonymous"))},
    ]
    entries = export_entries()
    stems = pd.Series([entry.path.stem for entry in entries])
    groups = [set(group) for _, group in stems.groupby(compute_known_groups(entries))]
    assert sorted(map(sorted, groups)) == sorted(map(sorted, expected_groups))
    assert not any(b"jane" in path.read_bytes().lower() for path in tmp_path.rglob("*.*") if path.is_file())


def test_entered_patient_survives_a_changed_label(prediction_log, settle_scan, export_entries):
    settle_scan(encode_patient_dicom(0, "P7"))
    prediction_log.review_queue.reopen_case(settle_scan(1, "glioma", decision={"patient": "P7"}))
    settle_scan(1, "meningioma")
    first_entry, second_entry = export_entries()
    assert first_entry.patient == second_entry.patient != ""


def test_extended_run_keeps_its_test_set_and_trains_on_no_test_patient(prediction_log, settle_scan, tmp_path):
    def hash_file(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    old_table = pd.DataFrame(
        {"path": f"{index}.png", "label": ["glioma", "meningioma"][index % 2], "patient": f"P{index}"}
        | {"side": "test" if index < 4 else "train"}
        for index in range(12)
    )
    scans.write_files(
        tmp_path, {f"{index}.png": scans.encode_png(generate_noise(index)) for index in range(12)}
    )
    old_table.drop(columns="side").to_csv(tmp_path / "old.csv", index=False)
    parent = SourceRun(Run(prediction_log.storage, "first"))
    hashes = [hash_file(tmp_path / path) for path in old_table["path"]]
    parent.run.directory.write_table(SPLIT_FILE, old_table.assign(hash=hashes))
    test_patient_ids = {
        settle_scan(encode_patient_dicom(20, "P0")),
        settle_scan(21, decision={"patient": "p1"}),
        settle_scan(22, case_id="P2"),
        settle_scan(encode_patient_dicom(19, "P-002b")),
    }
    training_ids = {settle_scan(encode_patient_dicom(23, "P5")), *map(settle_scan, range(24, 34))}
    test_image_id = settle_scan(3)  # The same file as the test image 3.png.
    export_settled_cases(prediction_log.review_queue, tmp_path / "reviewed")
    assert hash_file(tmp_path / f"reviewed/images/{test_image_id}.png") == hashes[3]

    manifest = scans.read_sources(tmp_path / "reviewed", tmp_path / "old.csv", classes={"glioma": "glioma"})
    image_keys = pd.DataFrame({"hash": [hash_file(entry.path) for entry in manifest.entries]})
    sides = parent.find_previous_sides(manifest, image_keys)
    split = split_train_test(manifest, compute_known_groups(manifest.entries), sides == "test")
    stems = np.array([entry.path.stem for entry in manifest.entries])
    assert "" not in sides  # The search would sample test groups from rows without a side.
    assert sorted(stems[split.test]) == ["0", "1", "2", "3"]
    assert training_ids <= set(stems[split.train])
    assert test_patient_ids.isdisjoint(stems[split.train])


def test_settled_case_of_the_released_version_is_exported(export_entries, tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "storage/@served", tmp_path / "runs/@served")
    (entry,) = export_entries()
    assert entry.label == "glioma"
    stored_image = decode_image(tmp_path / f"runs/@served/images/{entry.path.name}")
    np.testing.assert_array_equal(decode_image(entry.path), stored_image)


def test_export_overwrites_nothing_and_writes_no_empty_source(prediction_log, settle_scan, tmp_path):
    queue = prediction_log.review_queue
    with pytest.raises(TumorboardError, match="No case has been settled"):
        export_settled_cases(queue, tmp_path / "reviewed")
    settle_scan(0, keep_images=False)
    with pytest.raises(TumorboardError, match="keep_images=true"):
        export_settled_cases(queue, tmp_path / "reviewed")
    assert not (tmp_path / "reviewed").exists()
    with pytest.raises(TumorboardError, match="not an empty directory"):
        export_settled_cases(queue, tmp_path)
