"""The leaderboard's HTML page: what the file discloses, and how it behaves in a browser."""

import pandas as pd
import pytest

from tests.reports.examples import INJECTION_CLASS_NAME
from tumorboard.reports.leaderboard_page import render_leaderboard_page
from tumorboard.runs.ranking import build_rankings, select_runs
from tumorboard.storage.path import StoragePath

BASE64_JPEG_PREFIX = "/9j/"


@pytest.fixture(scope="module")
def page_path(leaderboard_storage, tmp_path_factory):
    rankings = build_rankings(select_runs(StoragePath.from_location(leaderboard_storage), []))
    path = tmp_path_factory.mktemp("page") / "leaderboard.html"
    path.write_text(render_leaderboard_page(rankings, with_scans=False), "utf-8")
    return path


@pytest.fixture
def page(browser, page_path):
    """The open page. A network request, script error or console message fails the test."""
    problems = []
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(page_path.as_uri())
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def section(page):
    """The ranking of the runs `first` and `second`."""
    return page.locator("section").first


def find_table_row(section, label):
    return section.locator(".ranking tr").filter(has=section.page.get_by_role("button", name=label))


def list_visible_headings(section):
    """Return the headings of the ranking's columns that are wholly within the width of its container."""
    return section.locator(".ranking th").evaluate_all(
        """(cells) => cells.filter((cell) =>
            cell.getBoundingClientRect().right <= cell.closest(".scroll").getBoundingClientRect().right + 1
        ).map((cell) => cell.innerText)"""
    )


def select_rows_to_compare(section):
    find_table_row(section, "first/soft-vote").get_by_role("button", name="same model").click()
    for label in ("first/tuned", "second/soft-vote"):
        section.get_by_label(f"compare {label}").check()


def test_page_contains_no_patient_id_path_or_scan(page_path, leaderboard_storage, phantoms):
    html = page_path.read_text("utf-8")
    private_texts = ["phantom-", str(phantoms.parent), str(leaderboard_storage), ".png", BASE64_JPEG_PREFIX]
    assert [text for text in private_texts if text in html] == []


def test_scans_flag_embeds_the_worst_errors(leaderboard_storage, command, tmp_path):
    path = tmp_path / "scans.html"
    command("leaderboard", "first", "--html", path, "--scans", "--storage", leaderboard_storage)
    errors = pd.read_parquet(leaderboard_storage / "first/audit/worst_errors.parquet")
    assert path.read_text("utf-8").count(f'"{BASE64_JPEG_PREFIX}') == len(errors)


def test_clicking_a_row_draws_every_chart(section):
    section.get_by_role("button", name="first/soft-vote").click()
    titles = {caption.partition(":")[0] for caption in section.locator("figcaption").all_inner_texts()}
    assert titles >= {
        "Accuracy versus latency",
        "Confusion matrix",
        "ROC",
        "Reliability",
        "Threshold sensitivity",
        "Learning curves",
        "Fusion weights",
        "Member contributions",
        "Hyperparameter importance",
        "t-SNE",
    }
    assert sum(map(int, section.locator(".confusion td[style]").all_inner_texts())) == 64


def test_clicking_a_row_scrolls_to_its_details(section):
    section.get_by_role("button", name="first/soft-vote").click()
    heading = section.locator(".details h3").first
    assert heading.inner_text().startswith("first/soft-vote")
    assert abs(heading.bounding_box()["y"]) < 100


def test_rows_of_one_model_are_collapsed(section):
    names = section.locator(".ranking button.name")
    collapsed_labels = names.all_inner_texts()
    assert {"first/tuned", "first/mobilenet-knn", "first/shortcuts"} <= set(collapsed_labels)
    assert not [label for label in collapsed_labels if label.startswith("second/")]  # a copy of `first`
    find_table_row(section, "first/tuned").get_by_role("button", name="same model").click()
    assert set(names.all_inner_texts()) - set(collapsed_labels) == {"second/tuned"}


def test_scores_are_visible_on_a_phone(page, section):
    page.set_viewport_size({"width": 375, "height": 800})
    assert list_visible_headings(section)[:3] == ["name", "log loss", "accuracy"]


def test_every_column_is_visible_on_a_laptop(page, section):
    page.set_viewport_size({"width": 1366, "height": 768})
    headings = list_visible_headings(section)
    assert headings == section.locator(".ranking th").all_inner_texts()
    assert {"AUC", "validation versus leader"} <= set(headings)


def test_clicking_a_heading_sorts_and_then_reverses(section):
    for is_descending in (False, True):
        section.get_by_role("button", name="size MB").click()
        sizes = section.locator(".ranking td:nth-last-child(2)").all_inner_texts()
        model_sizes = sizes[:-1]  # the baseline has no size, and always comes last
        assert model_sizes == sorted(model_sizes, key=float, reverse=is_descending)


def test_filter_hides_the_other_rows(section):
    section.get_by_label("Filter").fill("second/mobilenet-k")
    assert section.locator(".ranking button.name").all_inner_texts() == ["second/mobilenet-knn"]


def test_selecting_a_class_shows_its_metrics(section):
    section.get_by_label("Class", exact=True).select_option("glioma")
    headings = section.locator(".ranking th").all_inner_texts()
    assert headings[1:6] == ["precision", "recall", "F1", "specificity", "AUC"]


def test_checking_two_rows_compares_them(section):
    select_rows_to_compare(section)
    assert "McNemar" in section.locator(".comparison").inner_text()
    assert "seed" in section.locator(".settings").inner_text()


def test_scores_can_be_shown_by_patient(section):
    select_rows_to_compare(section)
    section.get_by_label("By", exact=True).select_option("patient")
    assert section.locator(".metrics tbody tr").first.inner_text().split() == ["cases", "32", "32"]


def test_class_name_is_shown_as_text(page):
    assert INJECTION_CLASS_NAME in page.locator("section").last.inner_text()


@pytest.mark.parametrize("width", [1280, 375])
def test_page_fits_the_viewport(page, section, width):
    page.set_viewport_size({"width": width, "height": 800})
    section.get_by_role("button", name="first/soft-vote").click()
    select_rows_to_compare(section)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
