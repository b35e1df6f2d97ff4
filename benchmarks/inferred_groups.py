"""Measures how much a score on the audit's inferred groups exceeds the score on true patients.

python benchmarks/inferred_groups.py ../shared/data/figshare/labels-families.csv CACHE_DIRECTORY

Every grouping is cross-validated on the same slices with the same features, so only the folds differ. The
model is a small version of the default member: an attention head on DINOv2-S. Results are cached step by
step, so an interrupted run continues.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from tumorboard.audit.duplicates import find_duplicates
from tumorboard.audit.groups import merge_neighbor_groups
from tumorboard.audit.links import find_connected_components
from tumorboard.audit.neighbors import find_neighbors
from tumorboard.audit.thumbnails import create_thumbnail
from tumorboard.config.architecture import Architecture
from tumorboard.config.members import AttentionConfig
from tumorboard.data.decoder import decode_image
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.splits import assign_folds
from tumorboard.models.backbones import build_backbone
from tumorboard.models.heads.attention import AttentionHead
from tumorboard.models.pretrained import fetch_weights
from tumorboard.storage.cache import compute_digest
from tumorboard.storage.path import StoragePath

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
IMAGE_SIZE = 126
FEATURE_COUNT = 128  # principal components of a patch
HEAD_WIDTH = 64
FOLD_COUNT = 4
EPOCH_COUNT = 6
BATCH_SIZE = 32
SHARD_SIZE = 256  # images


def load_or_compute_array(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        np.save(path, compute())
    return np.load(path)


def compute_patch_features(image_paths: list[Path], cache_directory: Path) -> np.ndarray:
    """Return [image, row, column, FEATURE_COUNT]: the half-whitened principal components of the patches."""
    storage = StoragePath.from_location(cache_directory)
    fetch_weights(BACKBONE, storage)
    get_backbone = cache(
        partial(build_backbone, Architecture((BACKBONE,), depths="early"), IMAGE_SIZE, storage)
    )
    preprocessor = Preprocessor(IMAGE_SIZE, 3, True)

    @torch.inference_mode()
    def embed_shard(start: int) -> np.ndarray:
        images = np.stack(
            [preprocessor(decode_image(path))[0] for path in image_paths[start : start + SHARD_SIZE]]
        )
        batches = torch.from_numpy(images).split(BATCH_SIZE)
        return torch.cat([torch.cat(get_backbone()(batch), -1) for batch in batches]).half().numpy()

    shards = [
        load_or_compute_array(cache_directory / f"shard-{start}.npy", partial(embed_shard, start))
        for start in range(0, len(image_paths), SHARD_SIZE)
    ]
    sample = (
        np.concatenate([shard[::8] for shard in shards]).astype(np.float32).reshape(-1, shards[0].shape[-1])
    )
    mean, deviation = sample.mean(0), sample.std(0)
    variances, axes = np.linalg.eigh(np.corrcoef(sample.T, dtype=np.float32))
    projection = axes[:, -FEATURE_COUNT:] / variances[-FEATURE_COUNT:] ** 0.25 / deviation[:, None]
    features = np.concatenate([np.tensordot(shard - mean, projection, 1) for shard in shards])
    return features / features.std()


def cross_validate(features: np.ndarray, labels: np.ndarray, folds: np.ndarray, seed: int) -> np.ndarray:
    """Return each slice's out-of-fold decision."""
    torch.manual_seed(seed)
    inputs, targets = torch.from_numpy(features), torch.from_numpy(labels)
    config = AttentionConfig(backbone=BACKBONE, head="attention", width=HEAD_WIDTH)
    decisions = np.empty_like(labels)
    for fold in range(FOLD_COUNT):
        head = AttentionHead(config, (features.shape[1:],), int(labels.max()) + 1)
        rows = torch.from_numpy(np.flatnonzero(folds != fold))
        batches = torch.cat([rows[torch.randperm(len(rows))] for _ in range(EPOCH_COUNT)]).split(BATCH_SIZE)
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=config.weight_decay, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2 * config.rate, len(batches))
        for batch in batches:
            logits = head.compute_logits(head.compute_cam_features((inputs[batch],)))
            optimizer.zero_grad()
            functional.cross_entropy(logits, targets[batch], label_smoothing=0.05).backward()
            optimizer.step()
            schedule.step()
        with torch.inference_mode():
            decisions[folds == fold] = head.eval()((inputs[folds == fold],)).argmax(1).numpy()
    return decisions


def infer_pixel_groups(image_paths: list[Path], labels: np.ndarray, cache_directory: Path) -> np.ndarray:
    """Return the groups that the audit infers from the pixels and the labels, without the paths."""
    thumbnails = load_or_compute_array(
        cache_directory / "thumbnails.npy",
        lambda: np.stack([create_thumbnail(decode_image(path)) for path in image_paths]),
    )
    duplicate_links = load_or_compute_array(
        cache_directory / "duplicates.npy", lambda: find_duplicates(thumbnails)
    )
    groups, no_rows = find_connected_components(len(labels), duplicate_links), np.zeros(len(labels), bool)
    return merge_neighbor_groups(groups, find_neighbors(thumbnails, groups), labels, no_rows, no_rows)


def measure_accuracies(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, repeat_count: int, cache_directory: Path
) -> np.ndarray:
    """Return the cross-validated accuracy in percent for each of `repeat_count` draws of the folds."""
    accuracies = []
    for seed in range(repeat_count):
        folds = assign_folds(labels, groups, FOLD_COUNT, seed)
        path = cache_directory / f"decisions-{compute_digest(folds.tolist(), seed)[:16]}.npy"
        decisions = load_or_compute_array(path, partial(cross_validate, features, labels, folds, seed))
        accuracies.append(100 * (decisions == labels).mean())
    return np.array(accuracies)


def describe_groups(groups: np.ndarray, patients: np.ndarray) -> str:
    """Describe how well `groups` match `patients`. The table must list each scan's slices in order."""
    is_adjacent = np.diff(patients) == 0
    return (
        f"{groups.max() + 1} groups of up to {np.bincount(groups).max()} slices, which divide "
        f"{(np.diff(groups) != 0)[is_adjacent].mean():.1%} of a patient's consecutive slices"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with the columns path, label and patient")
    parser.add_argument("cache_directory", type=Path, help="use one directory for each table")
    parser.add_argument("--repeats", type=int, default=6, help="the number of draws of the folds")
    arguments = parser.parse_args()
    cache_directory = arguments.cache_directory
    cache_directory.mkdir(parents=True, exist_ok=True)
    table = pd.read_csv(arguments.table, dtype=str)
    image_paths = [arguments.table.parent / path for path in table["path"]]
    labels, patients = (np.unique(table[column], return_inverse=True)[1] for column in ("label", "patient"))
    features = load_or_compute_array(
        cache_directory / "features.npy", partial(compute_patch_features, image_paths, cache_directory)
    )
    groupings = {
        "patients": patients,
        "inferred": infer_pixel_groups(image_paths, labels, cache_directory),
        "images": np.arange(len(labels)),
    }
    for name, groups in groupings.items():
        accuracies = measure_accuracies(features, labels, groups, arguments.repeats, cache_directory)
        standard_error = accuracies.std(ddof=1) / np.sqrt(len(accuracies))
        print(
            f"{name}: {accuracies.mean():.2f}% (standard error {standard_error:.2f}); "
            f"{describe_groups(groups, patients)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
