import numpy as np
import pytest

from tests.scans import encode_dicom
from tumorboard.data.decoder import open_scan
from tumorboard.data.formats.sequence_names import identify_sequence, normalize_sequence_name

NAMES = {
    "T1": [
        *("BraTS20_001_t1", "BraTS-GLI-00001-000-t1n", "sub-01_T1w", "sub-c01_ce-none_T1w", "Ax T1 FLAIR"),
        *("t1_mprage_sag", "sT1W_3D_TFE", "AX T1 PRE GAD", "T1 w/o contrast", "T1 non-contrast"),
        *("T1 post op", "C_12_t1", "BraTS-C-7_t1", "T1 -C"),
    ],
    "T1c": [
        *("BraTS20_001_t1ce", "BraTS-GLI-00001-000-t1c", "sub-01_ce-gad_T1w", "T1wCE", "t1gd", "Ax T1+C"),
        *("+C Ax T1", "AX T1 POST", "t1_mpr_tra_KM", "Ax FSPGR BRAVO GAD", "7_Ax_T1_C", "pre_op_t1ce"),
    ],
    "T2": ["BraTS-GLI-00001-000-t2w", "t2_tse_tra", "Ax T2 PROPELLER", "PD+T2", "T2_to_T1", "T2 post gad"],
    "FLAIR": ["BraTS-GLI-00001-000-t2f", "t2_tirm_tra_dark-fluid", "Ax T2 FLAIR", "sub-01_space-T1w_FLAIR"],
    "": ["patient1", "test2", "visit1", "T12", "Ax T2* GRE", "t2_swi_tra", "T1 post SUB", "scan"],
}


def test_sequence_is_identified_from_its_name():
    expected = {name: sequence for sequence, names in NAMES.items() for name in names}
    assert {name: identify_sequence(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"RepetitionTime": 550, "EchoTime": 12}, "T1"),
        (
            {"RepetitionTime": 2300, "EchoTime": 3, "InversionTime": 900, "ContrastBolusAgent": "Dotarem"},
            "T1c",
        ),
        ({"RepetitionTime": 4000, "EchoTime": 100}, "T2"),
        ({"RepetitionTime": 9000, "EchoTime": 120, "InversionTime": 2400}, "FLAIR"),
        ({"RepetitionTime": 3000, "EchoTime": 14}, ""),  # proton density
        ({"RepetitionTime": 600, "EchoTime": 20, "ScanningSequence": "GR"}, ""),
        ({"RepetitionTime": 25, "EchoTime": 4, "SeriesDescription": "TOF"}, ""),
        ({"SeriesDescription": "T1", "ContrastBolusAgent": "Gadovist"}, "T1c"),
        ({"SeriesDescription": "T1", "ContrastBolusAgent": "NONE"}, "T1"),
        ({"SeriesDescription": "T1 pre", "ContrastBolusAgent": "Gadovist"}, "T1"),
    ],
)
def test_dicom_sequence_is_identified_from_its_elements(tags, expected):
    with open_scan(encode_dicom(np.eye(8, dtype=np.uint16), **tags)) as scan:
        assert scan.metadata.sequence == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("\uff34\uff11", "T1"), ("Diffusio\u0301n", "Diffusi\u00f3n")]
)
def test_unicode_forms_of_a_name_are_one_sequence(name, expected):
    assert normalize_sequence_name(name) == expected
