"""Runs explanation methods on an ensemble's prediction, and projects their results onto the image."""

import copy
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import cv2
import numpy as np
import torch

from tumorboard.config.members import AttentionConfig
from tumorboard.data.cases import Case
from tumorboard.data.covariates import CovariateValues
from tumorboard.data.preprocessing import BoundingBox
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.explain.default_method import read_explanation_scores
from tumorboard.explain.explanation import Explanation
from tumorboard.explain.methods import ALIASES, METHODS
from tumorboard.explain.protocol import Attribution, AttributionRequest
from tumorboard.explain.surrogate import GradientBackboneCache
from tumorboard.inference.ensemble import Ensemble, add_sequences
from tumorboard.inference.model_directory import read_reference
from tumorboard.inference.predictions import Prediction

MAX_SAMPLES = 10_000
MAX_SEED = 2**32 - 1
SMOOTHING_FRACTION = 0.008  # the blur's sigma for noisy heatmaps, as a fraction of the heatmap's side
MAX_LAYER_MAP_SIZE = 224  # pixels

# Captum draws from torch's global generator and registers hooks on shared networks.
_ATTRIBUTION_LOCK = threading.Lock()


@dataclass(frozen=True)
class ExplanationOptions:
    """The caller's settings, which apply to every method of one call."""

    target: str | None = None  # the class to explain; by default the predicted class
    samples: int | None = None  # by default the method's `default_sample_count`
    seed: int = 0
    background: np.ndarray | None = None  # preprocessed images that replace the model's SHAP reference
    cancel_event: threading.Event | None = None  # once it is set, a method stops at its next batch
    covariates: CovariateValues = field(default_factory=dict)
    case: Case | None = None  # that the image is a slice of, for the prediction's `sequences`
    # [slice, fold, member, class]. With them, member-shap and feature-shap explain the study of the image.
    study_probabilities: np.ndarray | None = None


class Explainer:
    """Explains the predictions of one ensemble."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        self.default_method = _get_default_method(ensemble)
        self._gradient_backbones = GradientBackboneCache(ensemble.info.channels)
        self._reference = read_reference(
            ensemble.directory, ensemble.fusion.members, len(ensemble.info.classes)
        )

    def select_fold(self, fold: int) -> Self:
        """Return an explainer that uses only the models of one validation fold."""
        explainer = copy.copy(self)
        member_runner = self.ensemble.member_runner.select_fold(fold)
        explainer.ensemble = replace(self.ensemble, member_runner=member_runner)
        return explainer

    def resolve_methods(self, methods: Sequence[str | None], options: ExplanationOptions) -> list[str]:
        """Return the canonical names of `methods` without repeats. An empty name means the default method.

        This performs every check that needs no image, and raises TumorboardError if one fails.
        """
        names = [_normalize_method_name(method or self.default_method) for method in methods]
        for name in names:
            if name not in METHODS:
                suggestion = suggest_closest_name(name, METHODS)
                raise TumorboardError(f"{name} is not an explanation method. {suggestion}")
        classes = self.ensemble.info.classes
        if options.target is not None and options.target not in classes:
            suggestion = suggest_closest_name(options.target, classes)
            raise TumorboardError(f"The target {options.target} is not a class of this model. {suggestion}")
        if options.samples is not None and not 1 <= options.samples <= MAX_SAMPLES:
            raise TumorboardError(f"samples must be from 1 to {MAX_SAMPLES:,}, but is {options.samples:,}.")
        if not 0 <= options.seed <= MAX_SEED:
            raise TumorboardError(f"seed must be from 0 to {MAX_SEED}, but is {options.seed}.")
        self.ensemble.encode_covariates(options.covariates)
        return list(dict.fromkeys(names))

    def build_request(
        self, image: np.ndarray, options: ExplanationOptions
    ) -> tuple[AttributionRequest, Prediction, BoundingBox]:
        """Predict a decoded [height, width, channel] image. Return the request, prediction and crop box."""
        ensemble = self.ensemble
        pixels, crop_box = ensemble.preprocessor(image)
        feature_maps = ensemble.member_runner.compute_feature_maps(pixels[None])
        member_outputs = ensemble.member_runner.compute_outputs(pixels[None], feature_maps)
        codes = ensemble.encode_covariates(options.covariates)
        (prediction,) = ensemble.build_predictions(
            replace(member_outputs, covariate_codes=codes[None]), [None]
        )
        target = prediction.label if options.target is None else options.target
        reference = self._reference
        if options.background is not None:
            reference = replace(reference, images=options.background)
        request = AttributionRequest(
            ensemble=ensemble,
            gradient_backbones=self._gradient_backbones,
            reference=reference,
            image=image,
            pixels=pixels,
            feature_maps=feature_maps,
            member_probabilities=member_outputs.probabilities[0],
            target_index=ensemble.info.classes.index(target),
            covariate_codes=codes,
            study_probabilities=options.study_probabilities,
            sample_count=options.samples or 0,
            seed=options.seed,
            cancel_event=options.cancel_event,
        )
        return request, prediction, crop_box

    def explain(
        self,
        image: np.ndarray,
        methods: Sequence[str | None],
        options: ExplanationOptions,
        path: str | None = None,
        frame: int | None = None,
    ) -> list[Explanation]:
        """Explain `image` with each of `methods`, which share one prediction.

        `path` and `frame` become the prediction's `path` and `slice`. `frame` is None for a single image.
        """
        names = self.resolve_methods(methods, options)
        request, prediction, crop_box = self.build_request(image, options)
        prediction = prediction.model_copy(update={"path": path, "slice": frame})
        if options.case:
            prediction = add_sequences(prediction, options.case)
        if frame is None:
            prediction = self.ensemble.flag_single_slice(prediction)
        return [
            build_explanation(request, prediction, crop_box, name, compute_attribution(request, name))
            for name in names
        ]


def compute_attribution(request: AttributionRequest, method_name: str) -> Attribution:
    """Run one of `METHODS` with the request's seed, and smooth its heatmap if the method is noisy."""
    request.raise_if_cancelled()
    method = METHODS[method_name]
    sample_count = request.sample_count or method.default_sample_count
    with use_seed(request.seed):
        attribution = method.compute(replace(request, sample_count=sample_count))
    heatmap = attribution.heatmap
    if heatmap is None:
        return attribution
    if not np.isfinite(heatmap).all():
        raise TumorboardError(
            f"The method {method_name} produced NaN or infinite values for this image. Use lime or shap."
        )
    if not method.needs_smoothing:
        return attribution
    return replace(attribution, heatmap=cv2.GaussianBlur(heatmap, (0, 0), SMOOTHING_FRACTION * len(heatmap)))


def build_explanation(
    request: AttributionRequest,
    prediction: Prediction,
    crop_box: BoundingBox,
    method_name: str,
    attribution: Attribution,
) -> Explanation:
    """Project `attribution` onto the decoded image, and scale its heatmap to a peak of 1."""
    used_name = attribution.replaced_by or method_name
    method = METHODS[used_name]
    image_shape = request.image.shape[:2]
    notes = list(attribution.notes)
    if used_name != method_name:
        notes.insert(0, f"{used_name} was used instead of {method_name}.")
    heatmap = attribution.heatmap
    if heatmap is not None:
        if not method.uses_decoded_image:
            heatmap = project_to_image(heatmap, crop_box, image_shape)
        if heatmap.max() <= 0 and method.is_scored:
            notes.append("The method found no evidence for this class in the image.")
        heatmap = heatmap / (heatmap.max() if heatmap.max() > 0 else max(-heatmap.min(), 1e-30))
    return Explanation(
        prediction=prediction,
        method=used_name,
        target=request.ensemble.info.classes[request.target_index],
        caption=method.caption,
        notes=notes,
        image=request.image,
        signed=heatmap,
        taught_by_masks=attribution.taught_by_masks,
        shap=attribution.shap,
        layers={
            layer_name: _project_layer_maps(layer_maps, crop_box, image_shape)
            for layer_name, layer_maps in attribution.layers.items()
        },
    )


def project_to_image(heatmap: np.ndarray, crop_box: BoundingBox, image_shape: Sequence[int]) -> np.ndarray:
    """Undo the preprocessor's resize and crop. The result has `image_shape`, and is 0 outside `crop_box`."""
    crop_size = (crop_box.right - crop_box.left, crop_box.bottom - crop_box.top)
    projected = np.zeros(image_shape, np.float32)
    projected[crop_box.slices] = cv2.resize(heatmap.astype(np.float32), crop_size)
    return projected


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's generators for one attribution at a time, and restore their state afterward."""
    with (
        _ATTRIBUTION_LOCK,
        # Captum warns about its hooks, and `fork_rng` about a machine with several GPUs.
        warnings.catch_warnings(action="ignore", category=UserWarning),
        torch.random.fork_rng(),
    ):
        torch.manual_seed(seed)
        yield


def _get_default_method(ensemble: Ensemble) -> str:
    """Return the method that `score-explanations` selected, or else the one that suits the members' heads."""
    if scores := read_explanation_scores(ensemble.directory):
        return scores.default
    members = ensemble.member_runner.members
    if any(member.metadata.taught_by_masks for member in members):
        return "attention"
    has_attention = any(isinstance(member.metadata.settings, AttentionConfig) for member in members)
    return "focus" if has_attention else "gradcam"


def _normalize_method_name(name: str) -> str:
    normalized = name.casefold().replace("_", "-").replace("grad-cam", "gradcam")
    return ALIASES.get(normalized, normalized)


def _project_layer_maps(
    layer_maps: np.ndarray, crop_box: BoundingBox, image_shape: Sequence[int]
) -> np.ndarray:
    """Project [row, column, map] onto the image, with no side longer than MAX_LAYER_MAP_SIZE."""
    scale = min(MAX_LAYER_MAP_SIZE / max(image_shape), 1)
    height, width = (max(round(side * scale), 1) for side in image_shape)
    projected_maps = [
        cv2.resize(project_to_image(layer_map, crop_box, image_shape), (width, height))
        for layer_map in np.moveaxis(layer_maps, 2, 0)
    ]
    return np.stack(projected_maps, 2)
