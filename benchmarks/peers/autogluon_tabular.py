"""AutoGluon Tabular on frozen DINOv2-S embeddings of the cropped images (class token and mean patch)."""

import math
import tempfile
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
from autogluon.tabular import TabularPredictor
from task import HAS_BFLOAT16, IMAGE_SIZE, Task, load_cropped_image

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
BATCH_SIZE = 16


@torch.no_grad()
def compute_embeddings(paths: pd.Series) -> pd.DataFrame:
    network: Any = timm.create_model(BACKBONE, pretrained=True, img_size=IMAGE_SIZE)
    dtype = torch.bfloat16 if HAS_BFLOAT16 else torch.float32
    network, embeddings = network.eval().to(dtype), []
    for batch_paths in np.array_split(paths.to_numpy(), math.ceil(len(paths) / BATCH_SIZE)):
        images = np.stack([load_cropped_image(path) for path in batch_paths])
        pixels = torch.from_numpy(images)[:, None].expand(-1, 3, -1, -1)
        tokens = network.forward_features(((pixels / 255 - 0.45) / 0.225).to(dtype)).float()
        embeddings.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return pd.DataFrame(torch.cat(embeddings).numpy()).add_prefix("feature")


def main() -> None:
    task = Task.from_arguments()
    train_features = compute_embeddings(task.train_table["path"])
    test_features = compute_embeddings(task.test_table["path"])
    train_features["label"] = task.train_table["label"].to_numpy()
    is_validation = task.compute_validation_mask()
    with tempfile.TemporaryDirectory() as directory:
        predictor = TabularPredictor("label", eval_metric="log_loss", path=f"{directory}/model", verbosity=1)
        time_limit = max(task.get_remaining_seconds() - 5, 20)
        predictor.fit(train_features[~is_validation], train_features[is_validation], time_limit=time_limit)
        labels = predictor.predict(test_features).to_numpy()
        task.write_predictions(labels, ["autogluon.tabular", "timm", "torch"])


if __name__ == "__main__":
    main()
