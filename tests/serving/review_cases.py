"""Builds served cases without a model, for the tests of the prediction log and the review queue."""

import hashlib
from datetime import UTC, datetime, timedelta

import numpy as np

from tests import scans
from tumorboard.data.case_reader import read_file_case
from tumorboard.inference.predictions import Prediction, StudyPrediction
from tumorboard.serving.messages import CaseResult
from tumorboard.serving.review_case import KeptScan
from tumorboard.serving.served_record import Record
from tumorboard.serving.study_images import StudyImages
from tumorboard.serving.uploads import find_patient_pseudonym

START_TIME = datetime(2027, 1, 1, tzinfo=UTC)


def generate_noise(seed, shape=(32, 32), dtype=np.uint8):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)


def build_prediction(model="first@0", needs_review=True, **fields):
    defaults = {
        "path": "Jane.png",
        "label": "glioma",
        "probabilities": {"glioma": 0.5, "meningioma": 0.2, "no_tumor": 0.3},
        "entropy": 1.03,
        "disagreement": 0,
        "unfamiliarity": 2 if needs_review else 0,
        "prediction_set": ["glioma"],
        "review_reasons": ["unfamiliar"] if needs_review else [],
    }
    return Prediction(model=model, needs_review=needs_review, **defaults | fields)


def serve_scan(
    prediction_log,
    scan,
    case_id=None,
    *,
    keep_images=True,
    by_study=False,
    time=None,
    filename=None,
    **fields,
):
    """Logs `scan`, a file's content or a seed for a noise image, as `/predict` does. Returns its record.

    The most uncertain slice of a volume is slice 1. `fields` are passed to `build_prediction`.
    """
    content = scan if isinstance(scan, bytes) else scans.encode_png(generate_noise(scan))
    case = read_file_case(content, filename)
    result = prediction = build_prediction(**fields)
    if len(case.slices) > 1:
        slices = [
            prediction.model_copy(update={"slice": index, "entropy": float(index == 1)})
            for index in range(len(case.slices))
        ]
        result = StudyPrediction(path=None, study=prediction if by_study else None, slices=slices)
    kept_fields = {"images": StudyImages.from_case(case), "patient_pseudonym": find_patient_pseudonym(case)}
    case_result = CaseResult(
        result, hashlib.sha256(content).hexdigest(), **(kept_fields if keep_images else {})
    )
    record = Record.from_case_result(case_result, "predict", case_id)
    record = record.model_copy(update={"time": time or record.time})
    prediction_log.add_records([record], [KeptScan.from_case_result(case_result)])
    return record


def write_case_files(storage_directory, case_count):
    """Writes open cases without images, named "case 0" and so on, and returns their IDs, oldest first."""
    directory = storage_directory / "@served/cases"
    directory.mkdir(parents=True)
    template = Record.from_case_result(CaseResult(build_prediction(), "0" * 64), "predict", None)
    record_ids = [hashlib.sha256(b"%d" % index).hexdigest()[:24] for index in range(case_count)]
    for index, record_id in enumerate(record_ids):
        fields = {"id": record_id, "case_id": f"case {index}", "time": START_TIME + timedelta(minutes=index)}
        (directory / f"{record_id}.json").write_text(template.model_copy(update=fields).model_dump_json())
    return record_ids
