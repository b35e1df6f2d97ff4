import json
import shutil

import numpy as np
import pandas as pd
import pytest

import tumorboard
from tumorboard import TumorboardError
from tumorboard.reports.templating import load_template


def list_alias_files(storage):
    return [path for path in (storage / "@aliases").rglob("*") if path.is_file()]


def replace_in_record(storage, old, new):
    record_path = storage / "first/run.json"
    record_path.write_text(record_path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def promoted_row(module_storage):
    """Promotes the row `lightgbm` to `production` in `module_storage`, and then deletes its run."""
    row = next(row for row in tumorboard.leaderboard(storage=module_storage) if row.name == "lightgbm")
    tumorboard.promote("first", row=row.name, force=True, storage=module_storage)
    shutil.rmtree(module_storage / "first")
    return row


def test_promoted_row_reproduces_its_test_scores_without_its_run(promoted_row, module_storage, phantoms):
    table = pd.read_csv(phantoms).query("fold == 1")
    model = tumorboard.load("production", module_storage)
    predictions = model.predict([phantoms.parent / path for path in table["path"]])
    label_probabilities = [
        prediction.probabilities[label] for prediction, label in zip(predictions, table["label"], strict=True)
    ]
    flagged_fraction = np.mean([prediction.needs_review for prediction in predictions])
    assert -np.log(label_probabilities).mean() == pytest.approx(promoted_row.test.log_loss, abs=1e-3)
    assert flagged_fraction == promoted_row.test.review.needs_review


def test_promoted_card_lists_licenses_and_image_counts(promoted_row, module_storage, command):
    card = command("card", "production", "--storage", module_storage)
    assert "mobilenetv3_small_100.lamb_in1k: apache-2.0" in card
    assert "| no_tumor | 16 | 4 | 0 |" in card
    assert "named as healthy" not in card


def test_promoted_files_contain_no_patient_id_or_source_path(promoted_row, module_storage, phantoms):
    paths = list_alias_files(module_storage)
    assert paths
    for path in paths:
        content = path.read_bytes()
        assert b"phantom-" not in content
        assert str(phantoms.parent).encode() not in content


def test_search_cannot_take_the_name_of_an_alias(promoted_row, module_storage):
    with pytest.raises(TumorboardError, match="is an alias"):
        tumorboard.search(name="production", storage=module_storage)


def test_each_rollback_goes_back_one_promotion_and_stays_in_the_history(storage_copy, command):
    def run_promote(*arguments):
        return command("promote", *arguments, "--storage", storage_copy)

    for row in ("mobilenet-linear", "mobilenet-knn", "mobilenet-attention"):
        run_promote("first", "--row", row, "--force")
    assert "(mobilenet-knn)" in run_promote("--rollback")
    assert "(mobilenet-linear)" in run_promote("--rollback")
    with pytest.raises(TumorboardError, match="no earlier model"):
        run_promote("--rollback")
    actions = [line.split()[3] for line in run_promote("--history").splitlines()]
    assert actions == ["promote", "promote", "promote", "rollback", "rollback"]
    card = json.loads(command("card", "production", "--json", "--storage", storage_copy))
    assert card["row"]["name"] == "mobilenet-linear"


@pytest.mark.parametrize(
    ("old", "new", "message", "lacks_healthy_class"),
    [
        pytest.param('"synthetic": false', '"synthetic": true', "synthetic", False, id="synthetic"),
        pytest.param('"split_by": "group"', '"split_by": "image"', "leak", False, id="split-by-image"),
        pytest.param('"no_tumor"', '"metastasis"', "Its classes are", True, id="other-classes"),
    ],
)
def test_failed_check_blocks_promotion_unless_forced(
    storage_copy, command, old, new, message, lacks_healthy_class
):
    first_event = tumorboard.promote("first", row="mobilenet-linear", force=True, storage=storage_copy)
    replace_in_record(storage_copy, old, new)
    options = {"row": "mobilenet-knn", "storage": storage_copy}
    with pytest.raises(TumorboardError, match=message):
        tumorboard.promote("first", **options)
    assert command("card", "production", "--storage", storage_copy).startswith(f"# {first_event.model}")
    assert message in tumorboard.promote("first", force=True, **options).forced[0]
    card = command("card", "production", "--storage", storage_copy)
    assert ("named as healthy" in card) == lacks_healthy_class


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row": "shortcuts"}, "is a baseline"),
        ({"row": "gredy"}, "Did you mean greedy"),
        ({"alias": "first"}, "is a run"),
        ({"alias": "../up"}, "is not a valid name for an alias"),
    ],
)
def test_invalid_row_or_alias_is_rejected_without_writing(storage_copy, options, message):
    with pytest.raises(TumorboardError, match=message):
        tumorboard.promote("first", storage=storage_copy, **options)
    assert list_alias_files(storage_copy) == []


def test_model_that_fails_to_load_leaves_no_copy(storage_copy):
    (storage_copy / "first/members/tuned.safetensors").write_bytes(b"truncated")
    with pytest.raises(TumorboardError, match="damaged or incomplete"):
        tumorboard.promote("first", row="tuned", force=True, storage=storage_copy)
    assert list_alias_files(storage_copy) == []


@pytest.mark.system
def test_alias_can_be_stored_in_s3(searched, s3, model):
    tumorboard.promote(searched.run_directory, force=True, storage="s3://runs/promoted")
    assert tumorboard.load("production", "s3://runs/promoted").ensemble.info == model.ensemble.info


def test_card_template_escapes_markdown_in_class_names():
    template = load_template("card.md").environment.from_string("{{ name }}")
    rendered = template.render(name="no_tumor |\n<b> [x](http://y) _z_")
    assert rendered == r"no_tumor \| \<b\> \[x\](http\://y) \_z\_"
