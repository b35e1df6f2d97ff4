import numpy as np
import pandas as pd
import pytest

from tumorboard.data.decoder import decode_image


def test_selected_fold_reproduces_the_out_of_fold_probabilities(searched, model, phantoms):
    split = pd.read_parquet(searched.run_directory / "split.parquet")
    member = model.ensemble.member_runner.member_names[0]
    out_of_fold = pd.read_parquet(searched.run_directory / f"out_of_fold/{member}.parquet")
    for row, expected in out_of_fold[::9].itertuples(index=False):
        ensemble = model.explainer.select_fold(split["validation_fold"][row]).ensemble
        pixels, _ = ensemble.preprocessor(decode_image(phantoms.parent / split["path"][row]))
        probabilities_by_fold = ensemble.member_runner(pixels[None], np.arange(1)).probabilities[0, :, 0]
        assert probabilities_by_fold == pytest.approx(expected[None], abs=0.08)
