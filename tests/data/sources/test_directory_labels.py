"""Datasets whose labels are in tables, beside directories that are not classes."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.scans import make_phantom_png, read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data.options import DataOptions
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace

PNG = make_phantom_png()
SPLIT_IMAGES = "train/1.png train/2.png valid/1.png test/1.png"
SPLIT_ROWS = ["train/1.png a train", "train/2.png b train", "valid/1.png b train", "test/1.png a test"]
SPLIT_TABLES = {
    "roboflow": {
        "train/_classes.csv": "filename, a, b, Unlabeled\n1.png, 1, 0, 0\n2.png, 0, 1, 0\n3.png, 0, 0, 1",
        "valid/_classes.csv": "filename, a, b\n1.png, 0, 1",
        "test/_classes.csv": "filename, a, b\n1.png, 1, 0",
    },
    "hugging face": {
        "train/metadata.csv": "file_name,label\n1.png,a\n2.png,b",
        "valid/metadata.jsonl": '{"file_name": "1.png", "label": "b"}',
        "test/metadata.csv": "file_name,label\n1.png,a",
    },
    "kaggle": {
        "train.csv": "id,label\n1,a\n2,b",
        "val_labels.csv": "id,label\n1,b",
        "test.csv": "id,label\n1,a",
        "sample_submission.csv": "id,label\n1,b",
    },
    "split column": {"labels.csv": "id,label,split\n1,a,train\n2,b,train\n1,b,val\n1,a,test"},
}


def write_dataset(root, images, tables):
    """Write a phantom to each of the space-separated paths in `images`, and the text of `tables`."""
    table_files = {name: text.encode() for name, text in tables.items()}
    return write_files(root, dict.fromkeys(images.split(), PNG) | table_files)


def read_rows(root, **options):
    """Return the path, label, split and patient of each entry, separated by spaces."""
    return [
        " ".join(
            filter(None, [entry.path.relative_to(root).as_posix(), entry.label, entry.split, entry.patient])
        )
        for entry in read_sources(root, **options).entries
    ]


@pytest.mark.parametrize("layout", SPLIT_TABLES)
def test_tables_label_split_directories(tmp_path, layout):
    assert read_rows(write_dataset(tmp_path, SPLIT_IMAGES, SPLIT_TABLES[layout])) == SPLIT_ROWS


@pytest.mark.parametrize("test_table", ["id\n1", "id,label\n1,"])
def test_unlabeled_test_table_defines_no_split(tmp_path, test_table):
    write_dataset(tmp_path, SPLIT_IMAGES, {"train.csv": "id,label\n1,a\n2,b", "test.csv": test_table})
    assert read_rows(tmp_path) == ["train/1.png a", "train/2.png b"]


def test_bids_participants_are_patients(tmp_path):
    table = "participant_id\tdiagnosis\nsub-01\ta\n02\tb"
    write_dataset(tmp_path, "sub-01/anat/1.png sub-02/anat/1.png", {"participants.tsv": table})
    assert read_rows(tmp_path) == ["sub-01/anat/1.png a sub-01", "sub-02/anat/1.png b 02"]


def test_directories_that_a_table_lists_as_ids_are_not_classes(tmp_path):
    images = "train/00001/T1/1.png train/00002/T1/1.png"
    write_dataset(tmp_path, images, {"train_labels.csv": "BraTS21ID,MGMT_value\n1,0\n2,1"})
    with pytest.raises(TumorboardError, match=r"train_labels\.csv.*data\.columns\.path=NAME"):
        read_sources(tmp_path)
    rows = read_rows(tmp_path, columns={"path": "BraTS21ID", "label": "MGMT_value"})
    assert rows == ["train/00001/T1/1.png 0", "train/00002/T1/1.png 1"]


@pytest.mark.parametrize("path_suffix", ["", "/t1/1.png"])
def test_table_above_a_wrapper_labels_numbered_directories(tmp_path, path_suffix):
    rows = [f"images/P{number}{path_suffix},{label}" for number, label in enumerate("aab")]
    images = " ".join(f"images/P{number}/t1/1.png" for number in range(3))
    write_dataset(tmp_path, images, {"labels.csv": "\n".join(["path,label", *rows])})
    assert [entry.label for entry in read_sources(tmp_path).entries] == ["a", "a", "b"]


@pytest.mark.parametrize(
    "table",
    ["path,label\nno/1.png,0\nyes/1.png,1", "path,label\nno/1.png,a\nyes/1.png,b\nyes/2.png,c", "a,b"],
)
def test_class_directories_take_precedence_over_a_compatible_table(tmp_path, table):
    manifest = read_sources(write_dataset(tmp_path, "no/1.png yes/1.png yes/2.png", {"labels.csv": table}))
    assert manifest.classes == ("no", "yes")
    assert "Read the class directories, not labels.csv" in manifest.notes[0]


@pytest.mark.parametrize(
    ("images", "tables", "expected_message"),
    [
        (SPLIT_IMAGES, {}, "are splits, not classes"),
        ("sub-01/1.png sub-02/1.png", {}, "are patients, not classes"),
        ("train/01/1.png train/02/1.png test/03/1.png", {}, "are patients, not classes"),
        (SPLIT_IMAGES, {"labels.csv": "id,label\n1,a"}, "row 2: 1 matches both test/1.png and train/1.png"),
        (
            SPLIT_IMAGES,
            dict.fromkeys(["a.csv", "b.csv"], "id,label\n2,a"),
            "several label tables: a.csv, b.csv",
        ),
        (SPLIT_IMAGES, {"train.csv": "id,a,b\n1,1,1\n2,0,1\n2,0,1"}, "row 2: it marks a and b"),
        (
            "axial/1.png axial/2.png coronal/3.png coronal/4.png",
            {"labels.csv": "id,label\n1,a\n2,b\n3,a\n4,b"},
            "other labels .* data.classes.axial=axial",
        ),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, images, tables, expected_message):
    with pytest.raises(TumorboardError, match=expected_message):
        read_sources(write_dataset(tmp_path, images, tables))


def test_class_mapping_makes_split_names_classes(tmp_path):
    write_dataset(tmp_path, "train/1.png test/1.png", {})
    assert read_sources(tmp_path, classes={"test": "test"}).classes == ("test", "train")


def test_missing_image_is_not_replaced_by_a_mask_or_by_another_split(tmp_path):
    write_dataset(tmp_path, "train/1.png train/masks/2.png test/2.png", {"train.csv": "id,label\n1,a\n2,b"})
    with pytest.raises(TumorboardError, match="row 3: 2 does not exist"):
        read_sources(tmp_path / "train.csv")


def test_id_is_not_confused_with_a_class_directory(tmp_path):
    write_dataset(tmp_path, "0/1.png 0/2.png 1/3.png", {"labels.csv": "id,label\n1,a\n2,a\n3,b"})
    assert [entry.path.name for entry in read_sources(tmp_path / "labels.csv").entries] == [
        "1.png",
        "2.png",
        "3.png",
    ]


def test_parquet_shards_give_images_class_names_and_splits(tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["b", "a"]}}}})}
    labels_by_shard = {"train-00000-of-00002": 0, "train-00001-of-00002": 1, "test-00000-of-00001": 1}
    (tmp_path / "data").mkdir()
    for shard, label in labels_by_shard.items():
        columns = {"image": [{"bytes": PNG + shard.encode(), "path": None}], "label": [label]}
        parquet.write_table(pa.table(columns, metadata=metadata), tmp_path / f"data/{shard}.parquet")
    with Workspace() as workspace:
        entries = read_manifest([tmp_path], DataOptions(), workspace).entries
        assert [entry.path.read_bytes() for entry in entries] == [
            PNG + name.encode() for name in labels_by_shard
        ]
    assert [(entry.label, entry.split) for entry in entries] == [
        ("b", "train"),
        ("a", "train"),
        ("a", "test"),
    ]


def test_file_names_provide_patient_ids(tmp_path):
    images = "a/sub-01_T1w.png a/sub-01_T2w.png a/sub-acute.png b/patient_12/3.png"
    entries = read_sources(write_dataset(tmp_path / "subject1", images, {})).entries
    assert [entry.patient for entry in entries] == ["sub-01", "sub-01", "", "patient_12"]
