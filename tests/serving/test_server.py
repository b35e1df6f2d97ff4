"""A running `tumorboard serve`, as clients and reviewers use it.

All tests share one server, and pass in any order. A test that moves the alias uses the `alias` fixture, which
moves it back. A test of the review queue creates its case with the `case_id` fixture and ignores the others.
"""

import base64
import hashlib
import http.client
import io
import json
import re
import shutil
import threading
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil
import pydicom
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import tumorboard
from tests import scans
from tests.processes import (
    build_environment,
    find_free_port,
    find_tagged_processes,
    interrupt_process,
    run_command,
    run_in_background,
    wait_until,
)
from tests.serving.clients import API_KEY, REVIEW_KEY, connect_client
from tests.serving.review_cases import generate_noise
from tumorboard.data.phantoms import generate_example_png
from tumorboard.runs.aliases import Alias
from tumorboard.storage.path import StoragePath

pytestmark = pytest.mark.system

SERVER_SETTINGS = (
    "keep_images=true",
    "max_body_mb=2",
    "max_slices=20",
    "max_pixels=1000000",
    "max_explanations=2",
    "max_replicas=1",
)
EXAMPLE_PNG = generate_example_png()
EXAMPLE_UPLOAD = {"file": ("scan.png", EXAMPLE_PNG)}
STUDY_SLICES, _ = scans.generate_study("meningioma", 0)
NOISE = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)


@cache
def encode_noise_dicom(case_id):
    """Returns a file that the model flags as unfamiliar, and that is queued as a case of its own.

    The patient's name must reach neither the storage nor a log.
    """
    return scans.encode_dicom(NOISE, PatientID="Jane-7", PatientName="Jane^Doe", ImageComments=case_id)


@dataclass
class Server:
    client: httpx.Client  # Sends the API key.
    reviewer: httpx.Client  # Sends the review key.
    storage: Path
    env: dict
    log_path: Path

    def find_replica(self, deployment_name):
        replicas = []
        for process in find_tagged_processes(self.env):
            with suppress(psutil.Error):
                if deployment_name in " ".join(process.cmdline()):
                    replicas.append(process)
        (replica,) = replicas
        return replica

    def get_log_path(self, response):
        return self.storage / f"@served/log/{response.headers['X-Log-Id']}.jsonl"

    def list_cases(self, which="open"):
        return self.reviewer.get("/review", params={"which": which, "limit": 1000}).json()

    def find_case(self, case_id, which="open"):
        (record,) = [record for record in self.list_cases(which) if record["case_id"] == case_id]
        return record

    def settle_case(self, record, label, note=""):
        return self.reviewer.post(f"/review/{record['id']}/settle", json={"label": label, "note": note})

    def post_noise(self, case_id):
        files = {"file": ("Jane.dcm", encode_noise_dicom(case_id))}
        return self.client.post("/predict", files=files, data={"case_id": case_id})

    def wait_for_model(self, model_name):
        """Waits until the ingress, the predictor and the explainer have all switched to `model_name`."""

        def has_switched():
            health = self.client.get("/health").json()
            if (health["model"], health["problem"]) != (model_name, None):
                return False
            return self.client.post("/explain", files=EXAMPLE_UPLOAD).json()["model"] == model_name

        wait_until(has_switched, self.log_path)


@pytest.fixture(scope="module")
def server(searched, tmp_path_factory):
    """Serves an alias of the run `first` with both keys and `SERVER_SETTINGS`, and checks its shutdown."""
    directory = tmp_path_factory.mktemp("serve")
    storage = directory / "runs"
    log_path = directory / "log"
    port = find_free_port()
    temporary_files = shutil.ignore_patterns(".*")  # Another worker may be writing to the cache.
    shutil.copytree(searched.storage / "cache/compiled", storage / "cache/compiled", ignore=temporary_files)
    tumorboard.promote(searched.run_directory, force=True, storage=storage)
    env = build_environment(TUMORBOARD_API_KEY=API_KEY, TUMORBOARD_REVIEW_KEY=REVIEW_KEY, TMPDIR=directory)
    flags = [f"--port={port}", f"--storage={storage}", *(f"--set={setting}" for setting in SERVER_SETTINGS)]
    with run_in_background(
        "tumorboard", "serve", "production", *flags, env=env, log_path=log_path
    ) as process:
        client = connect_client(port, log_path, API_KEY)
        reviewer = connect_client(port, log_path, REVIEW_KEY)
        yield Server(client, reviewer, storage, env, log_path)
        interrupt_process(process)
        assert find_tagged_processes(env) == []
    assert "Traceback" not in log_path.read_text()
    assert "Jane" not in next(directory.glob("tumorboard-serve-*.log")).read_text()


@pytest.fixture
def alias(server):
    """The alias that the server follows. After the test, the server has its original model again."""
    alias = Alias(StoragePath.from_location(server.storage), "production")
    original_event = alias.read_current_event()
    yield alias
    alias.append_event(original_event)
    server.wait_for_model(original_event.model)


@pytest.fixture
def case_id():
    return uuid.uuid4().hex[:12]


def to_multipart(contents_by_filename):
    return [("file", item) for item in contents_by_filename.items()]


def create_blank_png(height, width):
    return scans.encode_png(np.zeros((height, width), np.uint8))


@contextmanager
def generate_load(server):
    """Yields the growing list of responses to two clients. On exit, all must be successful and logged."""
    responses = []
    stop_event = threading.Event()

    def send_requests():
        while not stop_event.wait(0.1):
            responses.append(server.client.post("/predict", files=EXAMPLE_UPLOAD))

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(send_requests) for _ in range(2)]
        try:
            wait_until(lambda: responses, server.log_path)
            yield responses
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    assert {response.status_code for response in responses} == {200}
    assert all(server.get_log_path(response).exists() for response in responses)


def assert_matches_python_api(served_prediction, expected, path):
    assert served_prediction.keys() == expected.model_dump().keys()
    assert (served_prediction["path"], served_prediction["model"]) == (path.name, expected.model)
    assert served_prediction["probabilities"] == pytest.approx(expected.probabilities, abs=0.01)


@pytest.fixture
def image_paths(phantoms):
    return sorted((phantoms.parent / "images").iterdir())[:16]


def test_concurrent_predictions_match_the_python_api_despite_truncated_uploads(server, model, image_paths):
    files = [(path.name, path.read_bytes()[:length]) for path in image_paths for length in (None, 900)]
    with ThreadPoolExecutor(8) as executor:
        responses = list(
            executor.map(lambda file: server.client.post("/predict", files={"file": file}), files)
        )
    assert [response.status_code for response in responses] == [200, 422] * len(image_paths)
    for path, response, expected in zip(image_paths, responses[::2], model.predict(image_paths), strict=True):
        assert response.headers["X-Model-Version"] == expected.model
        assert_matches_python_api(response.json(), expected, path)


def test_batch_predictions_match_the_python_api(server, model, image_paths):
    files = to_multipart({path.name: path.read_bytes() for path in image_paths})
    predictions = server.client.post("/predict/batch", files=files).json()
    for path, prediction, expected in zip(image_paths, predictions, model.predict(image_paths), strict=True):
        assert_matches_python_api(prediction, expected, path)


def test_explain_returns_the_python_api_map_and_its_overlay(server, model):
    explanation = server.client.post("/explain", files=EXAMPLE_UPLOAD).json()
    heatmap = np.load(io.BytesIO(base64.b64decode(explanation["map_npy"])))
    np.testing.assert_allclose(heatmap, model.explain(EXAMPLE_PNG).map, atol=0.02)
    overlay_png = server.client.post("/explain?format=png", files=EXAMPLE_UPLOAD).content
    assert overlay_png == base64.b64decode(explanation["overlay_png"])
    assert Image.open(io.BytesIO(overlay_png)).size == heatmap.shape


def test_member_shap_explains_the_probability_of_the_target_class(server):
    default_explanation = server.client.post("/explain", files=EXAMPLE_UPLOAD).json()
    shap = server.client.post("/explain?method=member-shap&target=glioma", files=EXAMPLE_UPLOAD).json()[
        "shap"
    ]
    assert shap["output"] == pytest.approx(default_explanation["probabilities"]["glioma"])


def test_report_is_a_pdf_with_the_case_id_and_the_target(server):
    response = server.client.post("/report?target=no_tumor", files=EXAMPLE_UPLOAD, data={"case_id": "дело 7"})
    text = scans.extract_pdf_text(response.content)
    assert "Case: дело 7" in text
    assert "Explanations for no_tumor" in text


def test_dicom_report_is_a_zip_of_files_in_the_study(server):
    scan = scans.encode_dicom(np.eye(64, dtype=np.uint8), StudyInstanceUID="1.2.3")
    response = server.client.post("/report/dicom?method=gradcam", files={"file": ("a.dcm", scan)})
    archive = zipfile.ZipFile(io.BytesIO(response.content))
    datasets = [pydicom.dcmread(archive.open(name)) for name in archive.namelist()]
    assert [(item.Modality, item.StudyInstanceUID) for item in datasets] == [
        ("DOC", "1.2.3"),
        ("OT", "1.2.3"),
    ]


# Each entry has the route, a function that builds the files, the expected status and part of the message.
INVALID_REQUESTS = {
    "text file": ("/predict", lambda: {"file": ("Jane.txt", b"text")}, 422, "Jane.txt is not a JPEG"),
    "empty file": ("/predict", lambda: {"file": ("a.png", b"")}, 422, "a.png is not a JPEG"),
    "DICOM output for a PNG": ("/report/dicom", lambda: EXAMPLE_UPLOAD, 422, "is not DICOM"),
    "wrong field": ("/predict", lambda: {"image": EXAMPLE_UPLOAD["file"]}, 422, "file"),
    "path as text": ("/predict", lambda: {"file": (None, __file__)}, 422, "file"),
    "zip entry outside the archive": (
        "/predict",
        lambda: {"file": ("a.zip", scans.encode_zip({"../b.png": EXAMPLE_PNG}))},
        422,
        "points outside",
    ),
    "text file in a zip": (
        "/predict",
        lambda: {"file": ("a.zip", scans.encode_zip({"b.png": b"text"}))},
        422,
        '"a.zip/b.png is not',
    ),
    "large zip entry": (
        "/predict",
        lambda: {"file": ("a.zip", scans.encode_zip({"b.png": bytes(2**25)}))},
        413,
        "once unpacked",
    ),
    "large body": ("/predict", lambda: {"file": ("large", bytes(2**21))}, 413, "Too Large"),
    "too many pixels": ("/predict", lambda: {"file": ("a.png", create_blank_png(1001, 1000))}, 413, "pixels"),
    "too many slices": (
        "/predict",
        lambda: {"file": ("a.nii", scans.encode_nifti(np.zeros((21, 64, 64), np.uint8)))},
        413,
        "21 slices",
    ),
    "too many files": (
        "/predict",
        lambda: to_multipart({f"{index}": create_blank_png(8, 8) for index in range(21)}),
        413,
        "21 files",
    ),
    "two images to explain": ("/explain", lambda: [*EXAMPLE_UPLOAD.items()] * 2, 422, "Send one per request"),
    "volume without a slice": (
        "/explain",
        lambda: {"file": ("volume.nii.gz", scans.encode_nifti(STUDY_SLICES))},
        422,
        "choose a slice from 0 to 9",
    ),
    "unknown method": (
        "/explain?method=lim",
        lambda: EXAMPLE_UPLOAD,
        422,
        "lim is not an explanation method",
    ),
    "too many samples": ("/explain?method=lime&samples=2000", lambda: EXAMPLE_UPLOAD, 413, "1,024 samples"),
}


@pytest.mark.parametrize(
    ("route", "build_files", "expected_status", "expected_message"),
    INVALID_REQUESTS.values(),
    ids=INVALID_REQUESTS,
)
def test_invalid_request_gets_its_cause_and_the_server_continues(
    server, route, build_files, expected_status, expected_message
):
    response = server.client.post(route, files=build_files())
    assert response.status_code == expected_status, response.text
    assert expected_message in response.text
    assert response.headers["X-Model-Version"].startswith("first@")
    assert server.client.post("/predict", files=EXAMPLE_UPLOAD).is_success


def test_each_key_authorizes_only_its_routes(server):
    anonymous = httpx.Client(base_url=server.client.base_url, trust_env=False)
    clients = (anonymous, server.client, server.reviewer)
    expected_statuses = {
        "/": [200, 200, 200],
        "/health": [200, 200, 200],
        "/model": [401, 200, 401],
        "/card": [401, 200, 401],
        "/metrics": [401, 200, 401],
        "/review": [401, 401, 200],
        "/review/export": [401, 401, 200],
    }
    statuses = {route: [client.get(route).status_code for client in clients] for route in expected_statuses}
    assert statuses == expected_statuses
    assert anonymous.post("/predict", files=EXAMPLE_UPLOAD).status_code == 401


def test_pending_explanations_block_no_prediction_and_one_too_many_gets_503(server):
    explainer = server.find_replica("Explainer")
    route = "/explain?method=lime&samples=64"
    with ThreadPoolExecutor(3) as executor:
        explainer.suspend()  # The explanations stay pending however fast the machine is.
        try:
            futures = [executor.submit(server.client.post, route, files=EXAMPLE_UPLOAD) for _ in range(3)]
            wait_until(lambda: any(future.done() for future in futures), server.log_path)
            assert server.client.post("/predict", files=EXAMPLE_UPLOAD).is_success
            assert server.client.get("/ready").is_success
            assert sum(future.done() for future in futures) == 1
        finally:
            explainer.resume()
    responses = sorted((future.result() for future in futures), key=lambda response: response.status_code)
    assert [response.status_code for response in responses] == [200, 200, 503]
    assert responses[2].headers["Retry-After"] == "2"


def test_prediction_is_logged_without_patient_data(server, case_id):
    response = server.post_noise(case_id)
    record = json.loads(server.get_log_path(response).read_text())
    assert record["prediction"] == response.json() | {"path": None}
    assert record["input_sha256"] == hashlib.sha256(encode_noise_dicom(case_id)).hexdigest()
    assert not any(b"Jane" in path.read_bytes() for path in (server.storage / "@served").rglob("*.*"))


def test_flagged_case_is_queued_once_with_its_image(server, case_id):
    server.post_noise(case_id)
    server.post_noise(case_id)
    record = server.find_case(case_id)
    image_png = server.reviewer.get(f"/review/{record['id']}/image").content
    assert Image.open(io.BytesIO(image_png)).size == NOISE.shape


def test_metrics_count_a_flagged_prediction(server, case_id):
    sample_names = [
        "tumorboard_predictions_total",
        "tumorboard_needs_review_total",
        "tumorboard_unfamiliar_total",
        "tumorboard_request_seconds_count",
    ]

    def read_totals():
        families = text_string_to_metric_families(server.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        samples = [sample for sample in samples if sample.labels.get("route", "/predict") == "/predict"]
        return np.array(
            [sum(sample.value for sample in samples if sample.name == name) for name in sample_names]
        )

    initial_totals = read_totals()
    server.post_noise(case_id)
    assert (read_totals() - initial_totals).tolist() == [1, 1, 1, 1]


@pytest.fixture
def page(server, browser):
    """The upload page with the API key entered. It must raise no error, and request no other address."""
    url = str(server.client.base_url)
    requested_urls = []
    script_errors = []
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(90_000)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: script_errors.append(error))
    page.goto(url)
    page.get_by_label("API key").fill(API_KEY)
    yield page
    page.close()
    assert script_errors == []
    assert [other for other in requested_urls if not other.startswith((url, "data:", "blob:"))] == []


def open_scan(page, content):
    """Uploads `content`, waits for its overlay, and returns the study's description."""
    with page.expect_response("**/studies") as response:
        page.set_input_files("#files", {"name": "scan", "mimeType": "application/dicom", "buffer": content})
    page.locator(".legend").wait_for()
    return response.value.json()[0]


def download_report_text(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the PDF").click()
    return scans.extract_pdf_text(download.value.path().read_bytes())


def test_page_explains_a_flag_and_reports_what_is_on_screen(server, page):
    study = open_scan(page, encode_noise_dicom("report"))
    panel_text = page.locator("aside").inner_text()
    assert "Needs review" in panel_text
    assert "unlike those that the model learned from" in panel_text
    assert "The model knows only glioma" in panel_text

    target = min(study["prediction"]["probabilities"].items(), key=lambda item: item[1])[0]
    server.client.delete(f"/studies/{study['id']}")  # The page must recover from an eviction.
    page.get_by_label("Class to explain").select_option(target)
    page.get_by_label("Method").select_option("canny")
    page.locator(".legend", has_text=f"canny for {target}").wait_for()
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    report_text = download_report_text(page)
    assert f"Explanations for {target}" in report_text
    assert "Canny edges" in report_text
    assert [caption for caption in ("Grad-CAM", "Attention:", "SHAP") if caption in report_text] == []


def test_page_corrects_a_case_id_in_place_and_drops_it_for_the_next_scan(server, page, case_id):
    corrected_id = f"<b>{case_id}</b>"  # The page must show markup as text.
    page.get_by_label("Case ID").fill(case_id)
    open_scan(page, encode_noise_dicom(case_id))
    page.get_by_role("button", name="Edit the case ID").click()
    page.get_by_label("The ID of the open case").fill(corrected_id)
    page.get_by_role("button", name="Save").click()
    page.get_by_text(f"Case {corrected_id}").wait_for()
    assert f"Case: {corrected_id}" in download_report_text(page)

    assert open_scan(page, encode_noise_dicom(f"after {case_id}"))["case_id"] is None
    queued_ids = [record["case_id"] or "" for record in server.list_cases()]
    assert [queued_id for queued_id in queued_ids if case_id in queued_id] == [corrected_id]


def test_page_uploads_a_dropped_directory_once_and_shows_each_slice(page, tmp_path):
    gray_levels = {"T1": [40, 80, 120], "FLAIR": [60, 100, 140]}  # Of the center of each slice.
    files = {"Thumbs.db": b"cache"}
    for number, (name, levels) in enumerate(gray_levels.items(), 1):
        slices = np.zeros((len(levels), 64, 64), np.uint8)
        slices[:, 8:56, 8:56] = 255
        slices[:, 16:48, 16:48] = np.reshape(levels, (-1, 1, 1))
        series = scans.make_dicom_series("P", slices, number, name)
        files |= {f"{name}/{filename}": content for filename, content in series.items()}
    scans.write_files(tmp_path / "study", files)
    posted_urls = []
    page.on("request", lambda request: request.method == "POST" and posted_urls.append(request.url))

    drag_data = {"items": [], "files": [str(tmp_path / "study")], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    with page.expect_response("**/studies") as response:
        for event in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": event, "x": 99, "y": 99, "data": drag_data})
    page.locator(f".stage canvas[data-slice='{response.value.json()[0]['key_slice']}']").wait_for()

    def read_center_level(slice_index):
        script = (
            "image => image.getContext('2d').getImageData(image.width / 2, image.height / 2, 1, 1).data[0]"
        )
        return page.locator(f".stage canvas[data-slice='{slice_index}']").evaluate(script)

    page.get_by_label("Overlay").uncheck()
    page.get_by_role("tab", name="T1").click()
    page.keyboard.press("Home")
    assert read_center_level(0) == 40
    page.keyboard.press("ArrowDown")
    assert read_center_level(1) == 80
    page.keyboard.press("ArrowRight")
    assert read_center_level(4) == 100
    page.locator(".stage canvas").hover()
    page.mouse.wheel(0, 100)
    assert read_center_level(5) == 140
    page.get_by_role("slider", name="Slice").click(position={"x": 5, "y": 20})
    assert read_center_level(3) == 60
    assert page.locator(".marker").all_inner_texts() == ["A", "L", "P", "R"]
    assert len(posted_urls) == 1
    assert "Series: FLAIR Slice: 0" in download_report_text(page)


def test_open_page_never_mixes_two_models_after_a_promotion(server, page, alias, searched):
    old_study = open_scan(page, EXAMPLE_PNG)
    run_directory = searched.run_directory
    model_name = tumorboard.promote(
        run_directory, row="mobilenet-knn", force=True, storage=server.storage
    ).model
    server.wait_for_model(model_name)
    assert server.client.get(f"/studies/{old_study['id']}/slices/0/overlay").status_code == 409
    page.get_by_label("Method").select_option("canny")
    page.get_by_text(f"This result is from {old_study['model']}").wait_for()
    assert not page.locator(".legend").is_visible()
    page.get_by_role("button", name="Classify again").click()
    page.locator(".stage", has_text=f"Model {model_name}").locator(".legend").wait_for()


def test_reviewed_cases_train_a_model_that_is_compared_and_promoted(
    server, page, alias, phantoms, storage_copy, command, tmp_path
):
    for record in server.list_cases():  # The page is to show only this test's cases.
        server.settle_case(record, None)
    old_split = pd.read_parquet(storage_copy / "first/split.parquet")
    old_test_rows = old_split.query("side == 'test'")
    patients = {"visit 1": "Jane-8", "visit 2": "Jane-8", "test patient": old_test_rows["patient"].iloc[0]}
    for seed, (case_id, patient) in enumerate(patients.items(), 1):
        page.reload()
        page.get_by_label("API key").fill(API_KEY)
        page.get_by_label("Case ID").first.fill(case_id)
        open_scan(page, scans.encode_dicom(generate_noise(seed, (64, 64)), PatientID=patient))
        assert "Needs review" in page.locator("aside").inner_text()

    page.get_by_role("link", name="Review queue").click()
    page.get_by_label("Review key").fill(REVIEW_KEY)
    page.keyboard.press("Enter")
    expected_labels = {}
    for case_id in patients:
        page.locator(".stage", has_text=f"Case {case_id}").locator(".legend").wait_for()
        record = server.find_case(case_id)
        probabilities = record["prediction"]["probabilities"]
        label = expected_labels[record["id"]] = min(probabilities, key=probabilities.get)
        page.get_by_role("group", name="Class").get_by_role("button", name=label).click()
        page.keyboard.press("Enter")
    page.get_by_text("No case is waiting for review.").wait_for()
    with page.expect_download() as download:
        page.get_by_role("button", name="Export for training").click()
    download.value.save_as(tmp_path / "reviewed.zip")

    removed_members = ("tuned", "mobilenet-attention", "mobilenet-knn")
    run_command(
        *("tumorboard", "search", "--from=first", "--name=second", "--storage", storage_copy),
        *("--data", phantoms, "--data", tmp_path / "reviewed.zip", "--set=fusions=[best-single]"),
        *(f"--set=members.{name}=null" for name in removed_members),
        env=build_environment(TUMORBOARD_RUNTIME="float32"),  # Converting the backbone would take longer.
    )
    split = pd.read_parquet(storage_copy / "second/split.parquet")
    reviewed_rows = split.set_index(split["path"].map(lambda path: Path(path).stem)).loc[
        list(expected_labels)
    ]
    assert reviewed_rows["label"].to_dict() == expected_labels
    assert reviewed_rows["side"].tolist() == ["train", "train", "left_out"]
    assert reviewed_rows["group"].iloc[0] == reviewed_rows["group"].iloc[1]
    assert sorted(split.query("side == 'test'")["hash"]) == sorted(old_test_rows["hash"])

    comparison = json.loads(command("compare", "first", "second", "--json", "--storage", storage_copy))
    assert (comparison["compared_on"], comparison["cases"]) == ("test", len(old_test_rows))
    # One member may score significantly worse than the four of `first`, which only --force overrides.
    command("promote", storage_copy / "second", "--force", "--storage", server.storage)
    server.wait_for_model(alias.read_current_event().model)
    assert server.client.get("/health").json()["model"].startswith("second@")


def test_abandoned_explanation_stops(server):
    explainer = server.find_replica("Explainer")

    def get_cpu_seconds():
        return sum(explainer.cpu_times()[:2])

    def explain_image(sample_count):
        server.client.post(
            f"/explain?method=lime&samples={sample_count}", files=EXAMPLE_UPLOAD
        ).raise_for_status()

    explain_image(16)  # The first call imports Captum.
    start_seconds = get_cpu_seconds()
    explain_image(64)
    baseline_seconds = get_cpu_seconds() - start_seconds

    request = server.client.build_request("POST", "/explain?method=lime&samples=1024", files=EXAMPLE_UPLOAD)
    connection = http.client.HTTPConnection(request.url.host, request.url.port)
    start_seconds = get_cpu_seconds()
    connection.request("POST", request.url.raw_path.decode(), request.read(), dict(request.headers))
    wait_until(lambda: get_cpu_seconds() > start_seconds + baseline_seconds, server.log_path)
    connection.close()
    explain_image(16)  # It starts only once the abandoned explanation has ended.
    assert get_cpu_seconds() - start_seconds < 8 * baseline_seconds  # To finish would take 16 times as long.


@pytest.mark.parametrize(
    ("key", "path_filter"),
    [(API_KEY, "--exclude-path-regex"), (REVIEW_KEY, "--include-path-regex")],
    ids=["model routes", "review routes"],
)
def test_schemathesis_finds_no_server_error(server, key, path_filter, tmp_path):
    result = run_command(
        *("schemathesis", "run", server.client.base_url.join("/openapi.json")),
        *("-H", f"Authorization: Bearer {key}", path_filter, "^/review"),
        *("--checks=not_a_server_error", "--max-examples=8", "--seed=0"),
        *("--phases=coverage,fuzzing", "--generation-database=none"),
        cwd=tmp_path,
    )
    assert int(re.search(r"(\d+) generated, \1 passed", result.stdout)[1]) > 20


def test_promotion_switches_the_model_without_a_failed_request(server, alias, study_search):
    with generate_load(server) as responses:
        model_name = tumorboard.promote(study_search, force=True, storage=server.storage).model
        wait_until(lambda: responses[-1].json()["model"] == model_name, server.log_path)
    assert responses[0].json()["model"].startswith("first@")
    server.wait_for_model(model_name)
    assert server.client.get("/card").json()["model"] == model_name


def test_study_is_classified_from_dicom_files_a_zip_or_a_volume(server, alias, study_search):
    model_name = tumorboard.promote(study_search, force=True, storage=server.storage).model
    volume = scans.encode_nifti(STUDY_SLICES)
    series = scans.make_dicom_series("P", STUDY_SLICES)
    expected = tumorboard.load(study_search).predict(volume)
    server.wait_for_model(model_name)

    for files in (
        to_multipart(series),
        {"file": ("series.zip", scans.encode_zip(series))},
        {"file": ("volume.nii.gz", volume)},
    ):
        result = server.client.post("/predict", files=files).json()
        assert "tumorboard-data" not in json.dumps(result)  # The name of the server's temporary directory.
        for prediction, expected_prediction in zip(
            [*result["slices"], result["study"]], [*expected.slices, expected.study], strict=True
        ):
            assert prediction["probabilities"] == pytest.approx(expected_prediction.probabilities, abs=0.01)
    assert server.client.post("/explain?slice=1", files=to_multipart(series)).json()["model"] == model_name


def test_series_field_selects_one_series_of_a_study(server):
    files = scans.make_dicom_series("P", STUDY_SLICES, 1, "first")
    files |= scans.make_dicom_series("P", STUDY_SLICES[:2], 2, "second")
    response = server.client.post("/predict", files=to_multipart(files), data={"series": "second"})
    assert len(response.json()["slices"]) == 2


def test_skipped_localizer_is_reported_in_a_header(server):
    localizer = scans.encode_dicom(NOISE, SeriesDescription="localizer")
    archive = scans.encode_zip(scans.make_dicom_series("P", STUDY_SLICES) | {"scout": localizer})
    response = server.client.post("/predict", files={"file": ("Jane.zip", archive)})
    assert "1 localiser" in response.headers["X-Left-Out"]


def test_broken_promotion_is_skipped_by_running_and_restarted_replicas(server, alias):
    served_event = alias.read_current_event()
    with generate_load(server) as responses:
        alias.append_event(served_event.model_copy(update={"folder": "missing"}))
        wait_until(lambda: server.client.get("/health").json()["problem"], server.log_path)
        killed_replica = server.find_replica("Predictor")
        killed_replica.kill()
        response_count = len(responses)
        wait_until(lambda: len(responses) > response_count + 4, server.log_path)
    assert {response.json()["model"] for response in responses} == {served_event.model}
    assert server.find_replica("Predictor") != killed_replica
