"""`cross-validate` with drawn outer folds."""

import json

import pandas as pd
import pytest

from tests import weights


@pytest.mark.shared_ray
def test_outer_folds_test_each_patient_once_and_pool_their_scores(phantoms, cache, command, tmp_path):
    member = f"{{backbone: {weights.SMALL_BACKBONE}, head: linear, sizes: 64}}"
    arguments = ["cross-validate", "--data", phantoms, "--folds=2", "--name=outer", "--storage", tmp_path]
    arguments += [f"--set=members={{linear: {member}}}", "--set=fusions=[]", "--set=time_budget=null"]
    command(*arguments)
    result = json.loads(command(*arguments, "--json"))

    first, second = (
        pd.read_parquet(tmp_path / f"outer-fold{fold}/split.parquet").query("side == 'test'")
        for fold in (1, 2)
    )
    assert (len(first), len(second), len({*first["patient"], *second["patient"]})) == (40, 40, 40)
    fold_scores, pooled = [winner["test"] for winner in result["winners"]], result["pooled"]
    assert (pooled["images"], pooled["groups"]) == (80, 40)
    assert pooled["log_loss"] == pytest.approx(sum(scores["log_loss"] for scores in fold_scores) / 2)
    mean_set_size = sum(scores["review"]["set_size"] for scores in fold_scores) / 2
    assert pooled["review"]["set_size"] == pytest.approx(mean_set_size)
