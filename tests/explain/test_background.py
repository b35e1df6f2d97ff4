from tumorboard.data.phantoms import generate_example_png
from tumorboard.explain.background import load_balanced_background


def test_background_has_equally_many_scans_of_each_class(model, phantoms):
    assert load_balanced_background(phantoms, model.ensemble.preprocessor).shape == (80, 224, 224, 1)


def test_background_changes_the_shap_base_but_not_the_output(model, phantoms):
    custom, default = (
        model.explain(generate_example_png(), "shap", samples=16, background=background).shap
        for background in (phantoms, None)
    )
    assert custom.output == default.output
    assert custom.base != default.base
