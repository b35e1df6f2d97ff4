"""AutoGluon MultiModal on the image files. `time_limit` covers only training, so it exceeds the budget."""

import tempfile

from autogluon.multimodal import MultiModalPredictor
from task import Task


def main() -> None:
    task = Task.from_arguments()
    table, is_validation = task.train_table[["path", "label"]], task.compute_validation_mask()
    with tempfile.TemporaryDirectory() as directory:
        predictor = MultiModalPredictor(
            "label", path=f"{directory}/model", presets="medium_quality", verbosity=1
        )
        predictor.fit(
            table[~is_validation],
            tuning_data=table[is_validation],
            time_limit=int(task.budget_seconds),
            hyperparameters={"env.num_workers": 0, "env.num_workers_inference": 0},
            seed=0,
        )
        labels = predictor.predict(task.test_table).to_numpy()
        task.write_predictions(labels, ["autogluon.multimodal", "timm", "torch"])


if __name__ == "__main__":
    main()
