"""The same studies in every layout of labeled data."""

import json

import numpy as np
import pytest

from tests.data.studies import (
    MARKERS,
    SHAPE,
    THREE_SEQUENCES,
    decode_manifest,
    encode_volume,
    make_dicom_files,
    make_files,
    make_volume,
    read_marker_levels,
)
from tests.scans import encode_png, generate_study, read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data.dataset import compute_content_hashes, infer_preprocessing
from tumorboard.data.remote_decoding import decode_on_workers
from tumorboard.data.sequences.layout_inference import fit_model_layout

LABELS = {"p1": "a", "p2": "b"}
LEVELS = {"t1": [170, 85, 85], "flair": [85, 170, 85], "t1ce": [85, 85, 170], "t2": [85, 85, 85]}
VOLUMES = np.stack([make_volume(sequence) for sequence in ("flair", "t1ce", "t1")])
BIDS_SUFFIXES = {"t1": "T1w", "flair": "acq-3d_FLAIR", "t1ce": "ce-gad_T1w"}


def make_layout(header, row, make_study_files):
    """Return the files of both patients and a table. `row` has the fields `patient` and `label`."""
    rows = [row.format(patient=patient, label=label) for patient, label in LABELS.items()]
    files = {"labels.csv": "\n".join([header, *rows]).encode()} if header else {}
    for patient, label in LABELS.items():
        files |= make_study_files(patient, label)
    return files


def make_numbered_files(patient, _):
    files = make_files("{}").values()
    return {f"{patient}-{number}.nii": content for number, content in enumerate(files)}


LAYOUTS = {
    "BraTS with a table": ("id,label", "{patient},{label}", lambda p, _: make_files(f"{p}/{p}_{{}}.nii")),
    "BraTS in class directories": ("", "", lambda p, label: make_files(f"{label}/{p}/{p}_{{}}.nii")),
    "flat class directories": ("", "", lambda p, label: make_files(f"{label}/{p}_{{}}.nii")),
    "sequence directories": ("", "", lambda p, label: make_files(f"{label}/{p}/{{}}/image.nii")),
    "BIDS": (
        "participant_id,diagnosis",
        "sub-{patient},{label}",
        lambda p, _: {
            f"sub-{p}/anat/sub-{p}_{BIDS_SUFFIXES[name]}.nii": content
            for name, content in make_files("{}").items()
        },
    ),
    "4D with dataset.json": (
        "path,label",
        "images/{patient}.nii,{label}",
        lambda p, _: {
            f"images/{p}.nii": encode_volume(VOLUMES),
            "dataset.json": json.dumps({"modality": {"0": "FLAIR", "1": "t1gd", "2": "T1w"}}).encode(),
        },
    ),
    "4D with a description": (
        "",
        "",
        lambda p, label: {f"{label}/{p}.nii": encode_volume(VOLUMES, description="FLAIR, T1c, T1")},
    ),
    "a row for each sequence": (
        "patient,sequence,path,label",
        "{patient},T1,{patient}-0.nii,{label}\n{patient},flair,{patient}-1.nii,{label}\n"
        "{patient},T1 post,{patient}-2.nii,{label}",
        make_numbered_files,
    ),
    "a column for each sequence": (
        "patient,T1ce,t1_path,FLAIR,label",
        "{patient},{patient}-2.nii,{patient}-0.nii,{patient}-1.nii,{label}",
        make_numbered_files,
    ),
    "DICOM": (
        "id,label",
        "{patient},{label}",
        lambda p, _: {f"{p}/{name}": content for name, content in make_dicom_files(p).items()},
    ),
    "directories of slices": (
        "id,label",
        "{patient},{label}",
        lambda p, _: {
            f"{p}/{sequence}/{index}.png": encode_png(pixels)
            for sequence in THREE_SEQUENCES
            for index, pixels in enumerate(make_volume(sequence))
        },
    ),
}


def write_brats(root, sequence_lists):
    files = {}
    for index, sequences in enumerate(sequence_lists):
        files |= make_files(f"{'ab'[index % 2]}/p{index}_{{}}.nii", sequences)
    return write_files(root, files)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_patient_is_one_study_with_a_channel_for_each_sequence(tmp_path, layout):
    manifest = read_sources(write_files(tmp_path, make_layout(*LAYOUTS[layout])))
    assert manifest.sequences.names == ("T1", "FLAIR", "T1c")
    assert manifest.case_ids.tolist() == [0] * 8 + [8] * 8
    assert manifest.labels.tolist() == [0] * 8 + [1] * 8
    assert "Found the sequence T1c in 2 of 2 studies" in " ".join(manifest.notes)
    images = [decoded.image for decoded in decode_manifest(manifest)]
    assert [read_marker_levels(image) == LEVELS for image in images] == ([0, 0, 1, 1, 1, 1, 0, 0] * 2)


@pytest.mark.parametrize(
    ("sequences", "channels", "t2_level"),
    [
        (["t2", "t1"], ("T1", "T2", "T1+T2"), [85, 170, 128]),
        ([], ("T1", "FLAIR+T2", "T1c"), [85, 128, 85]),
    ],
)
def test_any_number_of_sequences_gives_three_channels(tmp_path, sequences, channels, t2_level):
    manifest = read_sources(write_brats(tmp_path, [[*THREE_SEQUENCES, "t2"]] * 2), sequences=sequences)
    assert manifest.sequences.channel_names == channels
    assert read_marker_levels(decode_manifest(manifest)[3].image)["t2"] == t2_level


def test_one_selected_sequence_is_read_as_it_is_stored(tmp_path):
    manifest = read_sources(write_brats(tmp_path, [THREE_SEQUENCES] * 2), sequences="t1ce")
    assert {(entry.path.name, entry.stack) for entry in manifest.entries} == {
        ("p0_t1ce.nii", None),
        ("p1_t1ce.nii", None),
    }
    assert "Left out 4 series, such as FLAIR (2), T1 (2)." in manifest.notes


def test_data_with_one_sequence_is_unchanged_and_its_sequence_is_remembered(tmp_path):
    manifest = read_sources(write_brats(tmp_path, [["t1ce"]] * 3))
    assert manifest.entries == read_sources(tmp_path, find_sequences=False).entries
    assert (manifest.sequences.names, manifest.sequences.planes) == (("T1c",), ("axial",))


def test_files_of_different_patients_are_not_joined(tmp_path):
    manifest = read_sources(write_brats(tmp_path, [["t1"], ["t1"], ["flair"], ["flair"]]))
    assert (len(set(manifest.case_ids)), manifest.sequences.names) == (4, ())


def test_directory_with_a_file_for_each_series_is_one_study(tmp_path):
    names = ["3_t1_mpr_tra_p2", "5_t2_tirm_tra_dark-fluid", "12_t1_mpr_tra_KM_iso"]
    write_files(
        tmp_path,
        {f"a/p/{name}.nii": content for name, content in zip(names, make_files("{}").values(), strict=True)},
    )
    assert read_marker_levels(decode_manifest(read_sources(tmp_path))[3].image) == LEVELS


def test_visits_of_one_patient_are_separate_studies(tmp_path):
    files = make_files("a/p1_preop_{}.nii") | make_files("a/p1_postop_{}.nii")
    files |= make_files("b/p2_{}_visit1.nii") | make_files("b/p2_{}_visit2.nii")
    assert len(set(read_sources(write_files(tmp_path, files)).case_ids)) == 4


def test_rows_of_one_study_with_different_labels_are_rejected(tmp_path):
    files = make_layout(*LAYOUTS["a row for each sequence"])
    files["labels.csv"] = files["labels.csv"].replace(b"p1-0.nii,a", b"p1-0.nii,b")
    with pytest.raises(TumorboardError, match="sequences of one study, but differ in their label"):
        read_sources(write_files(tmp_path, files))


def test_row_of_a_sequence_without_its_patient_is_rejected(tmp_path):
    files = make_layout(*LAYOUTS["a row for each sequence"])
    files["labels.csv"] = files["labels.csv"].replace(b"p1,flair", b",flair")
    with pytest.raises(TumorboardError, match=r"p1-1\.nii has no patient"):
        read_sources(write_files(tmp_path, files))


def test_dicom_study_whose_rows_name_two_patients_is_rejected(tmp_path):
    rows, files = ["patient,sequence,path,label"], {}
    for patient, label in LABELS.items():
        for index, (name, content) in enumerate(make_dicom_files(patient).items()):
            files[f"{patient}/{index // 8}/{name}"] = content
        rows += [f"{patient},{name},{patient}/{index},{label}" for index, name in enumerate(THREE_SEQUENCES)]
    files["labels.csv"] = "\n".join(rows).replace("p1,flair", "pl,flair").encode()
    with pytest.raises(TumorboardError, match="sequences of one study, but differ in their label, patient"):
        read_sources(write_files(tmp_path, files))


def test_setting_maps_series_with_other_names_and_keeps_a_diffusion_map(tmp_path):
    contents = dict(zip(["first", "ADC", "third"], make_files("{}").values(), strict=True))
    files = {f"{label}/p_{name}.nii": content for label in "ab" for name, content in contents.items()}
    manifest = read_sources(
        write_files(tmp_path, files), sequences={"t1": "first", "ADC": None, "T2": "third"}
    )
    assert manifest.sequences.names == ("T1", "T2", "ADC")
    assert read_marker_levels(decode_manifest(manifest)[3].image)["flair"] == [85, 85, 170]


def test_sequence_that_no_study_has_is_rejected(tmp_path):
    with pytest.raises(TumorboardError, match="no study has T2"):
        read_sources(write_brats(tmp_path, [THREE_SEQUENCES] * 2), sequences=["T1", "T2"])


def test_4d_file_without_names_needs_a_mapping(tmp_path):
    write_files(tmp_path, {f"{label}/p.nii": encode_volume(VOLUMES) for label in "ab"})
    with pytest.raises(TumorboardError, match=r"3 volumes.*data\.sequences"):
        read_sources(tmp_path)
    images = [
        decoded.image[..., 0] for decoded in decode_manifest(read_sources(tmp_path, sequences={"T1c": 1}))
    ]
    np.testing.assert_array_equal(images[:8], make_volume("t1ce"))


@pytest.mark.parametrize("layout", ["BraTS with a table", "BraTS in class directories"])
def test_seg_file_is_the_mask_of_its_study(tmp_path, layout):
    files = make_layout(*LAYOUTS[layout])
    mask = (make_volume("t1") == 200).astype(np.uint8)
    name = next(name for name in files if name.endswith("p1_t1.nii"))
    files[name.replace("_t1", "_seg")] = encode_volume(4 * mask)
    files[name.replace("_t1", "_brain_seg")] = encode_volume(np.ones_like(mask))
    slices = decode_manifest(read_sources(write_files(tmp_path, files)))
    np.testing.assert_array_equal([decoded.mask[..., 0] > 0 for decoded in slices[:8]], mask)
    assert [decoded.mask for decoded in slices[8:]] == [None] * 8


def test_missing_sequence_is_black_and_is_accepted_only_if_training_had_enough_such_studies(tmp_path):
    write_brats(tmp_path, [["t1", "flair"]] * 3 + [["t1", "t1ce"]] + [THREE_SEQUENCES] * 3)
    manifest = read_sources(tmp_path)
    assert read_marker_levels(decode_manifest(manifest)[3].image)["t1"] == [170, 85, 0]
    rows = np.arange(len(manifest.entries))
    assert fit_model_layout(manifest, rows, 48).accepted_missing == (("T1c",),)
    assert fit_model_layout(manifest, rows[8:], 48).accepted_missing == ()


def test_blank_volume_gives_the_same_training_data_as_an_absent_file(tmp_path):
    sequence_lists = [["t1", "flair", "t1ce"], MARKERS, MARKERS]
    absent = read_sources(write_brats(tmp_path / "absent", sequence_lists))
    write_files(tmp_path / "blank", {"a/p0_t2.nii": encode_volume(0 * make_volume("t2"))})
    blank = read_sources(write_brats(tmp_path / "blank", sequence_lists))
    assert blank.entries[0].stack.missing_sequences == ("T2",)
    np.testing.assert_array_equal(decode_manifest(blank)[3].image, decode_manifest(absent)[3].image)


def test_table_with_a_column_for_each_sequence_labels_single_slices(tmp_path):
    files = {
        f"{index}{sequence}.png": encode_png(make_volume(sequence)[index])
        for index in (0, 3)
        for sequence in THREE_SEQUENCES
    }
    table = b"t1,flair,t1ce,label,patient\n0t1.png,0flair.png,0t1ce.png,a,1\n3t1.png,3flair.png,3t1ce.png,b,1"
    manifest = read_sources(write_files(tmp_path, files | {"labels.csv": table}) / "labels.csv")
    assert (len(manifest.entries), manifest.by_study) == (2, False)
    assert read_marker_levels(decode_manifest(manifest)[1].image) == LEVELS


def test_hash_of_a_slice_depends_on_every_sequence(tmp_path):
    write_brats(tmp_path, [THREE_SEQUENCES] * 2)
    old_hashes = compute_content_hashes(read_sources(tmp_path))
    write_files(tmp_path, {"a/p0_t1ce.nii": encode_volume(make_volume("t2"))})
    new_hashes = compute_content_hashes(read_sources(tmp_path))
    assert [old == new for old, new in zip(old_hashes, new_hashes, strict=True)] == [False] * 8 + [True] * 8


def test_worker_without_the_files_decodes_a_stack_from_their_contents(tmp_path):
    manifest = read_sources(write_brats(tmp_path, [THREE_SEQUENCES] * 2))
    wrong_hashes = dict.fromkeys(tmp_path.glob("*/*.nii"), "")
    images = {}
    errors = decode_on_workers(
        manifest.entries,
        wrong_hashes,
        str,
        lambda decoded: decoded.image,
        images.__setitem__,
        lambda tasks: (task() for task in tasks),
    )
    assert (errors, images[3].shape, read_marker_levels(images[11])) == ({}, (*SHAPE[1:], 3), LEVELS)


def test_rgb_slices_of_three_sequences_are_preprocessed_alike_as_slices_and_as_studies(tmp_path):
    head = generate_study("glioma", 0, slice_count=4)[0].astype(float)
    slices = np.stack([0.9 * head, 255 * (head / 255) ** 0.6, 0.7 * head], -1).astype(np.uint8)
    files = {f"{label}/p/{index}.png": encode_png(slices[index]) for label in "ab" for index in range(4)}
    write_files(tmp_path, files)
    preprocessors = {
        infer_preprocessing(read_sources(tmp_path, labels_of=unit), 64, "auto") for unit in ("image", "study")
    }
    assert preprocessors == {(64, 3, True)}
