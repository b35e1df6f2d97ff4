"""Measures the default heatmap's localization on figshare's test folds, and each method's speed.

python benchmarks/explanations.py pointing ../shared/data/figshare/labels.csv RUN_DIRECTORY...
python benchmarks/explanations.py speed MODEL IMAGE
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from captum.attr import IntegratedGradients, NoiseTunnel, Saliency
from torch import Tensor, nn

import tumorboard
from tumorboard.data.decoder import decode_image
from tumorboard.data.preprocessing import threshold_mask
from tumorboard.explain.explainer import ExplanationOptions, compute_attribution, use_seed
from tumorboard.explain.gradients import SMOOTHGRAD_NOISE_STD
from tumorboard.explain.protocol import AttributionRequest
from tumorboard.explain.quality_metrics import measure_localization
from tumorboard.explain.superpixels import compute_lime, compute_region_shap

SAMPLE_COUNTS = {"lime": 64, "shap": 64, "saliency": 1, "smoothgrad": 16, "integrated-gradients": 32}
BATCH_SIZE = 16


def measure_pointing_game(table_path: Path, run_directories: list[Path]) -> None:
    """Each run must have been searched on `table_path`, so that its split has the same row order."""
    table, records = pd.read_csv(table_path), []
    for run_directory in run_directories:
        model = tumorboard.load(run_directory)
        is_test = pd.read_parquet(run_directory / "split.parquet")["side"] == "test"
        for row in table[is_test].itertuples():
            explanation = model.explain(table_path.parent / row.path)
            assert explanation.map is not None
            mask = threshold_mask(decode_image(table_path.parent / row.mask))
            localization = measure_localization(explanation.map, mask)
            records.append((str(run_directory), explanation.method, row.label, *localization))
    results = pd.DataFrame(records, columns=["run", "method", "label", "pointing", "iou"])
    for keys in (["run", "method"], ["label"], lambda _: f"all {len(results)}"):
        print(results.groupby(keys)[["pointing", "iou"]].mean().round(4))


class BaselineEnsemble(nn.Module):
    """The ensemble as one float32 module. Like tumorboard, it runs each backbone once for all its heads."""

    def __init__(self, request: AttributionRequest) -> None:
        super().__init__()
        self._target_index = request.target_index
        self._fusion = request.ensemble.fusion
        self._members = request.ensemble.member_runner.members
        self._backbones = {
            key: state.backbone.requires_grad_(False)
            for member in self._members
            for key, state in member.backbones.items()
        }

    def compute_member_outputs(self, pixels: Tensor) -> Tensor:
        """Return a tensor of shape [image, fold, member, class]."""
        images = pixels.float().permute(0, 3, 1, 2)
        feature_maps = {
            key: backbone(nn.functional.interpolate(images, backbone.size, mode="area").permute(0, 2, 3, 1))
            for key, backbone in self._backbones.items()
        }
        outputs = [
            torch.stack([head(feature_maps[key]) for key, head in member.folds], 1)
            for member in self._members
        ]
        return torch.stack(outputs, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_member_outputs(pixels)[..., self._target_index].mean((1, 2))

    @torch.no_grad()
    def predict_target_probability(self, pixels: Tensor) -> Tensor:
        outputs = self.compute_member_outputs(pixels).numpy()
        return torch.from_numpy(self._fusion.fuse_folds(outputs, self._fusion.members)[:, self._target_index])


def compare_speed(model_name: str, image_path: Path) -> None:
    explainer = tumorboard.load(model_name).explainer
    base_request = explainer.build_request(decode_image(image_path), ExplanationOptions())[0]
    baseline = BaselineEnsemble(base_request)
    inputs = torch.tensor(base_request.pixels[None]).float().requires_grad_()
    baseline_methods: dict[str, Callable[[AttributionRequest], object]] = {
        "lime": partial(compute_lime, probability=baseline.predict_target_probability),
        "shap": partial(compute_region_shap, probability=baseline.predict_target_probability),
        "saliency": lambda _: Saliency(baseline).attribute(inputs),
        "smoothgrad": lambda request: NoiseTunnel(Saliency(baseline)).attribute(
            inputs,
            nt_samples=request.sample_count,
            nt_samples_batch_size=BATCH_SIZE,
            stdevs=SMOOTHGRAD_NOISE_STD,
        ),
        "integrated-gradients": lambda request: IntegratedGradients(baseline).attribute(
            inputs, n_steps=request.sample_count, internal_batch_size=BATCH_SIZE
        ),
    }
    compute_attribution(base_request, "saliency")  # warm up both implementations
    baseline_methods["saliency"](base_request)
    print("| method | samples | Captum, float32 | tumorboard | speedup |\n|---|---|---|---|---|")
    for method, sample_count in SAMPLE_COUNTS.items():
        request = replace(base_request, sample_count=sample_count)
        repeat_count = 5 if sample_count == 1 else 1
        with use_seed(0):
            baseline_seconds = measure_mean_seconds(partial(baseline_methods[method], request), repeat_count)
        seconds = measure_mean_seconds(partial(compute_attribution, request, method), repeat_count)
        print(
            f"| `{method}` | {sample_count} | {baseline_seconds:.2f} s | {seconds:.2f} s "
            f"| {baseline_seconds / seconds:.1f} |",
            flush=True,
        )


def measure_mean_seconds(function: Callable[[], object], repeat_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    return (time.perf_counter() - start_time) / repeat_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="benchmark", required=True)
    pointing_parser = subparsers.add_parser("pointing")
    pointing_parser.add_argument("table_path", type=Path)
    pointing_parser.add_argument("run_directories", type=Path, nargs="+")
    speed_parser = subparsers.add_parser("speed")
    speed_parser.add_argument("model")
    speed_parser.add_argument("image_path", type=Path)
    arguments = parser.parse_args()
    if arguments.benchmark == "pointing":
        measure_pointing_game(arguments.table_path, arguments.run_directories)
    else:
        compare_speed(arguments.model, arguments.image_path)


if __name__ == "__main__":
    main()
