"""Measures a model's explanation methods on validation images, and selects its default method.

Each image is explained by the fold that was not trained on it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tumorboard import migrations
from tumorboard.data import dataset
from tumorboard.data.manifest import ManifestEntry
from tumorboard.data.options import DataOptions
from tumorboard.data.parallel import raise_read_errors
from tumorboard.data.phantoms import write_phantoms
from tumorboard.data.preprocessing import threshold_mask
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError
from tumorboard.explain import quality_metrics
from tumorboard.explain.default_method import (
    EXPLANATION_SCORES_FILE,
    ExplanationScores,
    MethodScores,
    select_default_method,
)
from tumorboard.explain.explainer import (
    Explainer,
    ExplanationOptions,
    build_explanation,
    compute_attribution,
    project_to_image,
)
from tumorboard.explain.explanation import Explanation
from tumorboard.explain.methods import METHODS
from tumorboard.inference.ensemble import Ensemble
from tumorboard.inference.model_directory import ModelInfo, read_model
from tumorboard.reports.gallery import Gallery
from tumorboard.reports.model_card import read_card, write_card
from tumorboard.runs.run import AUDIT_DIRECTORY, SPLIT_FILE, ModelLocation, Run
from tumorboard.runs.source_run import find_source_run

# Only a cheap method can become the default, so its localization is measured on this many times the images.
CHEAP_METHOD_IMAGE_FACTOR = 8
RANDOM_MAP_SEED_OFFSET = 2**20  # keeps the random baseline independent of the methods' own sampling
GALLERY_FILE = "explanations.html"


class _ValidationImage(NamedTuple):
    label: str
    fold: int
    entry: ManifestEntry


@dataclass
class _Measurements:
    """The measurements of one method, with an item for each image."""

    faithfulness: list[quality_metrics.Faithfulness] = field(default_factory=list)
    localization: list[quality_metrics.Localization] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    trained_on_masks: bool = False

    def to_scores(self, method: str) -> MethodScores:
        deletion, insertion = np.mean(self.faithfulness, 0)
        pointing, iou = np.mean(self.localization, 0) if self.localization else (None, None)
        return MethodScores(
            name=method,
            images=len(self.faithfulness),
            deletion=deletion,
            insertion=insertion,
            masked_images=len(self.localization),
            pointing=pointing,
            iou=iou,
            seconds=float(np.median(self.seconds)),
            taught_by_masks=self.trained_on_masks,
        )


def score_explanations(
    location: ModelLocation,
    sources: Sequence[str],
    methods: Sequence[str],
    image_count: int,
    report_progress: Callable[[str], None] = lambda message: None,
) -> tuple[ExplanationScores, str]:
    """Score the methods, store the scores in the model and its card, and write a gallery into the run.

    Args:
        location: The model. Its run must still exist.
        sources: The run's data; by default the paths that the run recorded.
        methods: The methods to score besides the cheap ones; by default all that can be scored.
        image_count: The number of images on which every method is fully measured.
        report_progress: Receives a status line for each image.

    Returns:
        The scores, and the path or URL of the gallery.
    """
    if image_count < 1:
        raise TumorboardError(f"--images must be at least 1, but is {image_count}.")
    info, _ = read_model(location.directory)
    run = _require_source_run(location, info)
    card = read_card(location)
    explainer = Explainer(Ensemble.load(location.directory, location.cache_directory))
    all_methods = _resolve_scored_methods(explainer, methods)
    cheap_methods = [method for method in all_methods if METHODS[method].is_cheap]
    measurements: defaultdict[str, _Measurements] = defaultdict(_Measurements)
    gallery = Gallery(card.model)
    with Workspace() as workspace:
        images = _list_validation_images(run, sources, workspace)[: CHEAP_METHOD_IMAGE_FACTOR * image_count]
        for index, image in enumerate(images):
            decoded = _decode_entry(image.entry, workspace)
            report_progress(f"scoring: image {index + 1} of {len(images)}")
            is_fully_measured = index < image_count
            explanations = _measure_image(
                explainer.select_fold(image.fold),
                decoded,
                all_methods if is_fully_measured else cheap_methods,
                measurements,
                seed=index,
                with_faithfulness=is_fully_measured,
            )
            gallery.add_example(image.label, decoded, explanations)
    method_scores = [
        measured.to_scores(name) for name, measured in measurements.items() if measured.faithfulness
    ]
    scores = select_default_method(method_scores, cheap_methods)
    location.directory.write_json(EXPLANATION_SCORES_FILE, scores.model_dump(mode="json"))
    write_card(location.directory, card)
    audit_directory = run.directory / AUDIT_DIRECTORY
    audit_directory.write_bytes(GALLERY_FILE, gallery.render_page(scores).encode())
    return scores, (audit_directory / GALLERY_FILE).url


def _resolve_scored_methods(explainer: Explainer, requested_methods: Sequence[str]) -> list[str]:
    """Return the cheap methods followed by the requested ones."""
    scorable_methods = [name for name, method in METHODS.items() if method.is_scored]
    cheap_methods = [name for name in scorable_methods if METHODS[name].is_cheap]
    methods = explainer.resolve_methods(
        [*cheap_methods, *(requested_methods or scorable_methods)], ExplanationOptions()
    )
    for name in methods:
        if name not in scorable_methods:
            raise TumorboardError(
                f"The method {name} cannot be scored: it does not map evidence for a class."
            )
    return methods


def _measure_image(
    explainer: Explainer,
    decoded: dataset.DecodedSlice,
    methods: Sequence[str],
    measurements: defaultdict[str, _Measurements],
    *,
    seed: int,
    with_faithfulness: bool,
) -> list[Explanation]:
    """Add one image to `measurements`, for `methods` and two baselines, and return the explanations.

    A method is skipped if it rejects the image, returns no heatmap, or falls back to another method.
    """
    request, prediction, crop_box = explainer.build_request(decoded.image, ExplanationOptions(seed=seed))
    mask = None if decoded.mask is None else threshold_mask(decoded.mask)

    def record_heatmap(method: str, heatmap: np.ndarray, seconds: float) -> None:
        measurements[method].seconds.append(seconds)
        if with_faithfulness:
            measurements[method].faithfulness.append(quality_metrics.measure_faithfulness(request, heatmap))
        if mask is not None and mask.any():
            image_heatmap = project_to_image(heatmap, crop_box, mask.shape)
            measurements[method].localization.append(
                quality_metrics.measure_localization(image_heatmap, mask)
            )

    explanations = []
    for method in methods:
        start_time = time.perf_counter()
        try:
            attribution = compute_attribution(request, method)
        except TumorboardError:
            continue
        if attribution.heatmap is not None and not attribution.replaced_by:
            record_heatmap(method, attribution.heatmap, time.perf_counter() - start_time)
            measurements[method].trained_on_masks = attribution.taught_by_masks
            explanations.append(build_explanation(request, prediction, crop_box, method, attribution))
    size = len(request.pixels)
    record_heatmap("centre", quality_metrics.create_center_map(size), 0)
    record_heatmap("random", quality_metrics.create_random_map(size, seed + RANDOM_MAP_SEED_OFFSET), 0)
    return explanations


def _require_source_run(location: ModelLocation, info: ModelInfo) -> Run:
    """Return the run that trained the model."""
    run_name = info.name.rpartition("@")[0]
    run = find_source_run(location)
    if run is None:
        raise TumorboardError(
            f"Scoring needs the run {run_name} that trained this model, because the run records each image's "
            "validation fold. Name that run, or an alias in its storage."
        )
    migrations.require_image_hashes(run_name, run.read_record().format)
    return run


def _list_validation_images(run: Run, sources: Sequence[str], workspace: Workspace) -> list[_ValidationImage]:
    """Return the run's validation images that are in `sources`, shuffled and interleaved by class."""
    options = DataOptions.model_validate(run.read_record().settings["data"])
    sources = sources or run.read_sources() or [str(write_phantoms(workspace.directory / "phantoms"))]
    manifest = read_manifest(sources, options, workspace)
    image_hashes = dataset.compute_image_hashes(manifest, dataset.compute_content_hashes(manifest))
    entries_by_hash = {image_hash: entry for entry, image_hash in image_hashes.items()}
    split = run.directory.read_table(SPLIT_FILE).dropna(subset="validation_fold").drop_duplicates("hash")
    split = split[split["hash"].isin(entries_by_hash)].sample(frac=1, random_state=0)
    if split.empty:
        raise TumorboardError(
            f"{manifest.source} has none of the images that {run.name} was validated on. "
            "Pass the run's data as --data."
        )
    split = split.iloc[np.argsort(split.groupby("label").cumcount(), kind="stable")]
    return [
        _ValidationImage(row.label, int(row.validation_fold), entries_by_hash[row.hash])
        for row in split.itertuples()
    ]


def _decode_entry(entry: ManifestEntry, workspace: Workspace) -> dataset.DecodedSlice:
    decoded_slices: list[dataset.DecodedSlice] = []
    errors = dataset.decode_entries(
        [entry], workspace.get_origin, lambda _, decoded: decoded_slices.append(decoded)
    )
    raise_read_errors(list(errors.values()))
    return decoded_slices[0]
