"""`tumorboard audit` on a dataset with one planted problem of each kind."""

import contextlib
import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from tests.scans import encode_png, make_phantom_png, write_files
from tumorboard.cli.main import main
from tumorboard.data.phantoms import generate_phantom

HTML_LABEL = "<img src=x onerror=document.title=1>"


def write_dataset(directory):
    """Write labels.csv with its images, and a second dataset `other` with a duplicate of row 5."""
    rows = [(generate_phantom("glioma", seed)[0], "a", f"P{seed}", "train") for seed in range(1, 20)]
    rows += [  # this class is 16 pixels wider, which is a shortcut
        (np.pad(generate_phantom("pituitary", seed)[0], 8), HTML_LABEL, f"P{seed}", "train")
        for seed in range(20, 40)
    ]
    blank = np.zeros((192, 192), np.uint8)
    rows += [
        (np.rot90(rows[0][0]), "a", "T1", "test"),  # row 39: a duplicate of row 0
        (generate_phantom("glioma", 60)[0], "a", "P2", "test"),  # row 40: the patient of row 1
        (rows[2][0][:, ::-1], HTML_LABEL, "P77", "train"),  # row 41: row 2 with the other label
        (generate_phantom("glioma", 50)[0], "a", "P003", "train"),  # an ID that resembles P3
        (blank, "a", "Anonymous", "train"),
        (blank, HTML_LABEL, "Anonymous", "train"),
    ]
    files = {f"{index}.png": encode_png(row[0]) for index, row in enumerate(rows)}
    table = [(path, *row[1:]) for path, row in zip(files, rows, strict=True)]
    files["other/duplicate.png"] = encode_png(rows[5][0][::-1])
    files["other/unrelated.png"] = make_phantom_png(99)
    write_files(directory, files)
    columns = ["path", "label", "patient", "split"]
    pd.DataFrame(table, columns=columns).to_csv(directory / "labels.csv", index=False)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    write_dataset(directory)
    with (
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        pytest.raises(SystemExit) as exit_info,
    ):
        main(["audit", "labels.csv", "--against", "other", "--out", "out", "--storage", "runs"])
    assert not exit_info.value.code
    return SimpleNamespace(
        directory=directory, output=stdout.getvalue(), table=pd.read_parquet(directory / "out/images.parquet")
    )


def test_table_has_absolute_paths(audit):
    assert audit.table["path"][0] == str(audit.directory / "0.png")


@pytest.mark.parametrize(
    ("column", "expected_rows"), [("copy_group", [0, 2, 39, 41]), ("group", [0, 1, 2, 39, 40, 41, 42])]
)
def test_table_groups_the_related_rows(audit, column, expected_rows):
    assert np.flatnonzero(audit.table.duplicated(column, keep=False)).tolist() == expected_rows


@pytest.mark.parametrize(
    ("column", "expected_rows"), [("leaks_into_test", [0, 1]), ("has_two_labels", [2, 41])]
)
def test_table_flags_the_affected_rows(audit, column, expected_rows):
    assert np.flatnonzero(audit.table[column]).tolist() == expected_rows


def test_table_names_the_duplicate_in_the_other_dataset(audit):
    expected = {5: str(audit.directory / "other/duplicate.png")}
    assert audit.table["copy_in_other"].dropna().to_dict() == expected


@pytest.mark.parametrize(
    "expected",
    [
        "The given split leaks, and a search corrects it",
        "Overlap: 1 image",
        "2 training images would leak",
        "Anonymous",
        "P003, P3",
        "Found 2 blank images",
        "The shortcut is strong",
    ],
)
def test_finding_is_printed(audit, expected):
    assert expected in audit.output


def test_audit_without_ids_finds_the_patients_and_prints_the_measured_optimism(command, tmp_path):
    patients = np.arange(48) // 3
    labels = np.array(["glioma", "pituitary"])[patients % 2]
    files = {
        f"{label}/x{patient}_{row}.png": encode_png(generate_phantom(label, patient, row % 3)[0])
        for row, (label, patient) in enumerate(zip(labels.tolist(), patients.tolist(), strict=True))
    }
    write_files(tmp_path / "data", files)
    output = command("audit", tmp_path / "data", "--out", tmp_path / "out", "--storage", tmp_path / "runs")
    table = pd.read_parquet(tmp_path / "out/images.parquet")
    assert (table.groupby(table["path"].str.extract(r"x(\d+)_\d+.png")[0])["group"].nunique() == 1).all()
    assert table["group"].nunique() == 16
    assert "the accuracy on inferred groups was" in " ".join(output.split())


@pytest.mark.parametrize("width", [1280, 375])
def test_report_shows_image_pairs_side_by_side_within_the_viewport(audit, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((audit.directory / "out/report.html").as_uri())
    images = page.locator("section", has_text="two labels").locator("img").all()
    first, second = (image.bounding_box() for image in images)
    assert first["y"] == second["y"]
    assert first["x"] + first["width"] <= second["x"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_report_opens_with_the_verdict(audit, browser):
    page = browser.new_page(viewport={"width": 375, "height": 800})
    page.goto((audit.directory / "out/report.html").as_uri())
    assert page.locator("h2").first.inner_text() == "The given split leaks, and a search corrects it"
    assert "2 images in 2 groups for testing" in page.locator("#verdict").inner_text()


def test_report_escapes_html_in_labels(audit, browser):
    page = browser.new_page()
    page.goto((audit.directory / "out/report.html").as_uri())
    assert HTML_LABEL in page.locator("#balance").inner_text()
    assert page.title() == "Audit of labels.csv"


def test_report_makes_no_network_requests(audit, browser):
    page = browser.new_page()
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto((audit.directory / "out/report.html").as_uri())
    assert [url for url in urls if not url.startswith(("file:", "data:"))] == []
