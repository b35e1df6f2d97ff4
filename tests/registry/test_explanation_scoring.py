import io
import json
from contextlib import redirect_stdout

import numpy as np
import pytest

import tumorboard
from tumorboard.cli.main import main
from tumorboard.explain.default_method import MethodScores, select_default_method
from tumorboard.explain.quality_metrics import measure_localization


@pytest.fixture(scope="module")
def scores(module_storage):
    """The JSON output of `score-explanations` for a member with an attention head, as `production`."""
    tumorboard.promote("first", row="mobilenet-attention", force=True, storage=module_storage)
    options = ["--images=4", "--method=saliency", "--json", f"--storage={module_storage}"]
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as exit_info:
        main(["score-explanations", "production", *options])
    assert not exit_info.value.code
    return json.loads(output.getvalue())


@pytest.fixture
def scores_by_method(scores):
    return {method_scores["name"]: method_scores for method_scores in scores["methods"]}


def test_cheap_and_requested_methods_are_scored_beside_two_baselines(scores_by_method):
    assert set(scores_by_method) == {"gradcam", "attention", "focus", "saliency", "centre", "random"}


def test_cheap_methods_are_localized_on_eight_times_the_images(scores_by_method):
    assert scores_by_method["saliency"]["masked_images"] == 3  # one image in four has no tumor
    assert scores_by_method["attention"]["masked_images"] == 24


def test_attention_points_at_tumors_more_often_than_a_random_map(scores_by_method):
    assert scores_by_method["attention"]["pointing"] > scores_by_method["random"]["pointing"]


def test_selected_method_becomes_the_default_of_the_model(scores, module_storage):
    assert tumorboard.load("production", module_storage).explainer.default_method == scores["default"]


def test_scores_are_written_to_the_card(scores, module_storage):
    (card_path,) = module_storage.glob("@aliases/production/models/*/card.md")
    assert "| attention (trained with masks) | 4 |" in card_path.read_text()


@pytest.mark.system
def test_gallery_shows_its_images_and_fits_a_phone_screen(scores, module_storage, browser):
    page = browser.new_page(viewport={"width": 375, "height": 800})
    page.goto((module_storage / "first/audit/explanations.html").as_uri())
    assert "pituitary" in page.locator("h2").all_inner_texts()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_default_is_the_best_localizing_cheap_method_that_is_more_faithful_than_random():
    def make_scores(name, deletion, pointing):
        constants = {"images": 9, "masked_images": 9, "insertion": 0, "iou": 0, "seconds": 0}
        return MethodScores(name=name, deletion=deletion, pointing=pointing, **constants)

    method_scores = [
        make_scores("unfaithful", deletion=0.7, pointing=0.9),
        make_scores("best", deletion=0.5, pointing=0.6),
        make_scores("imprecise", deletion=0.2, pointing=0.4),
        make_scores("expensive", deletion=0.1, pointing=1),
        make_scores("random", deletion=0.6, pointing=0),
    ]
    assert select_default_method(method_scores, ["unfaithful", "best", "imprecise"]).default == "best"


def test_plateau_in_a_heatmap_points_at_its_center():
    heatmap, mask = np.zeros((20, 20), np.float32), np.zeros((20, 20), bool)
    heatmap[2:9, 2:9] = 1
    mask[4:7, 4:7] = True
    assert measure_localization(heatmap, mask) == (True, pytest.approx(9 / 49))


def test_empty_heatmap_points_at_nothing():
    mask = np.ones((20, 20), bool)
    mask[4:7, 4:7] = False
    assert measure_localization(np.zeros((20, 20), np.float32), mask) == (False, 0)
