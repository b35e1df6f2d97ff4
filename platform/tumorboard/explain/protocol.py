"""The interface of an explanation method: a function from an `AttributionRequest` to an `Attribution`."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tumorboard.errors import TumorboardError
from tumorboard.explain.shapley import Shap, compute_member_weights
from tumorboard.explain.surrogate import GradientBackboneCache, SurrogateScore
from tumorboard.inference.ensemble import Ensemble
from tumorboard.inference.shap_reference import ShapReference
from tumorboard.models.backbones import FeatureMaps
from tumorboard.models.member import Member


@dataclass(frozen=True)
class AttributionRequest:
    """One image, the intermediate results of its prediction, and the class to explain."""

    ensemble: Ensemble
    gradient_backbones: GradientBackboneCache
    reference: ShapReference
    image: np.ndarray  # as decoded, [height, width, channel]
    pixels: np.ndarray  # preprocessed, uint8 [size, size, channel]
    feature_maps: dict[str, FeatureMaps]  # of `pixels`, by backbone key, on the ensemble's device
    member_probabilities: np.ndarray  # [fold, member, class]
    target_index: int
    covariate_codes: np.ndarray | None = None  # [covariate]
    study_probabilities: np.ndarray | None = None  # as in `ExplanationOptions`
    sample_count: int = 0  # `compute_attribution` replaces 0 with the method's default
    seed: int = 0
    cancel_event: threading.Event | None = None

    @cached_property
    def weighted_members(self) -> list[tuple[Member, float]]:
        """The members that raise the target's probability for this image, with weights that sum to 1."""
        weights = compute_member_weights(
            self.ensemble.fusion, self.member_probabilities, self.reference, self.target_index
        )
        pairs = zip(self.ensemble.member_runner.members, weights, strict=True)
        return [(member, float(weight)) for member, weight in pairs if weight]

    @cached_property
    def surrogate_notes(self) -> list[str]:
        """A note for each of `weighted_members` whose gradients come from a surrogate head."""
        notes = []
        for member, _ in self.weighted_members:
            if surrogate := member.heads[0].surrogate_description:
                agreement = member.metadata.stand_in_agreement
                agreement_text = (
                    "their agreement was not measured"
                    if agreement is None
                    else f"they agree on {agreement:.0%} of validation images"
                )
                notes.append(
                    f"The prediction of {member.name} has no gradient, so the map uses {surrogate} instead; "
                    f"{agreement_text}."
                )
        return notes

    def build_surrogate(self) -> SurrogateScore:
        """Build the differentiable score of the target class that gradient methods attribute."""
        surrogate = SurrogateScore(
            self.gradient_backbones, self.weighted_members, self.feature_maps, self.target_index
        )
        surrogate.register_forward_pre_hook(lambda *_: self.raise_if_cancelled())
        return surrogate

    def raise_if_cancelled(self) -> None:
        """Raise TumorboardError if `cancel_event` is set. A slow method calls this before each batch."""
        if self.cancel_event and self.cancel_event.is_set():
            raise TumorboardError("The explanation was cancelled.")


@dataclass(frozen=True)
class Attribution:
    """A method's result, before it is scaled and projected onto the decoded image."""

    heatmap: np.ndarray | None  # [row, column] on `pixels`; negative values are evidence against the target
    notes: list[str] = field(default_factory=list)
    replaced_by: str | None = None  # the method that was used, if the requested one is invalid for this model
    taught_by_masks: bool = False  # whether the heatmap shows attention that was trained with masks
    shap: Shap | None = None
    layers: dict[str, np.ndarray] = field(default_factory=dict)  # by layer name, [row, column, map]


@dataclass(frozen=True)
class ExplanationMethod:
    """A method's function, and the properties that decide how its result is processed and scored."""

    compute: Callable[[AttributionRequest], Attribution]
    caption: str  # shown beside the result
    default_sample_count: int = 0  # 0 for a method that does not sample
    is_cheap: bool = False  # it costs at most two predictions, so it can be a model's default
    is_scored: bool = True  # its heatmap is evidence for a class, so `score-explanations` measures it
    needs_smoothing: bool = False  # its heatmap is noisy from pixel to pixel
    uses_decoded_image: bool = False  # its heatmap lies on the request's `image`, not on its `pixels`
