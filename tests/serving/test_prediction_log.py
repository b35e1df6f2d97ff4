"""The prediction log, and the retention of everything that the server stores."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

from tests.runs.test_format2 import FIXTURE_DIRECTORY
from tests.serving.review_cases import START_TIME, serve_scan
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.retention import delete_expired_files
from tumorboard.serving.review_case import SettleRequest
from tumorboard.serving.server_config import ServerSettings
from tumorboard.storage.path import StoragePath


@pytest.fixture
def prediction_log(tmp_path):
    return PredictionLog(StoragePath.from_location(tmp_path))


def list_stored_files(directory):
    return sorted(path.relative_to(directory).parts[1] for path in directory.rglob("*") if path.is_file())


def test_records_are_read_in_time_order_from_a_given_time(prediction_log):
    for hours in (30, 2, 50, 26):
        serve_scan(prediction_log, hours, str(hours), time=START_TIME + timedelta(hours=hours))
    assert [record.case_id for record in prediction_log.iter_records()] == ["2", "26", "30", "50"]
    since = START_TIME + timedelta(hours=27)
    assert [record.case_id for record in prediction_log.iter_records(since)] == ["30", "50"]


def test_damaged_line_is_reported_and_the_other_lines_are_read(prediction_log, tmp_path):
    record = serve_scan(prediction_log, 0)
    (path,) = tmp_path.rglob("*.jsonl")
    path.write_bytes(b'{"id": \xff\n' + path.read_bytes())
    damaged_files = []
    assert list(prediction_log.iter_records(damaged_files=damaged_files)) == [record]
    assert damaged_files == [str(path)]


def test_nothing_is_deleted_by_default(prediction_log, tmp_path):
    serve_scan(prediction_log, 0)
    delete_expired_files(prediction_log, ServerSettings(), datetime.now(UTC) + timedelta(days=10_000))
    assert list_stored_files(tmp_path) == ["cases", "images", "log"]


def test_log_retention_deletes_only_days_that_have_wholly_expired(prediction_log):
    for hours in (23, 25, 60):
        serve_scan(prediction_log, hours, str(hours), time=START_TIME + timedelta(hours=hours))
    delete_expired_files(
        prediction_log, ServerSettings(log_retention_days=2), START_TIME + timedelta(hours=72)
    )
    assert [record.case_id for record in prediction_log.iter_records()] == ["25", "60"]
    assert len(prediction_log.review_queue.list_cases()) == 3


def test_queue_retention_counts_from_the_last_decision(prediction_log, tmp_path):
    queue, now, settings = (
        prediction_log.review_queue,
        datetime.now(UTC),
        ServerSettings(queue_retention_days=7),
    )
    serve_scan(prediction_log, 0, "old", time=now - timedelta(days=8))
    serve_scan(prediction_log, 1, "recent", time=now - timedelta(days=6))
    record = serve_scan(prediction_log, 2, "settled today", time=now - timedelta(days=9))
    queue.settle_case(record.id, SettleRequest(label="glioma"))

    delete_expired_files(prediction_log, settings, now)
    assert [case.case_id for case in queue.list_cases("all")] == ["settled today", "recent"]
    delete_expired_files(prediction_log, settings, now + timedelta(days=8))
    assert list_stored_files(tmp_path) == ["log"] * 3


def test_image_retention_keeps_the_case_and_its_label(prediction_log, tmp_path):
    queue, now, settings = (
        prediction_log.review_queue,
        datetime.now(UTC),
        ServerSettings(image_retention_days=7),
    )
    record = serve_scan(prediction_log, 0, filename="sub-01.png")
    queue.settle_case(record.id, SettleRequest(label="glioma"))

    delete_expired_files(prediction_log, settings, now + timedelta(days=6))
    case = queue.read_case(record.id)
    assert case.has_image
    assert case.patient_pseudonym
    delete_expired_files(prediction_log, settings, now + timedelta(days=8))
    case = queue.read_case(record.id)
    assert (case.has_image, case.patient_pseudonym, case.settled.label) == (False, "", "glioma")
    assert list_stored_files(tmp_path) == ["cases", "decisions", "log"]


def test_log_of_the_released_version_is_read_and_expires_with_its_queue(prediction_log, tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "storage/@served", tmp_path / "@served")
    assert [record.case_id for record in prediction_log.iter_records()] == ["case-settled", "case-open"]
    settings = ServerSettings(log_retention_days=1, queue_retention_days=1)
    delete_expired_files(prediction_log, settings, START_TIME + timedelta(days=30))
    assert list_stored_files(tmp_path) == []
