"""Counts the errors of tumorboard and the timm script on test slices with simulated scanner changes.

    python benchmarks/scanners.py ../shared/data/figshare/labels.csv KEPT_DIRECTORY

KEPT_DIRECTORY is the `--keep` of `compare_systems.py`. Every fold for which it has both models is used. Each
slice gets one of the changes, in turn. Neither system's augmentation contains any of them.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import timm
import torch

import tumorboard

sys.path.append(str(Path(__file__).parent / "peers"))
from task import load_cropped_image
from timm_script import BACKBONE, WEIGHTS_FILE, predict_classes


def add_ghosts(image: np.ndarray) -> np.ndarray:
    """Attenuate every fourth line of k-space, as periodic motion does."""
    spectrum = np.fft.fft(image, axis=1)
    spectrum[:, 2::4] *= 0.5
    return np.abs(np.fft.ifft(spectrum, axis=1))


def add_motion(image: np.ndarray) -> np.ndarray:
    """Take the outer lines of k-space from a head that has moved by 1.5% of the image."""
    moved = np.fft.fft(np.roll(image, len(image) // 64, 1), axis=0)
    is_outer = np.abs(np.fft.fftfreq(len(image)))[:, None] > 0.04
    return np.abs(np.fft.ifft(np.where(is_outer, moved, np.fft.fft(image, axis=0)), axis=0))


def add_spike(image: np.ndarray) -> np.ndarray:
    """Add the stripes that one corrupted sample of k-space causes."""
    rows, columns = np.indices(image.shape) / len(image)
    return np.abs(image + 0.2 * image.mean() * np.exp(2j * np.pi * (23 * rows + 11 * columns)))


def equalize_contrast(image: np.ndarray) -> np.ndarray:
    return cv2.createCLAHE(2, (4, 4)).apply(image)


def sharpen_edges(image: np.ndarray) -> np.ndarray:
    return 2.5 * image - 1.5 * cv2.GaussianBlur(image, (0, 0), len(image) / 170)


def compress_preview(image: np.ndarray) -> np.ndarray:
    preview = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_NEAREST)
    content = cv2.imencode(".jpg", preview, [cv2.IMWRITE_JPEG_QUALITY, 25])[1]
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_GRAYSCALE))


CHANGES: list[Callable[[np.ndarray], np.ndarray]] = [
    add_ghosts,
    add_motion,
    add_spike,
    equalize_contrast,
    sharpen_edges,
    compress_preview,
]


def write_changed_images(table: pd.DataFrame, data_directory: Path, output_directory: Path) -> pd.DataFrame:
    """Return `table` with the paths of the changed images, and the name of each one's `change`."""
    changes = [CHANGES[index % len(CHANGES)] for index in range(len(table))]
    paths = [str(output_directory / f"{index}.png") for index in table.index]
    for source, change, path in zip(table["path"], changes, paths, strict=True):
        image = change(np.asarray(cv2.imread(str(data_directory / source), cv2.IMREAD_GRAYSCALE)))
        cv2.imwrite(path, image.clip(0, 255).astype(np.uint8))
    return table.assign(path=paths, change=[change.__name__ for change in changes])


def predict_with_script(weights_path: Path, paths: list[str], classes: np.ndarray) -> np.ndarray:
    network = timm.create_model(BACKBONE, num_classes=len(classes))
    network.load_state_dict(torch.load(weights_path))
    return classes[predict_classes(network, np.stack(list(map(load_cropped_image, paths))))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table_path", type=Path)
    parser.add_argument("kept_directory", type=Path)
    arguments = parser.parse_args()
    table, results = pd.read_csv(arguments.table_path), []
    for fold, rows in table.groupby("fold"):
        run_directory = arguments.kept_directory / f"figshare_tumorboard_300_{fold}" / "run"
        weights_path = arguments.kept_directory / f"figshare_timm-script_300_{fold}" / WEIGHTS_FILE
        if not (run_directory.exists() and weights_path.exists()):
            continue
        with tempfile.TemporaryDirectory() as directory:
            changed = write_changed_images(rows, arguments.table_path.parent, Path(directory))
            paths = list(changed["path"])
            labels = {
                "tumorboard": [result.label for result in tumorboard.load(run_directory).predict(paths)],
                "timm-script": predict_with_script(weights_path, paths, np.unique(table["label"])),
            }
        errors = {system: changed["label"] != predicted for system, predicted in labels.items()}
        results.append(changed[["fold", "change"]].assign(slices=1, **errors))
    for column in ("change", "fold"):
        print(pd.concat(results).groupby(column)[["slices", "tumorboard", "timm-script"]].sum())


if __name__ == "__main__":
    main()
