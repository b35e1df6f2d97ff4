"""`cross-validate --by site`, and the subgroups and covariates of its runs in every interface."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient

import tumorboard
from tests import scans, weights
from tests.serving.clients import create_stub_api
from tumorboard.runs.run import ModelLocation
from tumorboard.runs.stored_predictions import StoredPredictions
from tumorboard.serving.explainer import Explainer
from tumorboard.serving.predictor import Predictor
from tumorboard.serving.server_config import ServerSettings

pytestmark = pytest.mark.shared_ray

SITES = ["@North", "<b>South|West"]  # a spreadsheet formula, HTML and Markdown
RARE_SCANNER = "Prototype"
MEMBER = {"backbone": weights.SMALL_BACKBONE, "head": "linear", "sizes": 64}
SETTINGS = {
    "members": {"linear": MEMBER},
    "fusions": [],
    "time_budget": None,
    "data.subgroups": "scanner",
    "data.covariates": ["age", "surgery"],
}


@pytest.fixture(scope="module")
def table(phantoms, tmp_path_factory):
    """The phantoms at two sites. Each site has one patient on RARE_SCANNER, and 7 and 12 on the others."""
    table = pd.read_csv(phantoms).drop(columns="mask")
    patients = table["patient"].str.removeprefix("phantom-").astype(int)
    table["path"] = [phantoms.parent / path for path in table["path"]]
    table["site"] = [SITES[patient // 20] for patient in patients]
    table["scanner"] = pd.cut(patients % 20, [-1, 0, 7, 19], labels=[RARE_SCANNER, "Old", "New"])
    table["age"] = 30 + 3 * (patients // 4)  # unrelated to the label
    table["surgery"] = table["label"].isin(["no_tumor", "pituitary"]).map({True: "no", False: "yes"})
    path = tmp_path_factory.mktemp("sites") / "sites.csv"
    table.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def storage(table):
    return table.parent / "runs"


@pytest.fixture(scope="module")
def result(table, storage, cache):
    return tumorboard.cross_validate(table, by="site", name="sites", settings=SETTINGS, storage=storage)


def test_each_site_is_tested_once_and_never_trained_on(result, table, storage, command):
    sites = pd.read_csv(table)["site"]
    assert result.left_out == sorted(SITES)
    for site, search in zip(result.left_out, result.searches, strict=True):
        sides = search.run.directory.read_table("split.parquet")["side"]
        assert sides.tolist() == (sites == site).map({True: "test", False: "train"}).tolist()
        pooled_scores = result.pooled.by_subgroup["site"].subgroups[site]
        assert pooled_scores.log_loss == pytest.approx(search.winner.test.log_loss)

    flags = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    output = command(
        "cross-validate", "--data", table, "--by=site", "--name=sites", "--storage", storage, *flags
    )
    assert "sites-fold2  @North" in output
    assert f"the worst test subgroup is {result.pooled.by_subgroup['site'].worst}" in output


def test_reports_show_subgroups_and_none_names_a_small_one(result, storage, command):
    run_flags = ["sites-fold1", "--storage", storage]
    for arguments in (
        ["card"],
        ["leaderboard"],
        ["leaderboard", "--row=linear"],
        ["leaderboard", "--html=-"],
    ):
        output = command(*arguments, *run_flags)
        assert "(merged) combines subgroups" in output
        assert RARE_SCANNER not in output
    model_files = [path for path in (storage / "sites-fold1/model").rglob("*") if path.is_file()]
    assert not any(RARE_SCANNER.encode() in path.read_bytes() for path in model_files)
    card = command("card", *run_flags)
    assert r"| \<b\>South\|West | 40 | 20 |" in card
    assert "is from one site that was left out of training" in card


def test_page_shows_every_subgroup_as_text(result, storage, command, browser):
    page = browser.new_page()
    page.set_content(command("leaderboard", "sites-fold1", "--html=-", "--storage", storage))
    page.get_by_label("Scores").select_option("test")
    names = page.locator(".subgroups td:first-child").all_inner_texts()
    worst = result.searches[0].winner.test.by_subgroup["scanner"].worst
    assert names == [f"{name} worst" if name == worst else name for name in ("New", "(merged)", SITES[1])]
    assert worst in page.locator(".ranking tbody tr").first.inner_text()
    page.close()


def test_evaluate_uses_the_models_subgroups_where_the_data_has_them(result, table, storage, tmp_path):
    pd.read_csv(table).tail(40).drop(columns="site").to_csv(tmp_path / "other.csv", index=False)
    evaluation = tumorboard.evaluate("sites-fold1", tmp_path / "other.csv", storage=storage)
    expected = result.searches[0].winner.test.by_subgroup["scanner"].subgroups["New"]
    actual = evaluation.unseen.by_subgroup["scanner"].subgroups["New"]
    assert (actual.images, actual.log_loss) == (24, pytest.approx(expected.log_loss, abs=1e-3))
    assert "There are no scores by site, which other.csv lacks." in evaluation.notes


def test_run_is_not_resumed_with_other_subgroup_values(result, table, storage, tmp_path):
    pd.read_csv(table).replace("Old", "New").to_csv(tmp_path / "edited.csv", index=False)
    with pytest.raises(tumorboard.TumorboardError, match="exists, with other values of scanner"):
        tumorboard.cross_validate(
            tmp_path / "edited.csv", by="site", name="sites", settings=SETTINGS, storage=storage
        )


@pytest.fixture(scope="module")
def covariate_model(result, storage):
    tumorboard.promote("sites-fold1", row="with-covariates", force=True, storage=storage)
    return tumorboard.load("production", storage)


@pytest.fixture(scope="module")
def scored_image(result, table):
    """The path, the covariates and the stored probabilities of the first test image of `with-covariates`."""
    stored = StoredPredictions(result.searches[0].run)
    row = pd.read_csv(table).iloc[stored.get_case_rows("test")[0]]
    probabilities = stored.get_predictions("with-covariates", "test").probabilities[0]
    return (
        row["path"],
        {"age": int(row["age"]), "surgery": row["surgery"]},
        pytest.approx(probabilities, abs=1e-3),
    )


def test_leaking_covariate_is_reported_and_has_a_baseline(result, table, storage, command, tmp_path):
    rows = {row.name: row for row in result.searches[0].leaderboard}
    assert (rows["covariates"].kind, rows["with-covariates"].covariates) == ("baseline", ["age", "surgery"])
    assert rows["covariates"].test.auc > 0.75  # `surgery` halves the classes, which gives 5/6
    flags = ["--set=data.covariates=[age, surgery]", "--out", tmp_path, "--storage", storage]
    findings = {text.partition(":")[0]: text for text in command("audit", table, *flags).split("\n\n")}
    assert "may leak the label" in findings["Label by surgery"]
    assert "No action is needed" in findings["Label by age"]
    assert "No action is needed" in findings["Label by site"]
    with pytest.raises(tumorboard.TumorboardError, match="label holds the label"):
        command("audit", table, *flags, "--set=data.covariates=label")


def test_python_and_commands_reproduce_the_test_prediction(
    covariate_model, scored_image, table, storage, command
):
    path, covariates, expected = scored_image
    flags = [f"--covariate={name}={value}" for name, value in covariates.items()]
    predictions = [covariate_model.predict(path, covariates=covariates).model_dump()]
    for arguments in (flags, ["--covariate-table", table]):
        predictions.append(
            json.loads(command("predict", "production", path, "--json", "--storage", storage, *arguments))
        )
    for prediction in predictions:
        assert list(prediction["probabilities"].values()) == expected
        assert "missing_covariates" not in prediction["review_reasons"]

    incomplete_prediction = covariate_model.predict(path, covariates={"age": covariates["age"]})
    assert list(incomplete_prediction.probabilities.values()) != expected
    assert "missing_covariates" in incomplete_prediction.review_reasons
    with pytest.raises(tumorboard.TumorboardError, match="Did you mean age"):
        covariate_model.predict(path, covariates={"agee": 50})
    with pytest.raises(tumorboard.TumorboardError, match="has no row for an image without a path"):
        covariate_model.predict(Path(path).read_bytes(), covariates=table)


def test_evaluate_reads_the_covariates_and_export_rejects_them(
    covariate_model, result, table, storage, tmp_path
):
    row = next(row for row in result.searches[0].leaderboard if row.covariates)
    pd.read_csv(table).tail(40).to_csv(tmp_path / "other.csv", index=False)
    evaluation = tumorboard.evaluate("production", tmp_path / "other.csv", storage=storage)
    assert evaluation.unseen.log_loss == pytest.approx(row.test.log_loss, abs=1e-3)
    with pytest.raises(tumorboard.TumorboardError, match="reads the covariates age, surgery"):
        tumorboard.export_model("production", tmp_path / "export", storage=storage)


class UnbatchedPredictor(Predictor):
    """A predictor for this process, where Serve's batching is unavailable."""

    async def _predict_members(self, pair):
        model, image = pair
        return model.ensemble.member_runner(image[None], np.arange(1))


def test_http_routes_pass_the_covariates_to_the_replicas(covariate_model, scored_image):
    path, covariates, expected = scored_image
    arguments = ModelLocation(covariate_model.ensemble.directory), ServerSettings(), torch.get_num_threads()
    predictor, explainer = UnbatchedPredictor(*arguments), Explainer(*arguments, None)
    api = create_stub_api(
        predict=predictor.predict, explain=explainer.explain, create_report=explainer.create_report
    )

    with TestClient(api, base_url="http://127.0.0.1") as client:

        def post_scan(route, text):
            return client.post(route, files={"file": Path(path).read_bytes()}, data={"covariates": text})

        prediction = post_scan("/predict", json.dumps(covariates)).json()
        shap = post_scan("/explain?method=member-shap", json.dumps(covariates)).json()["shap"]
        report_text = scans.extract_pdf_text(post_scan("/report?method=member-shap", '{"age": 54}').content)
        assert [post_scan("/predict", text).status_code for text in ("age=54", '{"age": "old"}')] == [
            422,
            422,
        ]

    assert list(prediction["probabilities"].values()) == expected
    assert list(shap["values"]) == ["linear", "covariate age", "covariate surgery"]
    assert shap["base"] + sum(shap["values"].values()) == pytest.approx(
        prediction["probabilities"][prediction["label"]], abs=1e-4
    )
    assert "Covariates: age 54, surgery not given" in report_text
