"""EfficientNetV2-B0 fine-tuned on all training rows, with a cosine schedule over the time budget."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import timm
import torch
from task import HAS_BFLOAT16, Task, load_cropped_image

BACKBONE = "tf_efficientnetv2_b0.in1k"
WEIGHTS_FILE = "network.pt"
LEARNING_RATE = 1e-3
BATCH_SIZE = 16
WARMUP_FRACTION = 0.1
INFERENCE_SECONDS_PER_IMAGE = 0.014 if HAS_BFLOAT16 else 0.03  # including the horizontally flipped copy


def build_augmentation() -> Callable[..., dict[str, np.ndarray]]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # disables a version check at import
    import albumentations

    affine = albumentations.Affine(scale=(0.9, 1.1), rotate=(-12, 12), translate_percent=(-0.06, 0.06), p=0.8)
    transforms = [albumentations.HorizontalFlip(), affine, albumentations.RandomGamma((75, 125))]
    return albumentations.Compose(transforms, seed=0, strict=True)


def compute_logits(network: torch.nn.Module, images: np.ndarray) -> torch.Tensor:
    pixels = torch.from_numpy(images.copy()).float()[..., None].expand(-1, -1, -1, 3)
    normalized = (pixels / 255 - 0.45) / 0.225
    with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16):
        return network(normalized.permute(0, 3, 1, 2)).float()


def compute_learning_rate(progress: float) -> float:
    if progress < WARMUP_FRACTION:
        return LEARNING_RATE * progress / WARMUP_FRACTION
    return LEARNING_RATE * (1 + math.cos(math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2


def train_network(network: torch.nn.Module, images: np.ndarray, labels: np.ndarray, deadline: float) -> None:
    """Train until `time.time()` reaches `deadline`."""
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, fused=True)
    augment, rng, pending_rows = build_augmentation(), np.random.default_rng(0), np.empty(0, int)
    network.train()
    start_time = time.time()
    while (now := time.time()) < deadline:
        optimizer.param_groups[0]["lr"] = compute_learning_rate((now - start_time) / (deadline - start_time))
        if len(pending_rows) < BATCH_SIZE:
            pending_rows = rng.permutation(len(images))
        rows, pending_rows = pending_rows[:BATCH_SIZE], pending_rows[BATCH_SIZE:]
        batch = np.stack([augment(image=image)["image"] for image in images[rows]])
        optimizer.zero_grad()
        logits, targets = compute_logits(network, batch), torch.from_numpy(labels[rows])
        torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.05).backward()
        optimizer.step()


@torch.no_grad()
def predict_classes(network: torch.nn.Module, images: np.ndarray) -> np.ndarray:
    """Return the class indices, from the probabilities of each image and its horizontal flip."""
    network.eval()
    summed_probabilities = [
        compute_logits(network, batch).softmax(1) + compute_logits(network, batch[:, :, ::-1]).softmax(1)
        for batch in np.array_split(images, math.ceil(len(images) / BATCH_SIZE))
    ]
    return torch.cat(summed_probabilities).argmax(1).numpy()


def main() -> None:
    task = Task.from_arguments()
    torch.manual_seed(0)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        train_images = np.stack(list(pool.map(load_cropped_image, task.train_table["path"])))
        test_images = np.stack(list(pool.map(load_cropped_image, task.test_table["path"])))
    classes, labels = np.unique(task.train_table["label"], return_inverse=True)
    network: Any = timm.create_model(BACKBONE, pretrained=True, num_classes=len(classes))
    torch.nn.init.zeros_(network.get_classifier().weight)
    network = network.to(memory_format=torch.channels_last)
    reserved_seconds = INFERENCE_SECONDS_PER_IMAGE * len(test_images) + 2
    train_network(
        network, train_images, labels, time.time() + task.get_remaining_seconds() - reserved_seconds
    )
    task.write_predictions(classes[predict_classes(network, test_images)], ["timm", "torch"])
    torch.save(network.state_dict(), task.output_path.with_name(WEIGHTS_FILE))


if __name__ == "__main__":
    main()
