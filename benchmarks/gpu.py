"""Checks the CUDA code on one GPU, and compares fine-tuning with a plain timm loop.

It needs no data: both sides train untrained networks on synthetic scans, at the same batch size. The plain
loop has autocast, channels-last tensors, a fused optimizer, and a DataLoader whose workers augment.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader, Dataset

from tumorboard.config.members import FinetuneConfig
from tumorboard.data.augmentation import Augmentation, Augmenter
from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.models.backbones import build_backbone, get_feature_shapes
from tumorboard.models.heads import build_head
from tumorboard.runtimes.backends import TorchRuntime
from tumorboard.runtimes.device import detect_device
from tumorboard.training.fine_tuning import fine_tune_model
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.image_source import ImageSource

BACKBONES = ["tf_efficientnetv2_b0", "convnext_tiny", "vit_small_patch14_dinov2", "vit_base_patch14_dinov2"]
IMAGE_SIZE = 224
IMAGE_COUNT = 2048
EPOCH_COUNT = 4  # the first is the warm-up, and the last only ends the measurement
CLASSES = "abc"
GPU_TESTS = ["tests/training", "tests/runtimes"]

Training = Callable[[Callable[[int], None]], None]  # calls its argument at the start of each epoch


class AugmentedImages(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, images: np.ndarray) -> None:
        self._images, self._augment = images, Augmenter(Augmentation())

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        (image,) = self._augment(self._images[index : index + 1], index)
        return torch.from_numpy(image), index % len(CLASSES)


def train_plain_loop(
    name: str, images: np.ndarray, batch_size: int, begin_epoch: Callable[[int], None]
) -> None:
    options = {"img_size": IMAGE_SIZE} if "vit" in name else {}
    network = timm.create_model(name, num_classes=len(CLASSES), **options)  # type: ignore[arg-type]
    network.cuda().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    loader = DataLoader(
        AugmentedImages(images),
        batch_size,
        shuffle=True,
        num_workers=min(os.cpu_count() or 1, 8),
        multiprocessing_context="fork",
        persistent_workers=True,
        pin_memory=True,
    )
    for epoch in range(EPOCH_COUNT):
        begin_epoch(epoch)
        for pixels, labels in loader:
            inputs = (pixels.cuda(non_blocking=True).expand(-1, -1, -1, 3) / 127.5 - 1).permute(0, 3, 1, 2)
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(network(inputs), labels.cuda(non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def train_with_tumorboard(
    name: str, images: np.ndarray, batch_size: int, compiles: bool, begin_epoch: Callable[[int], None]
) -> None:
    config = FinetuneConfig(
        head="finetune", backbone=f"{name}.untrained", epochs=EPOCH_COUNT, batch=batch_size, compile=compiles
    )
    device_config, indices = detect_device(), np.arange(len(images))
    backbone = build_backbone(config.architecture, IMAGE_SIZE)
    shapes = get_feature_shapes(TorchRuntime(backbone, device_config)(images[:1]))
    head = build_head(config, shapes, len(CLASSES)).cuda()
    head.begin_epoch = begin_epoch  # type: ignore[assignment,method-assign]
    source = ImageSource(images.__getitem__, len(images), IMAGE_SIZE, device_config)
    data = FoldData(indices, indices % len(CLASSES), indices, CLASSES)
    fine_tune_model(config, backbone, head, source, data, TrainingOptions(0, device_config))


def measure_training(train: Training) -> tuple[float, float, float]:
    """Return the images per second and the GPU utilization after the first epoch, and its seconds."""
    start_times: dict[int, float] = {}
    command = ["nvidia-smi", "--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits"]

    def begin_epoch(epoch: int) -> None:
        torch.cuda.synchronize()
        start_times.setdefault(epoch, time.time())

    with subprocess.Popen([*command, "-lms", "100"], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            train(begin_epoch)
        finally:
            monitor.terminate()
        samples = [line.split(", ") for line in monitor.communicate()[0].splitlines()]
    start, end = start_times[1], start_times[EPOCH_COUNT - 1]
    utilizations = [
        float(percent)
        for timestamp, percent in samples
        if start <= datetime.strptime(timestamp, "%Y/%m/%d %H:%M:%S.%f").timestamp() <= end
    ]
    return (
        (EPOCH_COUNT - 2) * IMAGE_COUNT / (end - start),
        float(np.mean(utilizations)),
        start - start_times[0],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--skip-tests", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, batch size {arguments.batch}")
    images = np.resize(generate_sample_pixels(32, IMAGE_SIZE, 1), (IMAGE_COUNT, IMAGE_SIZE, IMAGE_SIZE, 1))
    print("| backbone | loop | images/s | speedup | utilization | first epoch (s) |\n" + "|---" * 6 + "|")
    for name in arguments.backbones:
        trainings: dict[str, Training] = {
            "plain": partial(train_plain_loop, name, images, arguments.batch),
            "tumorboard": partial(train_with_tumorboard, name, images, arguments.batch, False),
            "compiled": partial(train_with_tumorboard, name, images, arguments.batch, True),
        }
        plain_throughput = 0.0
        for label, train in trainings.items():
            throughput, utilization, first_seconds = measure_training(train)
            plain_throughput = plain_throughput or throughput
            cells = f"{throughput:.0f} | {throughput / plain_throughput:.2f} | {utilization:.0f}%"
            print(f"| {name} | {label} | {cells} | {first_seconds:.1f} |", flush=True)
    if not arguments.skip_tests:
        command = [sys.executable, "-m", "pytest", "-q", *GPU_TESTS]
        sys.exit(subprocess.run(command, cwd=Path(__file__).parent.parent).returncode)


if __name__ == "__main__":
    main()
