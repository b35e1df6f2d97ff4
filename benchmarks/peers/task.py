"""The input and output of a peer system. Peers run in separate environments that lack tumorboard."""

import argparse
import json
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import psutil
import torch
from sklearn.model_selection import StratifiedGroupKFold

IMAGE_SIZE = 224
# Without hardware support, bfloat16 is emulated and slower than float32.
HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))


@dataclass(frozen=True)
class Task:
    train_table: pd.DataFrame
    test_table: pd.DataFrame  # only the `path` column
    budget_seconds: float
    output_path: Path

    @classmethod
    def from_arguments(cls) -> "Task":
        parser = argparse.ArgumentParser()
        parser.add_argument("table_path", type=Path)
        parser.add_argument("test_fold")
        parser.add_argument("budget_seconds", type=float)
        parser.add_argument("output_path", type=Path)
        arguments = parser.parse_args()
        table = pd.read_csv(arguments.table_path, dtype=str)
        is_test = table["fold"] == arguments.test_fold
        return cls(
            table[~is_test], table.loc[is_test, ["path"]], arguments.budget_seconds, arguments.output_path
        )

    def get_remaining_seconds(self) -> float:
        return self.budget_seconds - (time.time() - psutil.Process().create_time())

    def compute_validation_mask(self) -> np.ndarray:
        """Select a tenth of the training patients. AutoGluon's default split would ignore patient IDs."""
        table = self.train_table
        _, validation_rows = next(StratifiedGroupKFold(10).split(table, table["label"], table["patient"]))
        return np.isin(np.arange(len(table)), validation_rows)

    def write_predictions(self, labels: np.ndarray, libraries: list[str]) -> None:
        content = {
            "decisions": dict(zip(self.test_table["path"], map(str, labels), strict=True)),
            "versions": {name: metadata.version(name) for name in libraries},
        }
        self.output_path.write_text(json.dumps(content))


def load_cropped_image(path: str) -> np.ndarray:
    """Crop to the largest contour, resize to IMAGE_SIZE, and normalize by the 99.5th percentile."""
    image = np.asarray(cv2.imread(path, cv2.IMREAD_GRAYSCALE))
    foreground = (cv2.GaussianBlur(image, (5, 5), 0) > 0.1 * image.max()).astype(np.uint8)
    contours = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    left, top, width, height = cv2.boundingRect(max(contours, key=cv2.contourArea))
    cropped = image[top : top + height, left : left + width]
    resized = cv2.resize(cropped, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)
    return (255 * np.clip(resized / max(np.percentile(resized, 99.5), 1), 0, 1)).astype(np.uint8)
