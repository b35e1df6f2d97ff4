"""The review queue, through its class, its routes and the `review` command. No test here loads a model."""

import io
import json
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from tests import scans
from tests.runs.test_format2 import FIXTURE_DIRECTORY
from tests.serving.clients import REVIEW_KEY, create_stub_api
from tests.serving.review_cases import generate_noise, serve_scan, write_case_files
from tumorboard import TumorboardError
from tumorboard.cli.main import main
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.review_case import DecisionConflictError, SettleRequest
from tumorboard.serving.review_files import ReviewFiles
from tumorboard.serving.review_queue import ReviewQueue
from tumorboard.serving.served_record import Record
from tumorboard.serving.server_config import KeyHashes
from tumorboard.storage.path import StoragePath

VOLUME = scans.encode_nifti(generate_noise(0, (4, 32, 32)))


@pytest.fixture
def prediction_log(tmp_path):
    return PredictionLog(StoragePath.from_location(tmp_path))


@pytest.fixture
def queue(prediction_log):
    return prediction_log.review_queue


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.system)])
def storage(request, tmp_path):
    if request.param == "disk":
        return StoragePath.from_location(tmp_path)
    request.getfixturevalue("s3")
    return StoragePath.from_location(f"s3://runs/{uuid.uuid4().hex}")


@pytest.fixture
def reviewer(prediction_log, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_REVIEW_KEY", REVIEW_KEY)
    api = create_stub_api(prediction_log, KeyHashes.from_environment())
    return TestClient(api, "http://127.0.0.1", headers={"X-API-Key": REVIEW_KEY})


@pytest.fixture
def released_queue(queue, tmp_path):
    """The queue that version 0.2.0 stored, with one settled and one open case."""
    shutil.copytree(FIXTURE_DIRECTORY / "storage/@served", tmp_path / "@served")
    return queue


def list_case_ids(cases):
    return [case.case_id for case in cases]


def test_only_cases_that_need_review_are_queued(prediction_log, queue):
    serve_scan(prediction_log, 0, "certain", needs_review=False)
    serve_scan(prediction_log, 1, "uncertain")
    assert list_case_ids(queue.list_cases()) == ["uncertain"]


def test_uploading_a_scan_again_corrects_its_case_id_and_queues_no_duplicate(prediction_log, queue):
    record = serve_scan(prediction_log, 0, "A17")
    serve_scan(prediction_log, 0, "A18")
    serve_scan(prediction_log, 0, None)
    assert [(case.case_id, case.time) for case in queue.list_cases("all")] == [("A18", record.time)]

    queue.settle_case(record.id, SettleRequest(label="glioma"))
    serve_scan(prediction_log, 0, "A19")
    assert [(case.case_id, case.settled.label) for case in queue.list_cases("all")] == [("A19", "glioma")]


def test_uploading_a_scan_again_adds_the_images_that_were_not_kept(prediction_log, queue):
    record = serve_scan(prediction_log, VOLUME, keep_images=False)
    assert not queue.read_case(record.id).has_image
    serve_scan(prediction_log, VOLUME)
    case = queue.read_case(record.id)
    assert case.has_image
    assert len(queue.read_images(case).slices) == 4


def test_only_one_of_several_simultaneous_reviewers_settles_a_case(storage, monkeypatch):
    record = serve_scan(PredictionLog(storage), 0)
    labels = ["glioma", "meningioma", "no_tumor", None]
    barrier = threading.Barrier(len(labels))
    append_decision = ReviewFiles.append_decision

    def append_once_all_have_seen_an_open_case(*arguments):
        barrier.wait(60)
        return append_decision(*arguments)

    def settle_case(label):  # Separate queues share only the storage, as a server and a command do.
        return ReviewQueue(storage).settle_case(record.id, SettleRequest(label=label))

    monkeypatch.setattr(ReviewFiles, "append_decision", append_once_all_have_seen_an_open_case)
    with ThreadPoolExecutor(len(labels)) as executor:
        futures = [executor.submit(settle_case, label) for label in labels]
    (accepted_case,) = [future.result() for future in futures if not future.exception()]
    assert sum(isinstance(future.exception(), DecisionConflictError) for future in futures) == 3
    assert ReviewQueue(storage).list_cases("all") == [accepted_case]


def test_page_omits_a_case_that_another_process_settled_after_the_listing(storage, monkeypatch):
    monkeypatch.setattr("tumorboard.serving.review_index.S3_LISTING_REUSE_FACTOR", 1e9)
    prediction_log = PredictionLog(storage)
    records = [serve_scan(prediction_log, seed, str(seed)) for seed in range(3)]
    assert prediction_log.review_queue.count_cases() == (3, 0)
    ReviewQueue(storage).settle_case(records[0].id, SettleRequest(label=None))
    serve_scan(prediction_log, 3, "3")
    page = prediction_log.review_queue.read_page("open", 0, 2)
    assert (list_case_ids(page.cases), page.total_count) == (["1", "2"], 3)


def test_undo_reopens_a_case_and_the_history_keeps_every_decision(prediction_log, reviewer):
    url = f"/review/{serve_scan(prediction_log, 0).id}"
    assert reviewer.post(f"{url}/undo").status_code == 409
    assert reviewer.post(f"{url}/settle", json={"label": "cat"}).status_code == 422
    assert reviewer.post(f"{url}/settle", json={"label": "glioma", "note": "first"}).status_code == 200
    conflict = reviewer.post(f"{url}/settle", json={"label": None})
    assert (conflict.status_code, "already settled as glioma" in conflict.text) == (409, True)

    assert reviewer.post(f"{url}/undo?decision_count=1").json()["settled"] is None
    assert len(reviewer.get("/review").json()) == 1
    reviewer.post(f"{url}/settle", json={"label": "no_tumor"})
    # The first reviewer's page still shows the first decision, and must not undo the second.
    assert reviewer.post(f"{url}/undo?decision_count=1").status_code == 409

    case = reviewer.get(url).json()
    assert case["settled"] == {"label": "no_tumor", "note": ""}
    assert [(entry["action"], entry["label"], entry["note"]) for entry in case["history"]] == [
        ("settle", "glioma", "first"),
        ("reopen", None, ""),
        ("settle", "no_tumor", ""),
    ]


def test_slice_can_be_chosen_only_where_the_model_classifies_slices(prediction_log, queue):
    study = serve_scan(prediction_log, VOLUME, by_study=True, model="studies@0")
    volume = serve_scan(prediction_log, VOLUME)
    with pytest.raises(TumorboardError, match="describes the whole case"):
        queue.settle_case(study.id, SettleRequest(label="glioma", slice=0))
    with pytest.raises(TumorboardError, match="slices 0 to 3"):
        queue.settle_case(volume.id, SettleRequest(label="glioma", slice=4))
    assert queue.read_case(volume.id).reviewed_prediction.slice == 1
    assert queue.settle_case(volume.id, SettleRequest(label="glioma", slice=0)).reviewed_prediction.slice == 0


def test_pages_have_a_total_and_either_order(reviewer, queue, tmp_path):
    record_ids = write_case_files(tmp_path, 30)
    for record_id in record_ids[:4]:
        queue.settle_case(record_id, SettleRequest(label=None))

    def read_page(query):
        response = reviewer.get(f"/review?{query}")
        return [case["id"] for case in response.json()], int(response.headers["X-Total-Count"])

    assert read_page("offset=20&limit=5") == (record_ids[24:29], 26)
    assert read_page("which=settled&order=newest&limit=2") == ([record_ids[3], record_ids[2]], 4)
    assert read_page("which=all&offset=30") == ([], 30)
    assert reviewer.get("/review/summary").json().items() >= {"open_count": 26, "settled_count": 4}.items()


def test_page_opens_only_its_own_cases_even_after_a_restart(queue, tmp_path, monkeypatch):
    record_ids = write_case_files(tmp_path, 300)
    queue.count_cases()
    opened_ids = []
    read_case = ReviewFiles.read_case
    monkeypatch.setattr(
        ReviewFiles, "read_case", lambda files, key: opened_ids.append(key) or read_case(files, key)
    )
    page = ReviewQueue(StoragePath.from_location(tmp_path)).read_page("open", 100, 10)
    assert [case.id for case in page.cases] == opened_ids == record_ids[100:110]


def test_damaged_index_is_rebuilt(queue, tmp_path):
    record_ids = write_case_files(tmp_path, 3)
    (tmp_path / "@served/case-times.json").write_text('{"a": [')
    assert [case.id for case in queue.list_cases()] == record_ids


@pytest.mark.parametrize(
    ("filename", "content", "is_indexed"),
    [
        ("cases/{}.json", b"", False),
        ("cases/{}.json", b'{"id": "', True),
        ("cases/{}.json", b"[]", False),
        ("cases/{}.json", b"\xff\xfe\xfd", False),
        ("cases/{}.json", b'{"settled": {}}', False),
        ("decisions/{}-1.json", b"", False),
        ("decisions/{}-1.json", b"[]", True),
    ],
)
def test_damaged_file_is_named_and_hides_no_other_case(reviewer, tmp_path, content, filename, is_indexed):
    first_id, damaged_id, last_id = write_case_files(tmp_path, 3)
    if is_indexed:
        reviewer.get("/review")
    path = tmp_path / "@served" / filename.format(damaged_id)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)

    assert [case["id"] for case in reviewer.get("/review?which=all&limit=2").json()] == [first_id, last_id]
    assert reviewer.get("/review/summary").json()["damaged_files"] == [str(path)]
    assert reviewer.get("/review/export").is_success
    response = reviewer.post(f"/review/{damaged_id}/settle", json={"label": None})
    assert (response.status_code, f"{path} is damaged" in response.text) == (422, True)


def test_image_route_returns_the_most_uncertain_slice_or_names_the_problem(
    prediction_log, reviewer, tmp_path
):
    record = serve_scan(prediction_log, VOLUME)
    assert Image.open(io.BytesIO(reviewer.get(f"/review/{record.id}/image").content)).size == (32, 32)
    (tmp_path / f"@served/images/{record.id}.zip").write_bytes(b"PK")
    assert "is damaged" in reviewer.get(f"/review/{record.id}/image").json()["detail"]
    record = serve_scan(prediction_log, 0, keep_images=False)
    assert reviewer.get(f"/review/{record.id}/image").status_code == 404


def test_csv_escapes_spreadsheet_formulas(prediction_log, queue, reviewer):
    formula = "=cmd|' /C calc'!A0"
    queue.settle_case(serve_scan(prediction_log, 0, formula).id, SettleRequest(label=None, note="+1"))
    serve_scan(prediction_log, 1, "open")
    table = pd.read_csv(io.BytesIO(reviewer.get("/review/export?which=settled").content), dtype=str)
    assert table[["case_id", "note"]].values.tolist() == [[f"'{formula}", "'+1"]]


def test_released_decision_survives_a_corrected_case_id_and_can_be_undone(released_queue):
    settled_case, open_case = released_queue.list_cases("all")
    released_queue.set_case_id(settled_case.id, "corrected")
    assert list_case_ids(released_queue.list_cases("settled")) == ["corrected"]
    released_queue.reopen_case(settled_case.id)
    released_queue.settle_case(open_case.id, SettleRequest(label=None))

    (reopened_case,) = released_queue.list_cases("open")
    assert [(entry.action, entry.note) for entry in reopened_case.history] == [
        ("settle", "second opinion"),
        ("reopen", ""),
    ]
    assert len(released_queue.read_images(reopened_case).slices) == 1


def test_released_case_is_not_queued_again(released_queue):
    for case in released_queue.list_cases("all"):
        fields = {
            name: getattr(case, name) for name in ("time", "route", "case_id", "input_sha256", "prediction")
        }
        released_queue.add_case(Record(id="0" * 24, slices=[], **fields), None)
    assert released_queue.count_cases() == (1, 1)


def test_review_command_settles_and_reopens_a_case(prediction_log, command, tmp_path):
    record = serve_scan(prediction_log, 0, "A17")
    flags = ["--settle", record.id, "--label=no_tumor", "--note=artifact", "--patient=Jane-7", "--json"]
    output = command("review", *flags, "--storage", tmp_path)
    assert json.loads(output)["settled"] == {"label": "no_tumor", "note": "artifact"}
    assert not any(b"Jane" in path.read_bytes() for path in tmp_path.rglob("*.json*"))
    assert command("review", "--storage", tmp_path) == "No case is waiting for review.\n"
    command("review", "--undo", record.id, "--storage", tmp_path)
    assert record.id in command("review", "--storage", tmp_path)


def test_review_command_lists_settled_and_open_cases_as_csv(prediction_log, queue, command, tmp_path):
    queue.settle_case(serve_scan(prediction_log, 0, "A17").id, SettleRequest(label=None))
    serve_scan(prediction_log, 1, "A18")
    command("review", "--csv", tmp_path / "review.csv", "--storage", tmp_path)
    assert sorted(pd.read_csv(tmp_path / "review.csv")["case_id"]) == ["A17", "A18"]


def test_review_command_names_a_damaged_file(tmp_path, capsys):
    intact_id, damaged_id = write_case_files(tmp_path, 2)
    (tmp_path / f"@served/cases/{damaged_id}.json").write_text("{")
    with pytest.raises(SystemExit):
        main(["review", "--storage", str(tmp_path)])
    output = capsys.readouterr()
    assert intact_id in output.out
    assert f"cases/{damaged_id}.json" in output.err


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--settle=0"], "exactly one of --label and --no-class"),
        (["--label=glioma"], "exactly one of --label and --no-class"),
        (["--settle=0", "--label=glioma", "--no-class"], "exactly one of --label and --no-class"),
        (["--patient=7"], "require --settle"),
        (["--undo=0", "--export=reviewed"], "only one of"),
        (["--settle=0", "--no-class", f"--note={'x' * 1001}"], "--note: .* at most 1000 characters"),
        (["--undo=../x"], "24 hexadecimal digits"),
    ],
)
def test_review_command_rejects_invalid_options(command, tmp_path, flags, expected_message):
    with pytest.raises(TumorboardError, match=expected_message):
        command("review", *flags, "--storage", tmp_path)
