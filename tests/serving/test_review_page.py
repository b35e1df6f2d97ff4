"""The review page in a browser. Its server has the real routes and storage, but no model."""

import os
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import uvicorn
from playwright.sync_api import expect

from tests import scans
from tests.processes import find_free_port, wait_until
from tests.serving.clients import REVIEW_KEY, create_stub_api
from tests.serving.review_cases import START_TIME, generate_noise, serve_scan, write_case_files
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.review_case import SettleRequest
from tumorboard.serving.server_config import KeyHashes
from tumorboard.storage.path import StoragePath

TIMEOUT_MS = 90_000
VOLUME = scans.encode_nifti(generate_noise(0, (6, 32, 32)))

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture
def prediction_log(tmp_path):
    return PredictionLog(StoragePath.from_location(tmp_path))


@pytest.fixture
def queue(prediction_log):
    return prediction_log.review_queue


@pytest.fixture
def page(browser, prediction_log, monkeypatch):
    """The review page before its key is entered. A script error or an outside request fails the test."""
    monkeypatch.setenv("TUMORBOARD_REVIEW_KEY", REVIEW_KEY)
    port = find_free_port()
    api = create_stub_api(prediction_log, KeyHashes.from_environment())
    server = uvicorn.Server(uvicorn.Config(api, port=port, log_config=None, ws="none"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started, Path(os.devnull))
    url, errors, requested_urls = f"http://127.0.0.1:{port}", [], []
    with browser.new_page(viewport={"width": 1366, "height": 768}) as page:
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(f"{url}/review/page")
        yield page
    server.should_exit = True
    thread.join()
    assert errors == []
    assert all(other.startswith((url, "data:", "blob:")) for other in requested_urls)


@pytest.fixture
def record_ids(prediction_log):
    """Queues the images A, B and C, in this order."""
    times = [START_TIME + timedelta(minutes=index) for index in range(3)]
    return [
        serve_scan(prediction_log, ord(name), name, time=time).id
        for name, time in zip("ABC", times, strict=True)
    ]


def sign_in(page, key=REVIEW_KEY):
    page.get_by_label("Review key").fill(key)
    page.keyboard.press("Enter")


def wait_for_case(page, case_id):
    expect(page.locator("#viewer .corner.top.left")).to_contain_text(f"Case {case_id}")
    expect(page.locator("#viewer .decision")).to_be_visible()


def list_labels(queue):
    return {case.case_id: case.settled.label for case in queue.list_cases("settled")}


def test_repeated_input_never_settles_the_next_case(page, queue, record_ids):
    sign_in(page, "a wrong key")
    expect(page.locator("#message")).to_have_text("Enter a valid review key.")
    sign_in(page)
    wait_for_case(page, "A")
    settle_button = page.locator(".decision .primary")
    expect(settle_button).to_be_disabled()
    expect(page.locator(".decision [aria-pressed=true]")).to_have_count(0)
    page.get_by_role("button", name="meningioma").click()
    settle_button.dblclick()
    wait_for_case(page, "B")
    page.keyboard.press("Enter")
    expect(settle_button).to_be_disabled()

    # C has an unsent label when the second click of a slow double-click on B's button arrives.
    page.keyboard.press("n")
    wait_for_case(page, "C")
    page.keyboard.press("1")
    page.keyboard.press("p")
    wait_for_case(page, "B")
    page.keyboard.press("0")
    page.keyboard.down("Enter")
    wait_for_case(page, "C")
    page.keyboard.down("Enter")  # The key is still held, so this is a repeat.
    settle_button.dispatch_event("click", {"detail": 2})
    page.keyboard.up("Enter")
    page.get_by_role("tab", name="Settled 2").click()
    wait_for_case(page, "B")
    assert list_labels(queue) == {"A": "meningioma", "B": None}


def test_settling_one_case_keeps_the_input_on_another(page, queue, record_ids):
    sign_in(page)
    wait_for_case(page, "A")
    page.keyboard.press("3")
    page.get_by_label("Note", exact=True).press_sequentially(
        "<b>up</b> 1 n"
    )  # These keys are no shortcuts here.
    page.get_by_role("button", name="Next case").click()
    wait_for_case(page, "B")
    page.keyboard.press("1")
    page.keyboard.press("Enter")
    wait_for_case(page, "C")
    page.keyboard.press("p")
    wait_for_case(page, "A")
    page.get_by_role("button", name="Settle as no_tumor").click()
    wait_for_case(page, "C")
    assert list_labels(queue) == {"A": "no_tumor", "B": "glioma"}
    assert queue.read_case(record_ids[0]).settled.note == "<b>up</b> 1 n"

    page.keyboard.press("u")
    wait_for_case(page, "A")
    expect(page.locator(".decision li")).to_contain_text(
        ["flagged", "as no_tumor (<b>up</b> 1 n)", "reopened"]
    )
    expect(page.locator(".decision .primary")).to_be_disabled()
    assert list_labels(queue) == {"B": "glioma"}


def test_decision_of_another_reviewer_is_shown_and_not_overwritten(page, queue, record_ids):
    sign_in(page)
    wait_for_case(page, "A")
    queue.settle_case(record_ids[0], SettleRequest(label="no_tumor"))
    page.keyboard.press("1")
    page.keyboard.press("Enter")
    expect(page.locator("#message")).to_contain_text("Another decision on A came first")
    expect(page.locator(".decision")).to_contain_text("Settled as no_tumor.")
    assert list_labels(queue) == {"A": "no_tumor"}
    page.keyboard.press("n")
    wait_for_case(page, "B")


def test_volume_opens_whole_and_its_label_stays_with_the_chosen_slice(page, prediction_log, queue):
    record = serve_scan(prediction_log, VOLUME, "V")
    sign_in(page)
    wait_for_case(page, "V")
    page.keyboard.press("End")
    expect(page.locator("#viewer .stage canvas")).to_have_attribute("data-slice", "5")
    page.keyboard.press("2")
    page.keyboard.press("Home")
    page.get_by_role("button", name="Settle slice 5 as meningioma").click()
    expect(page.locator("#placeholder")).to_have_text("No case is waiting for review.")
    assert queue.read_case(record.id).reviewed_prediction.slice == 5
    page.get_by_role("tab", name="Settled 1").click()
    expect(page.locator("#viewer .stage canvas")).to_have_attribute("data-slice", "5")


def test_long_queue_without_images_is_paged_on_a_phone(page, queue, tmp_path):
    record_ids = write_case_files(tmp_path, 61)
    (tmp_path / f"@served/cases/{record_ids[-1]}.json").write_text("{")
    page.set_viewport_size({"width": 375, "height": 700})
    page.reload()
    sign_in(page)
    expect(page.locator("#position")).to_have_text("1 of 60")
    expect(page.locator("#image-notice")).to_contain_text("restart the server with --set keep_images=true")
    expect(page.locator("#summary .probabilities")).to_have_text("glioma50.0%meningioma20.0%no_tumor30.0%")
    expect(page.locator("#warnings")).to_contain_text(f"{record_ids[-1]}.json is damaged")
    page.get_by_text("List of cases").click()
    page.get_by_role("button", name="Next page").click()
    expect(page.locator("#position")).to_have_text("26 of 60")
    page.get_by_role("button", name="Previous case").click()
    expect(page.locator("#position")).to_have_text("25 of 60")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.get_by_role("button", name="none of these").click()
    page.get_by_role("button", name="Settle as none of these").click()
    expect(page.locator("#position")).to_have_text("25 of 59")
    assert list_labels(queue) == {"case 24": None}
