"""Compares the images per second of embedding, fine-tuning and inference with float32 timm.

python benchmarks/throughput.py RUN... IMAGE_DIRECTORY [--storage DIRECTORY] [--count IMAGE_COUNT]
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

import tumorboard
from tumorboard.config.architecture import Architecture
from tumorboard.config.members import FinetuneConfig
from tumorboard.data.case_reader import read_file_case
from tumorboard.data.cases import preprocess_cases
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.data.sources.directories import find_scans
from tumorboard.models.backbones import build_backbone, get_feature_shapes
from tumorboard.models.heads import build_head
from tumorboard.models.pretrained import fetch_weights
from tumorboard.models.serialization import BackboneState
from tumorboard.runtimes.backends import (
    TorchRuntime,
    compute_min_similarity,
    move_to_device,
    select_fastest_runtime,
)
from tumorboard.runtimes.device import DeviceConfig, detect_device
from tumorboard.storage.path import StoragePath, open_storage
from tumorboard.training.feature_store import split_into_batches
from tumorboard.training.fine_tuning import fine_tune_model
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.image_source import ImageSource

BACKBONES = ("tf_efficientnetv2_b0.in1k", "resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m")
CLASSES = ("a", "b", "c")
IMAGE_SIZE = 224
BATCH_SIZE = 16
WARMUP_IMAGE_COUNT = 2 * BATCH_SIZE
LEARNING_RATE = 1e-5
DEVICE_CONFIG = detect_device()
DEVICE = DEVICE_CONFIG.device


def measure_throughput(process_items: Callable[[Any], object], items: Any) -> float:
    """Return the items per second of `process_items(items)`, after a warm-up."""
    process_items(items[:WARMUP_IMAGE_COUNT])
    DEVICE_CONFIG.synchronize()
    start_time = time.perf_counter()
    process_items(items)
    DEVICE_CONFIG.synchronize()
    return len(items) / (time.perf_counter() - start_time)


def print_row(operation: str, model_name: str, baseline: float, throughput: float, note: str = "") -> None:
    cells = [
        operation,
        model_name,
        f"{baseline:.1f}",
        f"{throughput:.1f}",
        f"{throughput / baseline:.1f}",
        note,
    ]
    print("|", " | ".join(cells), "|", flush=True)


def create_baseline_network(backbone_name: str) -> Any:
    options: dict[str, Any] = {"img_size": IMAGE_SIZE} if "vit" in backbone_name else {}
    return timm.create_model(backbone_name, pretrained=True, num_classes=len(CLASSES), **options).to(DEVICE)


def load_baseline_inputs(paths: Sequence[Path]) -> torch.Tensor:
    transform: Any = timm.data.create_transform(IMAGE_SIZE)
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]).to(DEVICE)


def load_preprocessed_images(paths: Sequence[Path]) -> np.ndarray:
    cases = [read_file_case(path, None) for path in paths]
    return np.stack(preprocess_cases(cases, Preprocessor(IMAGE_SIZE, 1, crop_to_head=True)))


def compare_embedding(backbone_name: str, paths: list[Path], cache: StoragePath) -> None:
    """Both timings include decoding."""
    network = create_baseline_network(backbone_name).eval()
    backbone = build_backbone(Architecture((backbone_name,)), IMAGE_SIZE, cache)
    sample_images = load_preprocessed_images(paths[:WARMUP_IMAGE_COUNT])
    float32_features = TorchRuntime(backbone, DeviceConfig(DEVICE, "float32", use_openvino=False))(
        sample_images
    )
    runtime = select_fastest_runtime(BackboneState.from_backbone(backbone), DEVICE_CONFIG, 1, cache)

    @torch.no_grad()
    def embed_with_baseline(paths: list[Path]) -> None:
        for offset in range(0, len(paths), BATCH_SIZE):
            network.forward_features(load_baseline_inputs(paths[offset : offset + BATCH_SIZE]))

    def embed_with_tumorboard(paths: list[Path]) -> None:
        images = load_preprocessed_images(paths)
        for indices in split_into_batches(np.arange(len(images))):
            runtime(images[indices])

    baseline = measure_throughput(embed_with_baseline, paths)
    throughput = measure_throughput(embed_with_tumorboard, paths)
    similarity = compute_min_similarity(runtime(sample_images), float32_features)
    print_row("embedding", backbone_name, baseline, throughput, f"minimum similarity {similarity:.4f}")


def compare_fine_tuning(backbone_name: str, paths: list[Path], cache: StoragePath) -> None:
    """Both timings start from decoded images. Only tumorboard's includes augmentation."""
    network = create_baseline_network(backbone_name).train()
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE)

    def train_baseline(inputs: torch.Tensor) -> None:
        for batch in inputs.split(BATCH_SIZE):
            optimizer.zero_grad()
            targets = torch.arange(len(batch), device=DEVICE) % len(CLASSES)
            torch.nn.functional.cross_entropy(network(batch), targets).backward()
            optimizer.step()

    images = load_preprocessed_images(paths)
    config = FinetuneConfig(
        head="finetune", backbone=backbone_name, epochs=1, batch=BATCH_SIZE, rate=LEARNING_RATE
    )
    backbone = move_to_device(build_backbone(config.architecture, IMAGE_SIZE, cache), DEVICE_CONFIG)
    shapes = get_feature_shapes(TorchRuntime(backbone, DEVICE_CONFIG)(images[:1]))
    head = build_head(config, shapes, len(CLASSES)).to(DEVICE)

    def train_tumorboard(indices: np.ndarray) -> None:
        data = FoldData(indices, labels=indices % len(CLASSES), groups=indices, classes=CLASSES)
        options = TrainingOptions(seed=0, device_config=DEVICE_CONFIG)
        fine_tune_model(
            config,
            backbone,
            head,
            ImageSource(images.__getitem__, len(images), IMAGE_SIZE, DEVICE_CONFIG),
            data,
            options,
        )

    baseline = measure_throughput(train_baseline, load_baseline_inputs(paths))
    throughput = measure_throughput(train_tumorboard, np.arange(len(paths)))
    print_row("fine-tuning", backbone_name, baseline, throughput)


def measure_inference(
    run: str, paths: list[Path], storage: str | None, runtime: str
) -> tuple[float, np.ndarray]:
    """Return the images per second and the probabilities, with TUMORBOARD_RUNTIME set to `runtime`."""
    os.environ["TUMORBOARD_RUNTIME"] = runtime
    model, results = tumorboard.load(run, storage), []
    throughput = measure_throughput(lambda paths: results.append(model.predict(paths)), paths)
    return throughput, np.array([[*prediction.probabilities.values()] for prediction in results[-1]])


def compare_inference(run: str, paths: list[Path], storage: str | None) -> None:
    """The baseline is the same ensemble in float32 torch, with tumorboard's decoding."""
    baseline, float32_probabilities = measure_inference(run, paths, storage, "float32")
    throughput, probabilities = measure_inference(run, paths, storage, "auto")
    errors = np.abs(float32_probabilities - probabilities).max(1)
    changed_count = (float32_probabilities.argmax(1) != probabilities.argmax(1)).sum()
    note = (
        f"probability error: mean {errors.mean():.4f}, max {errors.max():.3f}; {changed_count} labels changed"
    )
    print_row("inference", run, baseline, throughput, note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--storage")
    parser.add_argument("--count", type=int, default=192, help="the number of images; a GPU needs more")
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    arguments = parser.parse_args()
    image_count, cache = arguments.count, open_storage(arguments.storage) / "cache"
    all_paths = find_scans(arguments.image_directory)
    paths = all_paths[:: max(len(all_paths) // image_count, 1)][:image_count]
    print("| operation | model | baseline | tumorboard | speedup | note |\n" + "|---" * 6 + "|")
    for backbone_name in arguments.backbones:
        fetch_weights(backbone_name, cache)
        compare_embedding(backbone_name, paths, cache)
        compare_fine_tuning(
            backbone_name, paths[: image_count // 3] if "vit" in backbone_name else paths, cache
        )
    for run in arguments.runs:
        compare_inference(run, paths, arguments.storage)


if __name__ == "__main__":
    main()
