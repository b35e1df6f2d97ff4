"""`tumorboard monitor` on logs with planted rates."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import tumorboard
from tumorboard.errors import TumorboardError
from tumorboard.inference.predictions import Prediction
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.review_case import SettleRequest
from tumorboard.serving.served_record import Record
from tumorboard.storage.cache import compute_digest
from tumorboard.storage.path import StoragePath

CLASSES = ("glioma", "meningioma", "no_tumor", "pituitary")
MODEL_NAME = "first@12345678"
REFERENCE = {
    "class_mix": dict.fromkeys(CLASSES, 0.25),
    "review": {"rate": 0.15, "cases": 2500, "design_effect": 6},
    "unfamiliar": {"rate": 0.005, "cases": 500, "design_effect": 20},
    "flagged_accuracy": 0.7,
}
START_TIME = datetime(2026, 3, 1, tzinfo=UTC)


def make_prediction(label="glioma", reasons=(), model=MODEL_NAME, slice_number=None):
    return Prediction(
        path=None,
        slice=slice_number,
        model=model,
        label=label,
        probabilities={name: 0.7 if name == label else 0.1 for name in CLASSES},
        entropy=0.9,
        disagreement=0,
        unfamiliarity=0.5,
        prediction_set=[label],
        needs_review=bool(reasons),
        review_reasons=list(reasons),
    )


def make_record(index, prediction, slices=(), route="predict", time=None):
    return Record(
        id=compute_digest(prediction.model, index),
        time=time or START_TIME + timedelta(minutes=index),
        route=route,
        case_id=None,
        input_sha256=f"{index:064x}",
        prediction=prediction,
        slices=list(slices),
    )


def make_records(indices, period, reason):
    """Return a record for each of `indices`. Every `period`-th one is flagged for `reason`."""
    return [
        make_record(index, make_prediction(reasons=[reason] * (index % period == 0))) for index in indices
    ]


class ServedModel:
    """A model directory with REFERENCE in its card, and the storage that its server logs to."""

    def __init__(self, searched, directory):
        self.model_directory, self.storage = directory / "model", directory / "storage"
        self.model_directory.mkdir()
        shutil.copy(searched.run_directory / "model/model.json", self.model_directory)
        card = json.loads((searched.run_directory / "model/card.json").read_text())
        card |= {"model": MODEL_NAME, "monitoring": REFERENCE}
        (self.model_directory / "card.json").write_text(json.dumps(card))
        self.prediction_log = PredictionLog(StoragePath.from_location(self.storage))

    def log_records(self, records):
        self.prediction_log.add_records(records, [None] * len(records))

    def build_report(self, **options):
        return tumorboard.monitor_model(self.model_directory, storage=self.storage, **options)


@pytest.fixture
def served(searched, tmp_path):
    return ServedModel(searched, tmp_path)


@pytest.mark.parametrize(("period", "reason"), [(2, "uncertain"), (3, "unfamiliar")])
def test_drift_is_reported_for_the_latest_window_only(served, period, reason):
    served.log_records(make_records(range(230), 7, "uncertain"))
    assert not served.build_report().has_drifted
    served.log_records(make_records(range(230, 430), period, reason))
    report = served.build_report()
    assert report.has_drifted
    assert [(window.scans, window.has_drifted) for window in report.windows] == [
        (30, False),
        (200, False),
        (200, True),
    ]
    assert report.windows[-1].review_rate == pytest.approx(1 / period, abs=0.01)
    assert report.windows[-1].start == START_TIME + timedelta(minutes=230)


def test_class_mix_alone_is_not_drift(served):
    served.log_records([make_record(index, make_prediction("pituitary")) for index in range(200)])
    report = served.build_report()
    assert report.windows[0].class_mix["pituitary"] == 1
    assert not report.has_drifted


def test_repeated_uploads_and_other_models_are_not_counted(served):
    flagged = make_record(0, make_prediction(reasons=["unfamiliar"]))
    explained_slice = make_record(3, make_prediction(slice_number=4), route="explain")
    other = make_record(2, make_prediction(model="second@1"))
    served.log_records([flagged] * 50 + [make_record(1, make_prediction()), other, explained_slice])
    report = served.build_report()
    assert [(window.scans, window.unfamiliar_rate) for window in report.windows] == [(2, 0.5)]
    assert report.other_models == {"second@1": 1}


def test_volume_counts_once_with_the_rates_of_its_slices(served):
    slices = [make_prediction("no_tumor", slice_number=number) for number in range(3)]
    slices.append(make_prediction("glioma", ["uncertain"], slice_number=3))
    served.log_records([make_record(0, slices[-1], slices)])
    (window,) = served.build_report().windows
    assert (window.scans, window.review_rate, window.class_mix["no_tumor"]) == (1, 0.25, 0.75)


def test_agreement_counts_the_settled_cases(served):
    records = make_records(range(4), 1, "uncertain")
    served.log_records(records)
    for record, label in zip(records, ["glioma", "pituitary", None], strict=False):
        served.prediction_log.review_queue.settle_case(record.id, SettleRequest(label=label))
    report = served.build_report()
    assert (
        (report.reviewed, report.agreed) == (report.windows[0].reviewed, report.windows[0].agreed) == (3, 1)
    )


def test_days_limits_the_log(served):
    served.log_records([make_record(0, make_prediction())])
    served.log_records([make_record(1, make_prediction(), time=datetime.now(UTC))])
    assert [served.build_report(days=days).windows[0].scans for days in (None, 1)] == [2, 1]


@pytest.mark.parametrize(
    "options", [{"window_size": 0}, {"days": -1}, {"days": float("nan")}, {"days": 1e12}]
)
def test_invalid_option_is_rejected(served, options):
    with pytest.raises(TumorboardError, match=r"window|days"):
        served.build_report(**options)


def test_command_states_the_conclusion(served, command):
    arguments = ["monitor", served.model_directory, "--storage", served.storage]
    assert "The log has no prediction" in command(*arguments)
    served.log_records(make_records(range(5), 1, "unfamiliar"))
    assert "too few" in command(*arguments, "--fail-on-drift")
    served.log_records(make_records(range(5, 100), 1, "unfamiliar"))
    assert "have drifted. Of the latest 100 scans, 100.0% need review" in command(*arguments)
    assert json.loads(command(*arguments, "--json"))["has_drifted"]
    with pytest.raises(TumorboardError, match=r"^3$"):  # the exit status
        command(*arguments, "--fail-on-drift")


def test_reference_has_the_validation_rates(searched):
    report = tumorboard.monitor_model("first", storage=searched.storage)
    validation = tumorboard.leaderboard("first", storage=searched.storage)[0].validation
    assert report.reference.review.cases == validation.images
    for name, scores in validation.by_class.items():
        predicted_count = report.reference.class_mix[name] * validation.images
        np.testing.assert_allclose((scores.precision or 0) * predicted_count, scores.recall * scores.images)


def test_card_without_a_reference_needs_its_run(storage_copy, tmp_path):
    expected = tumorboard.monitor_model("first", storage=storage_copy).reference
    card_path = storage_copy / "first/model/card.json"
    card = json.loads(card_path.read_text())
    card.pop("monitoring", None)
    card_path.write_text(json.dumps(card))
    assert tumorboard.monitor_model("first", storage=storage_copy).reference == expected
    with pytest.raises(TumorboardError, match="its run is unavailable"):
        tumorboard.monitor_model(card_path.parent.rename(tmp_path / "moved"), storage=storage_copy)
